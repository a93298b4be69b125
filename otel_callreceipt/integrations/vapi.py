"""Vapi: server messages, end-of-call reports and call objects in; answers to its tool calls out."""

import asyncio
import hmac
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from uuid import uuid4

from pydantic_core import to_json

from ..core.errors import InputError
from ..core.events import MAX_LABEL
from ..effects.errors import EffectError
from ..runtime import join
from ..tracing.call import Call
from ..tracing.processor import SCOPE
from .hosted import facts as f
from .hosted import signatures
from .hosted.facts import Fact, Json, Notice
from .hosted.provider import Provider, decode
from .hosted.signatures import Headers, SignatureError

__all__ = ["SignatureError", "answer", "record", "translate", "verify"]

_STATUSES = {"scheduled": "queued", "queued": "queued", "ringing": "ringing", "in-progress": "in-progress"}
# Vapi has about 600 reasons and adds more. The first match decides, and one that matches none proves nothing.
_ENDINGS = {
    "completed": r"^call\.forwarding\.|^customer-ended-call",  # what went wrong there is the transfer
    "busy": r"customer-busy",
    "no-answer": r"customer-did-not-answer",
    "canceled": r"scheduled-call-deleted|hungup-before-call-connect|manually-canceled",
    "failed": r"error|fail|fault|shutdown|never-connected|misdialed|rejected|did-not-(receive|give)|^assistant-(request"
    r"|not|join-timed)|disconnected|closed-websocket",
}
_ORDINARY = re.compile(
    r"^assistant-(ended-call|said-|forwarded-call)|completed(-call)?$|^voicemail$|^silence-timed-out$"
    r"|^exceeded-max-duration$|hook-executed-"
)
_TRANSFER_TROUBLE = re.compile(r"transfer-failed|warm-transfer|during-transfer|^call\.forwarding\.")
_LEGS = {"connected": "connected", "completed": "connected", "voicemail": "machine"}
_LEGS |= dict.fromkeys(("no-answer", "busy", "failed", "cancelled"), "failed")
_OWN_TOOLS = ("endCall", "transferCall", "dtmf", "voicemail", "handoff", "query")  # no side effect outside the call
log = logging.getLogger(SCOPE)


def _message(payload: Json) -> Json:
    return f.obj(payload, "message") or payload


def read(payload: Json) -> Notice:
    message = _message(payload)
    kind = f.word(message.get("type"))
    if "id" in message and (kind.endswith("call") or not kind) and ("status" in message or "endedReason" in message):
        call, kind = message, "call"
    elif kind and "data" not in message:
        call = f.obj(message, "call")  # its status is stale
    else:
        raise InputError("not a Vapi server message or call object")
    time, status = f.when(message.get("timestamp")), f.word(message.get("status"))
    assistant = f.obj(message, "assistant")
    facts = list(
        f.labels(*(f.obj(holder, "metadata") for holder in (call, assistant, f.obj(call, "assistantOverrides"))))
    )
    if kind in ("status-update", "call") and status in _STATUSES:
        facts.append(
            Fact("status", _STATUSES[status], time or f.when(message.get("startedAt") or call.get("createdAt")))
        )
    elif kind in ("status-update", "call") and status == "forwarding":
        facts.append(Fact("transfer", "started", time))
    elif kind == "end-of-call-report" or (kind == "call" and (status == "ended" or message.get("endedReason"))):
        facts += _report(message, f.when(message.get("endedAt")) or time)
    elif kind == "status-update" and status == "ended":
        facts += [Fact("ended"), *_ending(f.word(message.get("endedReason")), time)]
    elif kind == "transfer-update" and f.word(f.obj(message, "destination").get("type")) in ("number", "sip"):
        facts.append(Fact("transfer", "started", time))
    elif kind == "hang":  # the assistant has stalled
        facts.append(Fact("unmeasured"))
    elif kind in ("tool-calls", "function-call"):
        facts += [f.tool(name, request_id) for request_id, name, _ in _requests(message)]
        facts += _began(_speech(_history(message)))
    return Notice(f.identifier(call.get("id")), facts)


def _history(message: Json) -> list[Json]:
    return f.objects(f.obj(message, "artifact").get("messages")) or f.objects(message.get("messages"))


def _speech(history: list[Json]) -> list[f.Said]:
    return [
        f.Said(role == "user", f.when(entry.get("time")), f.when(entry.get("endTime") or entry.get("time")))
        for entry in history
        if (role := f.word(entry.get("role"))) in ("user", "bot", "assistant")
    ]


def _began(speech: list[f.Said]) -> Iterator[Fact]:
    """Old reports have no `startedAt`."""
    if speech:
        yield Fact("status", "in-progress", speech[0].start_ms)


def _ending(reason: str, time: float | None) -> Iterator[Fact]:
    ordinary = "completed" if _ORDINARY.search(reason) else None
    if status := next((status for status, pattern in _ENDINGS.items() if re.search(pattern, reason)), ordinary):
        yield Fact("status", status, time)
    if reason == "voicemail":
        yield Fact("answered", "voicemail")
    elif reason == "silence-timed-out":  # either side may be the one that fell silent
        yield Fact("unmeasured")
    elif _TRANSFER_TROUBLE.search(reason):
        yield Fact("transfer", "failed", time)
    elif reason == "assistant-forwarded-call" or reason.endswith("hook-executed-transfer"):
        yield Fact("transfer", "started", time)


