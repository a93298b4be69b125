"""Transcripts: chat messages as JSON lines, and Vapi's end-of-call reports and call objects."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..core.errors import InputError, suggest
from ..core.files import read_text
from .dates import parse_moment
from .records import parse_id
from .tables import LIMIT_MIB, Path, folded, json_objects

Role = Literal["caller", "agent", "instructions", "tool_call", "tool_result"]
_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "caller": ("user", "caller", "customer", "human"),
    "agent": ("assistant", "agent", "bot", "ai", "model"),
    "instructions": ("system", "developer"),
    "tool_call": ("tool_calls",),
    "tool_result": ("tool", "function", "tool_call_result"),
}
_ROLES = {folded(word): role for role, words in _SPELLINGS.items() for word in words}


class Turn(NamedTuple):
    role: Role
    text: str


@dataclass(frozen=True, repr=False)  # no repr, which would put what was said in a log
class Transcript:
    call_id: str
    turns: tuple[Turn, ...]
    called_at: datetime | None = None

    @cached_property
    def text(self) -> str:
        """One JSON object a turn, so that nothing said can pass for another turn or for the transcript's end."""
        lines = "\n".join(json.dumps({role: text}, ensure_ascii=False) for role, text in self.turns)
        return lines.replace("<", "\\u003c").encode(errors="backslashreplace").decode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.call_id}\n{self.text}".encode()).hexdigest()[:16]


Source = Path | Transcript | Mapping[str, Any]


def read_transcripts(sources: Source | Iterable[Source]) -> list[Transcript]:
    """From files, or from objects such as a file would hold. A call that is given twice alike counts once."""
    calls: dict[str, Transcript] = {}
    given = [sources] if isinstance(sources, str | os.PathLike | Transcript | Mapping) else list(sources)
    for where, raw in _objects(given):
        try:
            transcript = raw if isinstance(raw, Transcript) else _parse(raw)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if transcript and calls.setdefault(transcript.call_id, transcript).turns != transcript.turns:
            raise InputError(f"{where}: call {transcript.call_id!r} was given before, with another transcript")
    if not calls:
        files = ", ".join(str(each) for each in given if isinstance(each, str | os.PathLike)) or "the input"
        raise InputError(f"{files}: holds no transcript; of Vapi's messages, only end-of-call-report has one")
    return list(calls.values())


def _objects(sources: Iterable[Source]) -> Iterator[tuple[str, Any]]:
    for number, source in enumerate(sources, 1):
        if isinstance(source, Transcript | Mapping):
            yield f"transcript {number}", source
        else:
            yield from json_objects(read_text(source, LIMIT_MIB), source)


def _keys(value: object) -> dict[str, Any]:
    return {folded(str(key)): item for key, item in value.items()} if isinstance(value, Mapping) else {}


def _parse(raw: Mapping[str, Any]) -> Transcript | None:
    body = _keys(raw)
    report = _keys(body.get("message")) or body
    if "type" in report and (report is not body or "call" in body) and folded(str(report["type"])) != "endofcallreport":
        return None  # another of Vapi's webhooks
    call = _keys(report.get("call"))
    call_id = next((each for each in (report.get("callid"), call.get("id"), report.get("id")) if each is not None), "")
    messages = _keys(report.get("artifact")).get("messages") or report.get("messages")
    if messages is None and "endedreason" in report and not report.get("transcript"):
        messages = []  # a call that never connected
    if not isinstance(messages, list):
        raise ValueError('expected {"call_id": ..., "messages": [{"role": ..., "content": ...}]}, or a Vapi report')
    turns: list[Turn] = []
    for number, message in enumerate(messages):
        try:
            turns += (turn for turn in _turns(_keys(message)) if turn.text)
        except ValueError as error:
            raise ValueError(f"messages[{number}]: {error}") from None
    began = report.get("calledat") or report.get("startedat") or report.get("createdat") or call.get("createdat")
    return Transcript(parse_id(call_id), tuple(turns), parse_moment(began) if began else None)


def _turns(message: dict[str, Any]) -> Iterator[Turn]:
    if (role := _ROLES.get(folded(written := str(message.get("role"))))) is None:
        known = [word for words in _SPELLINGS.values() for word in words]
        raise ValueError(f"the role is missing or unknown; {suggest(written, known)}")
    bodies = [message[key] for key in ("content", "message", "text", "result", "error") if key in message]
    calls = message.get("toolcalls") or []
    if not isinstance(calls, list) or not (bodies or calls or role == "tool_result"):
        raise ValueError("expected content, or a list of tool_calls")
    body = next((each for each in bodies if each not in (None, "")), "")
    if role == "tool_result":
        name = message.get("name")
        yield Turn(role, f"{name}: {_data(body)}" if name else _data(body))
    else:
        yield Turn(role, _speech(body))
    for call in calls:
        function = _keys(_keys(call).get("function") or call)
        yield Turn("tool_call", f"{function.get('name')}({_data(function.get('arguments', ''))})")


def _data(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _speech(content: object) -> str:
    """A part that is not text is refused, since a judge would score the call as if it had not been said."""
    words = []
    for part in content if isinstance(content, list) else [content]:
        text = _keys(part).get("text", _keys(part).get("transcript")) if isinstance(part, Mapping) else part
        if not isinstance(text, str | int | float):
            raise ValueError("expected the content as text, or as parts that each have text")
        words += str(text).split()
    return unicodedata.normalize("NFC", " ".join(words))
