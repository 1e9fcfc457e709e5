from database import USERS, User


def test_find_user(users):
    assert users.find_user(3) == User(3, "Dara 3", "user3@example.com")


def test_export_streams_every_user(users):
    assert sum(len(rows) for rows in users.export()) == USERS
