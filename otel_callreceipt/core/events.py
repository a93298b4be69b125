"""What can happen on a call. An event is a plain dict; this module says which ones are valid."""

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Required, TypedDict, cast, get_args

from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

from .errors import InputError, place, suggest

Gate = Literal["reachability", "turn_timing", "interruption", "tool_effect", "outcome"]
CallStatus = Literal["queued", "ringing", "in-progress", "completed", "busy", "failed", "no-answer", "canceled"]
AnsweredBy = Literal["human", "voicemail", "ivr", "fax", "unknown"]
Basis = Literal["audio", "acknowledged", "runtime", "reported"]
Response = Literal["ok", "rejected", "timeout", "cancelled", "error"]

GATES: tuple[Gate, ...] = get_args(Gate)
BASES: tuple[Basis, ...] = get_args(Basis)  # strongest first
TERMINAL = frozenset({"completed", "busy", "failed", "no-answer", "canceled"})

MAX_EVENTS = 200_000
MAX_LABEL = 200
MAX_TIME_MS = 4e12  # milliseconds since 1970 fit; microseconds do not


class Event(TypedDict, total=False):
    t_ms: Required[float]
    type: Required[str]
    status: CallStatus
    answered_by: AnsweredBy
    basis: Basis
    interruptible: bool
    latency_ms: float
    operation_id: str
    action: str
    destination: str
    attempt: int
    dedupes: bool
    read_only: bool
    response: Response
    receipt: bool
    applied: bool
    name: str
    gate: Gate


class Kind(NamedTuple):
    gates: tuple[Gate, ...]  # what is in doubt if such an event is lost
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_AUDIO: tuple[Gate, ...] = ("turn_timing", "interruption")
KINDS: Mapping[str, Kind] = {
    "call.status": Kind(("reachability",), ("status",), ("answered_by",)),
    "call.answered": Kind(("reachability",), ("answered_by",)),
    "call.transferred": Kind(("outcome",)),
    "user.speech.started": Kind(_AUDIO, (), ("basis",)),
    "user.speech.stopped": Kind(_AUDIO, (), ("basis",)),
    "assistant.audio.started": Kind(_AUDIO, (), ("basis", "interruptible")),
    "assistant.audio.stopped": Kind(_AUDIO, (), ("basis",)),
    "user.interrupted": Kind(_AUDIO),
    "turn.reported": Kind(("turn_timing",), ("latency_ms",)),
    "tool.attempted": Kind(
        ("tool_effect",), ("operation_id", "action"), ("destination", "attempt", "dedupes", "read_only")
    ),
    "tool.returned": Kind(("tool_effect",), ("operation_id", "response"), ("receipt",)),
    "tool.reconciled": Kind(("tool_effect",), ("operation_id", "applied")),
    "tool.replayed": Kind(("tool_effect",), ("operation_id",)),
    "outcome.expected": Kind(("outcome",), (), ("name",)),
    "outcome.pending": Kind(("outcome",), (), ("name",)),
    "outcome.verified": Kind(("outcome",), (), ("name",)),
    "outcome.refuted": Kind(("outcome",), (), ("name",)),
    "outcome.unchecked": Kind(("outcome",), (), ("name",)),
    "outcome.none": Kind(("outcome",)),
    "evidence.missing": Kind(GATES, ("gate",)),
}
_IMPLIED = {"basis": "runtime", "interruptible": True, "dedupes": False, "read_only": False, "receipt": False}


def _milliseconds(least: float) -> CoreSchema:
    """A finite number, kept to the microsecond so that it survives a trip through any backend."""
    fraction = cs.float_schema(strict=True, allow_inf_nan=False, ge=least, le=MAX_TIME_MS)
    return cs.union_schema(
        [
            cs.int_schema(strict=True, ge=int(least), le=int(MAX_TIME_MS)),
            cs.no_info_after_validator_function(lambda value: round(value, 3), fraction),
        ],
        mode="left_to_right",
        custom_error_type="milliseconds",
        custom_error_message=f"Input should be a number of milliseconds, without quotes, {least:g} to {MAX_TIME_MS:g}",
    )


def _one_of(words: Iterable[str]) -> CoreSchema:
    return cs.literal_schema(list(words))


