"""A task is an ordinary class, so its tests need no queue and no dispatcher."""

from unittest import mock

import pytest
from drivers import SendCoupon

from gsyncinvoke import Worker
from gsyncinvoke.tasks import ItemFailed, SlowDown


@pytest.fixture
def task():
    task = SendCoupon({"coupon": 7, "days": 1}, owner="shop-1")
    task.on_worker_start(Worker(index=0, pid=0))
    yield task
    task.on_worker_stop()


def test_only_active_users_are_listed(task):
    assert task.items()[:3] == [90, 180, 270]


def test_a_coupon_is_sent(task):
    with mock.patch("drivers.send") as send:
        task.do(90)
    send.assert_called_once_with("user90@example.com", 7)


def test_a_user_with_no_address_fails(task):
    with pytest.raises(ItemFailed, match="no email"):
        task.do(250)


@pytest.mark.parametrize(("status", "error"), [(429, SlowDown), (503, ConnectionError)])
def test_a_mail_that_was_not_taken_is_not_noted(task, status, error):
    with mock.patch("provider.post", return_value=status), pytest.raises(error):
        task.do(90)
    assert task.db.execute("SELECT * FROM coupons").fetchall() == []
