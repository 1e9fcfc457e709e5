import enum
import json
import tracemalloc
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks._values import LARGEST_VALUE, from_json, parse_json, to_json

BERLIN = ZoneInfo("Europe/Berlin")
KEYS = st.sampled_from(["$uuid", "$$uuid", "$date", "$", "+", ""]) | st.text(max_size=3)
PLAIN = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
) | KEYS
ZONES = st.sampled_from([None, timezone.utc, timezone(timedelta(hours=5, minutes=45)), BERLIN])
TYPED = st.uuids() | st.decimals() | st.dates() | st.datetimes(timezones=ZONES)


def nested(leaves):
    return st.recursive(
        leaves, lambda parts: st.lists(parts) | st.dictionaries(KEYS, parts), max_leaves=8
    )


@pytest.mark.slow
@given(nested(PLAIN))
@example({"$uuid": "12345678-1234-5678-1234-567812345678"})
def test_a_plain_value_is_stored_as_plain_json(value):
    text = to_json(value, "params")
    assert text == json.dumps(value, separators=(",", ":"))
    assert repr(parse_json(text)) == repr(value)


@pytest.mark.slow
@given(nested(PLAIN | TYPED))
@example([{"$date": "2030-01-31"}, date(2030, 1, 31), Decimal("1.10")])
@example(datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN))
@example(datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN))
def test_a_typed_value_comes_back_as_itself(value):
    text = to_json(value, "params")
    assert text.isascii()
    assert repr(parse_json(text)) == repr(value)


def test_subclasses_of_plain_types_come_back_plain_beside_a_typed_value():
    colour = enum.Enum("Colour", {"RED": "red"}, type=str).RED
    value = {colour: (colour, enum.IntEnum("Size", "SMALL").SMALL, UUID(int=1))}
    assert parse_json(to_json(value, "params")) == {"red": ["red", 1, UUID(int=1)]}


@pytest.mark.parametrize("value", ["red", (1, 2), date(2030, 1, 31)])
def test_an_enum_arrives_as_its_value(value):
    stored = to_json([enum.Enum("Kind", {"ONE": value}).ONE], "params")
    assert stored == to_json([value], "params")


@pytest.mark.parametrize("zone", ["Nowhere/Else", "Asia/Tokyo"])
def test_a_time_keeps_its_instant_where_its_zone_is_unknown_or_differs(zone):
    moment = datetime(2030, 1, 31, 9, tzinfo=BERLIN)
    assert parse_json(to_json(moment, "params").replace("Europe/Berlin", zone)) == moment


@pytest.mark.parametrize(
    "text", ["+", '+{"$uuid":1}', '+{"$decimal":"x"}', '+{"$datetime":3}', "{"]
)
def test_damaged_text_is_an_error_and_is_shown_as_it_is(text):
    with pytest.raises(ValueError):
        parse_json(text)
    assert from_json(text) == text


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["x" * 100_000] * 3000,
        lambda: "x" * 30_000_000,
        lambda: {"k" * 30_000_000: 1},
        lambda: [[[[0] * 1000] * 1000] * 1000] * 1000,
        lambda: [10**4000] * 100_000,
        lambda: [Decimal("9" * 10_000)] * 30_000,
    ],
)
def test_a_huge_value_is_refused_without_being_encoded(make):
    value = make()
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="1 MiB"):
            to_json(value, "params")
        assert tracemalloc.get_traced_memory()[1] < LARGEST_VALUE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("part", [0, 15, 0.5, None, "", "é", [], {}, {"": 0}], ids=repr)
def test_the_limit_is_exact(part):
    def size(value):
        return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())

    value = [part] * 1000
    value.append("x" * (LARGEST_VALUE - size([*value, ""])))
    assert parse_json(to_json(value, "params")) == value
    value[-1] += "x"
    with pytest.raises(ConfigError, match="1 MiB"):
        to_json(value, "params")
