import contextlib
import gzip
import io
from unittest import mock

import database
from drivers import SendCoupon, Users, reports, tasks

import gsyncinvoke
from gsyncinvoke.testing import inline


def test_a_user_is_shown(client, users):
    assert client.get("/users/3").json["id"] == 3


def test_an_unknown_user_is_404(client, users):
    assert client.get("/users/999999").status_code == 404


def test_a_timeout_is_504_with_a_mock(client, users):
    with mock.patch.object(Users, "find_user", side_effect=gsyncinvoke.InvokeTimeout):
        assert client.get("/users/3").status_code == 504


def test_a_timeout_is_504_with_real_workers(client):
    with gsyncinvoke.serving("drivers", run_tasks=False):
        assert client.get("/slow?seconds=30&timeout=2").status_code == 504


def test_an_upload_comes_back_compressed(client):
    form = {"file": (io.BytesIO(b"hello"), "a.txt")}
    with inline(reports), client.post("/compress", data=form) as response:
        assert gzip.decompress(response.data) == b"hello"
    assert client.post("/compress").status_code == 400


def test_a_campaign_is_submitted(client):
    with mock.patch.object(tasks, "submit", return_value=12) as submit:
        response = client.post("/campaigns", json={"coupon": 9})
    assert (response.status_code, response.location) == (202, "/campaigns/12")
    assert submit.call_args.args == (SendCoupon, {"coupon": 9, "days": 30})


def test_another_site_cannot_start_a_campaign(client):
    assert client.post("/campaigns", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_a_crashed_worker_is_502(client, users):
    with mock.patch.object(Users, "find_user", side_effect=gsyncinvoke.WorkerLost("It died.")):
        response = client.get("/users/3")
    assert (response.status_code, response.json) == (502, {"error": "It died."})


def test_a_name_is_never_a_formula(client, users):
    with contextlib.closing(database.connect()) as db, db:
        db.execute("UPDATE users SET name = '=1+1', email = '@home' WHERE id = 1")
    assert client.get("/users.csv").text.startswith("1,'=1+1,'@home\r\n")


def test_the_dashboard_is_for_this_machine_only(client):
    assert client.get("/ops/pools").status_code == 200
    for request in (
        {"environ_base": {"REMOTE_ADDR": "192.0.2.7"}},
        {"headers": {"X-Forwarded-For": "192.0.2.7"}},
        {"headers": {"Host": "shop.example"}},
    ):
        assert client.get("/ops/pools", **request).status_code == 403


def test_a_bad_number_is_400(client):
    assert client.get("/slow?seconds=soon").status_code == 400
