from huey import SqliteHuey

# The same durability as ours: write-ahead log, and a sync at each commit.
huey = SqliteHuey(filename="huey.db", fsync=True, timeout=60)


@huey.task()
def do(item):
    pass