LABEL = cs.str_schema(strict=True, min_length=1, max_length=MAX_LABEL)
_FLAG = cs.bool_schema(strict=True)
_FIELDS: Mapping[str, CoreSchema] = {
    "status": _one_of(get_args(CallStatus)),
    "answered_by": _one_of(get_args(AnsweredBy)),
    "basis": _one_of(BASES),
    "interruptible": _FLAG,
    "latency_ms": _milliseconds(0),
    "operation_id": LABEL,
    "action": LABEL,
    "destination": LABEL,
    "attempt": cs.int_schema(strict=True, ge=0, le=2**31),
    "dedupes": _FLAG,
    "read_only": _FLAG,
    "response": _one_of(get_args(Response)),
    "receipt": _FLAG,
    "applied": _FLAG,
    "name": LABEL,
    "gate": _one_of(GATES),
}


def _schema(name: str, kind: Kind) -> CoreSchema:
    fields = {"t_ms": cs.typed_dict_field(_milliseconds(-MAX_TIME_MS)), "type": cs.typed_dict_field(_one_of([name]))}
    fields |= {field: cs.typed_dict_field(_FIELDS[field]) for field in kind.required}
    fields |= {field: cs.typed_dict_field(_FIELDS[field], required=False) for field in kind.optional}
    return cs.typed_dict_schema(fields, extra_behavior="forbid")


_VALIDATOR = SchemaValidator(
    cs.list_schema(
        cs.tagged_union_schema({name: _schema(name, kind) for name, kind in KINDS.items()}, "type"),
        max_length=MAX_EVENTS,
        fail_fast=True,
    )
)
_WORDS = frozenset({"type", "status", "answered_by", "basis", "response", "gate"})


def parse_events(raw: object) -> list[Event]:
    """Check a list of events. The error names the event and the field, but quotes no field's value."""
    try:
        return cast("list[Event]", _VALIDATOR.validate_python(raw))
    except ValidationError:
        if not isinstance(raw, list | tuple):
            raise InputError("events: expected a list of events") from None
        if len(raw) > MAX_EVENTS:
            raise InputError(f"events: a call may have at most {MAX_EVENTS:,} events") from None
        tidy = [_tidy(event) for event in raw]
        try:
            return cast("list[Event]", _VALIDATOR.validate_python(tidy))
        except ValidationError as error:
            raise InputError(_explain(error)) from None


def _tidy(event: object) -> object:
    """Remove differences that mean nothing: letter case, nulls, and `turn_id`, which no gate reads."""
    if not isinstance(event, Mapping):
        return event
    fields = {str(key).strip().lower(): value for key, value in event.items()}
    if len(fields) < len(event):
        return event
    return {
        key: value.strip().lower() if key in _WORDS and isinstance(value, str) else value
        for key, value in fields.items()
        if value is not None and key != "turn_id"
    }


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    first = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
    index, *rest = first["loc"]
    where = place(["events", index, *rest[1:]])
    if first["type"] == "union_tag_invalid":
        word = str(first["input"]["type"])
        return f"{where}: unknown event type {word[:40]!r}; {suggest(word, KINDS)}"
    if first["type"] == "extra_forbidden":
        kind = KINDS[str(rest[0])]
        known = ("t_ms", "type", "turn_id", *kind.required, *kind.optional)
        return f"{where}: {rest[0]} has no such field; {suggest(str(rest[1]), known)}"
    return f"{where}: {first['msg']}" if rest else f"{where}: an event is an object with 't_ms' and 'type'"


def in_order(events: Iterable[Event]) -> list[Event]:
    """Events by time, keeping input order on ties, with exact duplicates counted once."""
    result = sorted(events, key=_TIME)
    if len(set(map(_TIME, result))) == len(result):
        return result
    unique: dict[Any, Event] = {}
    for event in result:
        unique.setdefault(frozenset((_IMPLIED | event).items()), event)
    return list(unique.values())


_TIME = itemgetter("t_ms")


def elapsed(start: float, stop: float) -> float:
    """Milliseconds between two times, free of float noise, so that a value equal to its limit passes."""
    difference = stop - start
    if type(difference) is int:
        return difference
    difference = round(difference, 3)
    return int(difference) if difference.is_integer() else difference
