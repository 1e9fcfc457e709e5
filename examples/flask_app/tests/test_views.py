from unittest import mock

from drivers import SendCoupon, Users, tasks

import gsyncinvoke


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


def test_a_campaign_is_submitted(client):
    with mock.patch.object(tasks, "submit", return_value=12) as submit:
        response = client.post("/campaigns", json={"coupon": 9})
    assert (response.status_code, response.location) == (202, "/campaigns/12")
    assert submit.call_args.args == (SendCoupon, {"coupon": 9, "days": 30})


def test_a_bad_number_is_400(client):
    assert client.get("/slow?seconds=soon").status_code == 400
