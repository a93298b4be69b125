"""A recorded call, and the files that hold them: one stream, an array of streams, or one stream a line."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import InputError, suggest
from .events import MAX_LABEL, Event, elapsed, in_order, parse_events
from .files import read_text
from .policy import Policy
from .receipt import Receipt, Verdict
from .settings import Settings
from .table import respell

MAX_TAGS = 32
_KEYS = ("call_id", "events", "workflow", "tags", "policy", "expect", "note")
_KEY_SET = frozenset(_KEYS)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_VERDICTS = [verdict.value for verdict in Verdict]


@dataclass(slots=True)
class Stream:
    call_id: str
    events: list[Event]
    workflow: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    policy: Policy | None = None  # None: the settings' policy for the workflow
    expect: Mapping[str, Any] | None = None  # part of what `replay --json` should print
    note: str | None = None
    pseudonymous: bool = False  # `call_id` was read from spans, so it is already a pseudonym
    origin: Mapping[str, str] = field(default_factory=dict)  # run and version attributes of those spans

    def policy_under(self, settings: Settings) -> Policy:
        return self.policy or settings.policy_for(self.workflow)


def read_streams(path: str, settings: Settings) -> Iterator[Stream]:
    return parse_streams(read_text(path, limit_mib=512), path, settings)


def parse_streams(text: str, name: str, settings: Settings) -> Iterator[Stream]:
    """The streams in a file's text. A stream's own `policy` keys override those of `settings`."""
    decode = json.JSONDecoder().raw_decode
    position, found = 0, False
    while match := _NOT_SPACE.search(text, position):
        start, item = match.start(), ""
        try:
            value, position = decode(text, start)
            for number, raw in enumerate(value, 1) if isinstance(value, list) else ((0, value),):
                item = f", stream {number}" if number else ""
                yield _parse(raw, settings)
                found = True
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
            ) from None
        except (ValueError, RecursionError) as error:
            cause = "nested too deeply" if isinstance(error, RecursionError) else error
            line = text.count("\n", 0, start) + 1
            raise InputError(f"{name}: the JSON that begins on line {line}{item}: {cause}") from None
    if not found:
        raise InputError(f"{name}: holds no calls")


def _parse(raw: object, settings: Settings) -> Stream:
    if not isinstance(raw, dict):
        raise InputError("a stream is an object with 'call_id' and 'events'")
    if not raw.keys() <= _KEY_SET:
        if "resourceSpans" in raw:
            raise InputError("this is OTLP, not events; add --from otlp")
        if "t_ms" in raw:
            raise InputError('this is a single event; put a call\'s events in {"call_id": ..., "events": [...]}')
        raw = respell(raw, _KEYS)
    call_id = raw.get("call_id")
    if type(call_id) not in (str, int) or call_id == "":
        raise InputError("call_id: expected the call's id as a string")
    stream = Stream(str(call_id), parse_events(raw.get("events")))
    if len(raw) > 2:
        stream.workflow, stream.tags = parse_labels(raw.get("workflow"), raw.get("tags"))
        stream.expect, stream.note = _expectation(raw.get("expect")), raw.get("note")
        if raw.get("policy") is not None:
            stream.policy = settings.policy_for(stream.workflow).overridden(raw["policy"], "policy")
    return stream


def parse_labels(workflow: object, tags: object) -> tuple[str | None, dict[str, str]]:
    """Check a workflow name and tags. They are exported, so they must be short labels."""
    name = None if workflow is None else _label(workflow, "workflow")
    if tags is None:
        return name, {}
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise InputError(f"tags: expected at most {MAX_TAGS} names, each with a short value")
    return name, {_label(key, "tags"): _label(value, "tags") for key, value in tags.items() if value not in (None, "")}


def _label(value: object, where: str) -> str:
    text = str(value) if isinstance(value, str | int | float) else ""
    if not 0 < len(text) <= MAX_LABEL or not text.isprintable():
        raise InputError(f"{where}: expected a label of 1 to {MAX_LABEL} printable characters")
    return text


def _expectation(raw: object) -> Mapping[str, Any] | None:
    expect = {"verdict": raw.strip().lower()} if isinstance(raw, str) else raw
    if expect is None:
        return None
    if not isinstance(expect, dict) or not expect:
        raise InputError("expect: expected a verdict, or part of what --json prints")
    if "verdict" in expect and expect["verdict"] not in _VERDICTS:
        raise InputError(f"expect: unknown verdict; {suggest(str(expect['verdict']), _VERDICTS)}")
    return expect


def unmet(expect: Mapping[str, Any], actual: Mapping[str, Any], path: str = "") -> list[str]:
    """A sentence for each part of `expect` that `actual` does not match."""
    problems = []
    for key, wanted in expect.items():
        if key not in actual:
            problems.append(f"{path}{key}: no such field; {suggest(key, actual)}")
        elif isinstance(wanted, dict) and isinstance(actual[key], dict):
            problems += unmet(wanted, actual[key], f"{path}{key}.")
        elif wanted != actual[key]:
            problems.append(f"{path}{key}: expected {json.dumps(wanted)}, got {json.dumps(actual[key])}")
    return problems


def as_case(stream: Stream, call_id: str, receipt: Receipt) -> dict[str, Any]:
    """A regression case: times from 0, numbered operations, the whole policy, and today's result as `expect`."""
    events = in_order(stream.events)
    numbers: dict[str, str] = {}
    relative: list[dict[str, Any]] = []
    for event in events:
        relative.append(copy := {**event, "t_ms": elapsed(events[0]["t_ms"], event["t_ms"])})
        if "operation_id" in event:
            copy["operation_id"] = numbers.setdefault(event["operation_id"], f"op-{len(numbers) + 1}")
    result = receipt.to_dict()
    case = {"call_id": call_id, "workflow": stream.workflow, "tags": stream.tags}
    return {key: value for key, value in case.items() if value} | {
        "policy": json.loads(receipt.policy.text),
        "events": relative,
        "expect": {key: result[key] for key in ("verdict", "gates", "response_ms", "interrupt_stop_ms")},
    }
