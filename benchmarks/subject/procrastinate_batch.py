import json
import os

import procrastinate
from marks import mark

url = json.loads(os.environ["QUEUE"])["url"].replace("+psycopg2", "")
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))


@app.task(name="do")
def do(item):
    mark(item)


def submit(item):
    return do.defer(item=item)


def is_done(job_id):
    return app.job_manager.get_job_status(job_id).value == "succeeded"


def is_empty():
    query = "SELECT 1 FROM procrastinate_jobs WHERE status IN ('todo', 'doing') LIMIT 1"
    return not app.connector.get_sync_connector().execute_query_all(query)
