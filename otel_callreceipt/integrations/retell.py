"""Retell: webhooks and call objects."""

import hmac
from collections.abc import Iterator
from itertools import pairwise

from ..core.errors import InputError
from .hosted import facts as f
from .hosted import signatures
from .hosted.facts import Fact, Json, Notice
from .hosted.provider import Provider
from .hosted.signatures import Headers, SignatureError

__all__ = ["SignatureError", "record", "translate", "verify"]

_REASONS = {
    "completed": "user_hangup agent_hangup user_requested_dnc user_requested_callback call_transfer voicemail_reached "
    "machine_detected ivr_reached inactivity max_duration_reached transfer_bridged transfer_cancelled manual_stopped "
    "call_take_over",
    "busy": "dial_busy user_declined",
    "no-answer": "dial_no_answer registered_call_timeout error_user_not_joined",
    "failed": "concurrency_limit_reached no_concurrency_fallback no_valid_payment credit_exhausted budget_reached "
    "scam_detected dial_failed invalid_destination telephony_provider_permission_denied "
    "telephony_provider_unavailable sip_routing_error marked_as_spam network_blocked",
}
_ENDINGS = {reason: status for status, reasons in _REASONS.items() for reason in reasons.split()}
_MACHINES = {"voicemail_reached": "voicemail", "machine_detected": "voicemail", "ivr_reached": "ivr"}
_TRANSFERS = {  # by event, or by reason for ending
    "transfer_started": "started",
    "call_transfer": "started",
    "transfer_bridged": "connected",
    "transfer_cancelled": "failed",
}
_OWN_TOOLS = (  # no side effect outside the call
    "end_call", "transfer_call", "bridge_transfer", "cancel_transfer", "agent_swap", "press_digit",
    "extract_dynamic_variable", "adjust_voice_speed", "check_availability_cal",
)  # fmt: skip


def read(payload: Json) -> Notice:
    event = f.word(payload.get("event"))
    call = f.obj(payload, "call") or f.obj(payload, "data") or payload  # old webhooks say `data`
    call_id = f.identifier(call.get("call_id"))
    if not (event or (call_id and "call_status" in call)):
        raise InputError("not a Retell webhook or call object")
    if call_id is None:  # a chat, or a request to route an inbound call
        return Notice(None, [])
    status, started = f.word(call.get("call_status")), f.when(call.get("start_timestamp"))
    facts = list(f.labels(f.obj(call, "metadata")))
    if event in _TRANSFERS:
        facts.append(Fact("transfer", _TRANSFERS[event], None, event))  # no leg is named, and a retry may succeed
    if event in ("call_ended", "call_analyzed") or status in ("ended", "error", "not_connected"):
        facts += _ended(call, status, started)
        if event == "call_ended":  # `call_analyzed` may yet say that it was voicemail
            facts.append(Fact("ended"))
    elif event == "call_started" or status == "ongoing":
        facts.append(Fact("status", "in-progress", started))
    elif status == "registered":
        facts.append(Fact("status", "queued"))
    return Notice(call_id, facts)


def _ended(call: Json, status: str, started: float | None) -> Iterator[Fact]:
    reason, end = f.word(call.get("disconnection_reason")), f.when(call.get("end_timestamp"))
    ending = _ENDINGS.get(reason, "failed" if reason.startswith("error") else None)
    if status in ("error", "not_connected") and ending in (None, "completed"):
        ending = "failed"
    yield Fact("final")
    if ending:
        yield Fact("status", ending, end)
    # A call that never connected may still have a start, at the same moment as its end.
    lasted = started and end and end > started and ending not in ("busy", "no-answer") and reason != "dial_failed"
    if status != "not_connected" and (ending == "completed" or lasted):
        yield Fact("status", "in-progress", started)
    if who := _MACHINES.get(reason) or (f.obj(call, "call_analysis").get("in_voicemail") is True and "voicemail"):
        yield Fact("answered", who)
    if reason in _TRANSFERS:
        yield Fact("transfer", _TRANSFERS[reason], end, reason)

    latencies = f.items(f.obj(call, "latency", "e2e").get("values"))
    transcript = _history(call, "transcript_with_tool_calls") or _history(call, "transcript_object")
    speech = list(_speech(transcript))
    yield from f.turns(latencies, speech, end - started if started and end else None)
    yield f.spoken(speech, started)
    if reason == "inactivity":  # either side may be the one that fell silent
        yield Fact("unmeasured")

    for stage in ("", "pre_session_", "post_session_"):
        history = _history(call, stage + "transcript_with_tool_calls")
        if history and not stage:
            yield Fact("history")
        for entry in history:
            if f.word(entry.get("role")) == "tool_call_invocation" and _kind(entry) not in _OWN_TOOLS:
                yield f.tool(entry.get("name"), entry.get("tool_call_id"))
    yield from _last_transfer(transcript, end)


def _kind(request: Json) -> object:
    return request.get("type") or request.get("name")


def _last_transfer(transcript: list[Json], end: float | None) -> Iterator[Fact]:
    """A call object has no transfer events, and a caller whose transfer failed simply hangs up."""
    if requests := [entry.get("tool_call_id") for entry in transcript if _kind(entry) == "transfer_call"]:
        failed = any(
            each.get("tool_call_id") == requests[-1] and each.get("successful") is False for each in transcript
        )
        yield Fact("transfer", "failed" if failed else "started", end, "transfer_call")


def _history(call: Json, name: str) -> list[Json]:
    return f.objects(call.get(name)) or f.objects(call.get("scrubbed_" + name))


def _speech(transcript: list[Json]) -> Iterator[f.Said]:
    """Words are timed in seconds from the call's start. An entry is split where it spans a long silence."""
    for entry in transcript:
        role = f.word(entry.get("role"))
        if role == "user" or (role == "agent" and not f.obj(entry, "metadata").get("is_backchannel")):
            words = f.objects(entry.get("words")) or [{}]
            start = _ms(words[0], "start")
            for word, following in pairwise(words):
                stop, resumed = _ms(word, "end"), _ms(following, "start")
                if stop and resumed and resumed - stop > f.LEFT_WAITING_MS:
                    yield f.Said(role == "user", start, stop)
                    start = resumed
            yield f.Said(role == "user", start, _ms(words[-1], "end"))


def _ms(word: Json, edge: str) -> float | None:
    seconds = f.number(word.get(edge))
    return seconds and seconds * 1000


def verify(headers: Headers, body: bytes, secret: str, *, now: float | None = None) -> None:
    """Raises SignatureError unless Retell signed this body within five minutes. `secret` is the API key."""
    given = signatures.parts(signatures.header(headers, "x-retell-signature"))
    stamp = given.get("v", "")
    expected = hmac.digest(signatures.key_of(secret), body + signatures.raw(stamp), "sha256").hex()
    signatures.require(given.get("d", ""), expected)
    signatures.require_recent(stamp, 300, now)


PROVIDER = Provider("Retell", read, verify)
translate, record = PROVIDER.translate, PROVIDER.record
