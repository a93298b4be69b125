"""From a provider's payloads to streams and receipts, in a file or in an application's own handler."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from ... import runtime
from ...core.errors import InputError
from ...core.evaluate import judge
from ...core.events import Event
from ...core.files import read_text
from ...core.receipt import Receipt
from ...core.stream import Stream
from ...effects.errors import LedgerError
from ...tracing.processor import SCOPE
from ...tracing.replay import export_stream
from .facts import Fact, Json, Notice, identifier, obj
from .story import Known, ledger_events, tell

Calls = dict[str, set[Fact]]  # by raw call id
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_FORM = re.compile(r"[\w.%-]+=.*")
_LISTS = ("results", "calls", "items", "conversations", "events")
_OWN = frozenset({"type", "message", "event", "status", "call_status", "CallSid", "conversation_id"})  # not a page
log = logging.getLogger(SCOPE)


@dataclass(frozen=True)
class Provider:
    title: str
    read: Callable[[Json], Notice]  # raises InputError for what is not this provider's
    verify: Callable[..., None]

    def notices(self, payload: object) -> Iterator[Notice]:
        """For one payload or a list of them, as objects, as JSON or as a form."""
        if isinstance(payload, bytes | str):
            payload = decode(payload)
        if isinstance(payload, Mapping) and not isinstance(payload, dict):
            payload = dict(payload)
        items = list(_unwrapped(payload))
        for number, (item, call_id) in enumerate(items, 1):
            try:
                if not isinstance(item, dict):
                    raise InputError(f"expected an object from {self.title}, or a list of them")
                notice = self.read(item)
            except InputError as error:
                raise InputError(f"item {number}: {error}" if len(items) > 1 else str(error)) from None
            yield notice if notice.call_id else Notice(call_id, notice.facts)

    def read_files(self, paths: Iterable[str]) -> Calls:
        """Each holds JSON values or form bodies, one after another. A call may be spread over several files."""
        calls: Calls = {}
        for path in paths:
            text, notices, start = read_text(path, limit_mib=512), list[Notice](), 0
            try:
                while match := _NOT_SPACE.search(text, start):
                    start = match.start()
                    value, end = _value_at(text, start)
                    notices += self.notices(value)
                    start = end
            except json.JSONDecodeError as error:
                where = f"line {error.lineno}, column {error.colno}"
                raise InputError(f"{path}: {where}: not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                cause = "nested too deeply" if isinstance(error, RecursionError) else error
                raise InputError(f"{path}: line {text.count(chr(10), 0, start) + 1}: {cause}") from None
            if not any(notice.call_id for notice in notices):
                raise InputError(f"{path}: names no {self.title} call")
            try:
                _gather(notices, calls)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        return calls

    def _calls(self, payloads: Iterable[object]) -> Calls:
        return _gather([notice for payload in payloads for notice in self.notices(payload)], {})

    def translate(self, *payloads: object, read_only: Iterable[str] = ()) -> list[Stream]:
        """A stream for each call in the payloads, which may repeat and come in any order. Keeps no content.

        `read_only` names the tools that change nothing. Raises InputError for what is not this provider's.
        """
        known = Known(read_only=set(read_only))
        return [tell(call_id, facts, known) for call_id, facts in self._calls(payloads).items()]

    def record(self, *payloads: object, read_only: Iterable[str] = ()) -> list[Receipt]:
        """Judge and export each call whose final record is among the payloads, with its effects from the ledger.

        Nothing is kept from one use to the next, so pass all that you have of a call. It reads the ledger, so on
        an event loop use `asyncio.to_thread`.
        """
        current, receipts, reading = runtime.current(), [], set(read_only)
        for call_id, facts in self._calls(payloads).items():
            if Fact("final") in facts:
                stream = tell(call_id, facts, Known(_from_ledger(current, call_id), read_only=reading))
                policy = stream.policy_under(current.settings)
                receipts.append(judge(stream.events, policy))
                if not current.hub.disabled:
                    export_stream(stream, policy, current.hub.key, current.hub.recorder)
        return receipts


def _from_ledger(current: runtime.Runtime, call_id: str) -> list[Event]:
    pseudonym = current.hub.key.pseudonym(call_id)
    try:
        ledger = current.working_ledger()
        return ledger_events(ledger.run(lambda: ledger.store.of_call(pseudonym)), pseudonym)
    except LedgerError as error:  # its tools stay unaccounted for, which the receipt shows
        log.error("Call %s was judged without the ledger: %s", pseudonym, error)
        return []


def decode(body: bytes | str) -> Any:
    """A request's body: JSON, or a form."""
    try:
        text = (body.decode("utf-8-sig") if isinstance(body, bytes) else body).strip()
        return _value_at(text, 0)[0] if _FORM.match(text) else json.loads(text)
    except (ValueError, RecursionError):
        raise InputError("the body is neither JSON nor a form, or is nested too deeply") from None


def _value_at(text: str, start: int) -> tuple[Any, int]:
    if form := _FORM.match(text, start):
        return dict(parse_qsl(form[0].strip(), max_num_fields=1000)), form.end()
    return json.JSONDecoder().raw_decode(text, start)


def _unwrapped(payload: object) -> Iterator[tuple[object, str | None]]:
    """The items of a list, of a page from the provider's API, or of a log of one call, each with the log's id."""
    call_id = None
    page = obj(payload) if _OWN.isdisjoint(obj(payload)) else {}
    if key := next((key for key in _LISTS if isinstance(page.get(key), list)), None):
        call_id, payload = identifier(page.get("call_id")), page[key]
    for item in payload if isinstance(payload, list) else [payload]:
        yield obj(item, "event") or item, call_id


def _gather(notices: list[Notice], calls: Calls) -> Calls:
    """A message that names no call belongs to the only call beside it."""
    named = {notice.call_id for notice in notices if notice.call_id}
    for call_id, facts in notices:
        if call_id or len(named) == 1:
            calls.setdefault(call_id or next(iter(named)), set()).update(facts)
        elif facts:
            raise InputError(f"a message names no call, and {len(named)} calls are named beside it")
    # A result of answering-machine detection names only its own leg, which may be another call's transfer.
    parents = {f.ref: call_id for call_id, facts in calls.items() for f in facts if f.kind == "transfer"}
    for leg, parent in parents.items():
        if leg != parent and parent in calls:
            for fact in calls.pop(leg, ()):
                if fact.kind == "answered" and fact.value != "unknown":
                    calls[parent].add(Fact("transfer", "human" if fact.value == "human" else "machine", None, leg))
    return calls
