import asyncio
import enum
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, HttpUrl, SecretStr

import otel_callreceipt as cr
from otel_callreceipt.effects.canonical import canonical


class Size(enum.StrEnum):
    LARGE = "large"


class Model(BaseModel):
    slot: str


@dataclass
class Record:
    slot: str


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 1.0), (100, Decimal("100.00")), (0, -0.0), (0.1, Decimal("0.1")), ([1, 2], (1, 2)), (Size.LARGE, "large"),
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1.0}), (Model(slot="a"), Model(slot="a")),
        (Record("a"), Record("a")),
        (datetime(2027, 1, 2, 12, tzinfo=UTC), datetime(2027, 1, 2, 13, tzinfo=timezone(timedelta(hours=1)))),
    ],
)  # fmt: skip
def test_equal_arguments_have_one_form(one, other):
    assert canonical(one) == canonical(other)


def test_different_arguments_do_not():
    values = [
        1,
        "1",
        True,
        None,
        "null",
        [1],
        {1},
        {1: 1},
        {"1": 1},
        b"1",
        10**40,
        10**40 + 1,
        Model(slot="a"),
        Record("a"),
    ]
    assert len(set(map(canonical, values))) == len(values)


JSON = st.recursive(
    st.none() | st.integers(2) | st.text(alphabet='a",:[]', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(alphabet='a":', max_size=2), inner, max_size=3),
    max_leaves=5,
)


@given(JSON, JSON)
def test_forms_are_equal_only_when_values_are(one, other):
    assert (canonical(one) == canonical(other)) == (one == other)


def test_methods_keywords_and_defaults_do_not_change_the_id(callreceipt):
    class Client:
        @cr.effect("shop", rejects=())
        def order(self, item, count=1, **options):
            return cr.operation_id()

    with cr.call("a"):
        ids = {Client().order("tea", a=1, b=2), Client().order(count=1.0, item="tea", b=2, a=1)}
        assert len(ids) == 1 and Client().order("tea", 2) not in ids


def test_tools_of_the_same_name_do_not_share_operations(callreceipt):
    class Notes:
        @cr.effect("crm", rejects=())
        def create(self, name):
            return "note"

    class Contacts:
        @cr.effect("crm", rejects=())
        def create(self, name):
            return "contact"

    with cr.call("a"):
        assert (Notes().create("x"), Contacts().create("x")) == ("note", "contact")


@pytest.mark.parametrize(
    "key", ["slot", ["slot"], lambda slot: slot.lower(), lambda a, b: b, lambda **named: named["slot"]]
)
def test_an_argument_with_no_canonical_form_points_to_key(callreceipt, key):
    sent = []

    def book(client, slot):
        sent.append(slot)

    with cr.call("a"):
        with pytest.raises(cr.EffectError, match=r"type object in 'client'.*key="):
            cr.effect("calendar", rejects=())(book)(object(), "tue")
        keyed = cr.effect("calendar", rejects=(), key=key)(book)
        keyed(object(), "tue"), keyed(object(), "tue")
    assert sent == ["tue"]


def test_a_factorys_tools_are_never_answered_for_each_other(callreceipt):
    def make(verb, **options):
        return cr.effect("shop", rejects=(), **options)(lambda order: verb)

    with cr.call("a"):
        assert make("refund")("o1") == make("refund")("o1") == "refund"
        with pytest.raises(cr.EffectError, match="its own name="):
            make("cancel")("o1")
        assert make("cancel", name="cancel")("o1") == "cancel"


def test_pydantics_own_types_have_a_form():
    assert canonical([HttpUrl("https://a.example/x"), SecretStr("s")]) == canonical(["https://a.example/x", "s"])


def test_a_cycle_is_refused(callreceipt):
    (loop := []).append(loop)
    with cr.call("a"), pytest.raises(cr.EffectError, match="nested more than"):
        cr.effect("crm", rejects=())(lambda value: None)(loop)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "rejects"),
        ({"rejects": None}, "rejects= must be"),
        ({"rejects": Exception}, "a timeout never does"),
        ({"rejects": (), "settle": -1}, "settle="),
        ({"rejects": (), "key": ["slott"]}, "names no parameter"),
        ({"rejects": (), "scope": lambda a, b, c: a}, "scope= must take"),
        ({"rejects": (), "receipt": "id"}, "receipt= must be a function"),
    ],
)
def test_a_wrong_declaration_fails_where_it_is_written(options, message):
    with pytest.raises(TypeError, match=message):
        cr.effect("calendar", **options)(lambda slot: None)


def test_a_sync_function_that_returns_a_coroutine_is_never_reported_done(callreceipt):
    with cr.call("a") as call, pytest.raises(TypeError, match="directly on the `async def`"):
        cr.effect("crm", rejects=(), receipt=str)(lambda: asyncio.sleep(0))()
    assert call.receipt.operations.confirmed == 0


def test_operation_id_outside_an_effect_is_an_error():
    with pytest.raises(cr.EffectError, match="only inside"):
        cr.operation_id()