def _report(report: Json, end: float | None) -> Iterator[Fact]:
    artifact, history, reason = f.obj(report, "artifact"), _history(report), f.word(report.get("endedReason"))
    yield Fact("final")
    yield from _ending(reason, end)
    if started := f.when(report.get("startedAt")):
        yield Fact("status", "in-progress", started)
    speech = _speech(history)
    yield from _began(speech)

    # The averages are 0 where nothing was measured, and gaps between messages are often negative: neither is used.
    timed = f.items(f.obj(artifact, "performanceMetrics").get("turnLatencies"))
    yield from f.turns([f.obj(entry).get("turnLatency") for entry in timed], speech, end)
    yield Fact("speech", tuple(speech))

    legs = f.objects(artifact.get("transfers"))
    for index, leg in enumerate(legs, 1):  # the reason is about the last leg, so they share a name
        yield Fact("transfer", _LEGS.get(f.word(leg.get("status")), "started"), end, f"#{index}" * (index < len(legs)))

    declared = f.objects(f.obj(report, "assistant", "model").get("tools"))
    kinds = {str(f.obj(each, "function").get("name")): each.get("type") for each in declared}
    for entry in history:
        for request_id, name, _ in _requests(entry):
            if kinds.get(name, "handoff" if name.startswith("handoff_to_") else name) not in _OWN_TOOLS:
                yield f.tool(name, request_id)
    if history:
        yield Fact("history")


def _requests(holder: Json) -> Iterator[tuple[Any, str, Any]]:
    """The id, name and arguments of each tool call, in any of the shapes that Vapi has used."""
    nested = [f.obj(each, "toolCall") for each in f.objects(holder.get("toolWithToolCallList"))]
    listed = f.objects(holder.get("toolCallList")) or f.objects(holder.get("toolCalls")) or nested
    if not listed and (holder.get("functionCall") or holder.get("role") == "function_call"):
        listed = [f.obj(holder, "functionCall") or holder]
    for request in listed:
        function = f.obj(request, "function") or request
        yield request.get("id"), str(function.get("name") or ""), function.get("arguments", function.get("parameters"))


def verify(headers: Headers, body: bytes, secret: str, *, now: float | None = None) -> None:
    """Raises SignatureError unless the request has the secret as a bearer token or in `X-Vapi-Secret`, or is signed
    with it under Vapi's default HMAC settings within five minutes."""
    key = signatures.key_of(secret)
    if given := signatures.header(headers, "x-signature") or signatures.header(headers, "x-vapi-signature"):
        stamp = signatures.header(headers, "x-timestamp")
        expected = hmac.digest(key, signatures.raw(stamp) + b"." + body, "sha256").hex()
        signatures.require(given.lower().removeprefix("sha256="), expected)
        signatures.require_recent(stamp, 300, now)
    else:
        signatures.require(signatures.header(headers, "x-vapi-secret") or signatures.bearer(headers), secret)


async def answer(payload: Json | bytes | str, tools: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """Run a `tool-calls` message's tools, in order, inside its call. Send the result as JSON with status 200.

    The model is given a tool's result, the message of an EffectError, or the class of any other exception.
    """
    message = _message(f.obj(decode(payload) if isinstance(payload, bytes | str) else payload))
    if message.get("type") != "tool-calls":
        return {}
    if (call_id := f.identifier(f.obj(message, "call").get("id"))) is None:
        raise InputError("the tool-calls message names no call")
    results = []
    async with join(call_id) as call:
        for request_id, name, arguments in _requests(message):
            key, value = "error", "There is no such tool."
            if name in tools:
                key, value = await _serve(call, request_id, name, tools[name], arguments)
            text = value if isinstance(value, str) else to_json(value, serialize_unknown=True).decode()
            results.append({"toolCallId": request_id, "name": name, key: " ".join(text.splitlines())})
    return {"results": results}


async def _serve(call: Call, request_id: Any, name: str, tool: Callable[..., Any], arguments: Any) -> tuple[str, Any]:
    """Notes the request under its own id, so that one which Vapi sends again cannot stand in for another."""
    fitted, request = _fit(tool, arguments), f"{call.id} {request_id or uuid4()}"[:MAX_LABEL]
    call.record("tool.attempted", operation_id=request, action=(f.REQUEST + name)[:MAX_LABEL], read_only=True)
    call.record("tool.returned", operation_id=request, response="rejected" if fitted is None else "ok")
    if fitted is None:
        return "error", "Nothing was done, because the arguments do not fit the tool."
    return await _run(tool, fitted)


def _fit(tool: Callable[..., Any], given: Any) -> Json | None:
    try:
        arguments = (json.loads(given or "{}") if isinstance(given, str) else given) or {}
        inspect.signature(tool).bind(**arguments)
    except (TypeError, ValueError, RecursionError):
        return None
    return arguments


async def _run(tool: Callable[..., Any], arguments: Json) -> tuple[str, Any]:
    try:
        result = tool(**arguments) if inspect.iscoroutinefunction(tool) else await asyncio.to_thread(tool, **arguments)
        return "result", await result if inspect.isawaitable(result) else result
    except EffectError as error:
        return "error", str(error)
    except Exception as error:
        log.warning("A tool raised %s", type(error).__name__)
        return "error", f"The tool raised {type(error).__name__}. Do not tell the caller that it succeeded."


PROVIDER = Provider("Vapi", read, verify)
translate, record = PROVIDER.translate, PROVIDER.record
