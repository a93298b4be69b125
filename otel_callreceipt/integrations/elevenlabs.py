"""ElevenLabs agents: post-call webhooks and conversation objects."""

import hmac
import re
from collections.abc import Iterator

from ..core.errors import InputError
from .hosted import facts as f
from .hosted import signatures
from .hosted.facts import Fact, Json, Notice
from .hosted.provider import Provider
from .hosted.signatures import Headers, SignatureError

__all__ = ["SignatureError", "record", "translate", "verify"]

_UNREACHED = {"busy": "busy", "no-answer": "no-answer", "no_answer": "no-answer", "failed": "failed"}
# `termination_reason` is free text and may be empty. 1006 and the other close codes mean a broken connection.
_ORDINARY = re.compile(
    r"^$|end_call tool|ended by remote party|^client disconnected(: 100[015])?$|transferred|voicemail|max\w* duration"
)
_SILENCE = re.compile("silence|inactivity")
_LATENCY = "convai_ttf_audio_since_silence"  # in seconds. The other metrics each time only a part of the wait
_LEFT_WAITING = 10  # seconds from the start of the caller's speech, whose end is not given
_OWN_TOOLS = (  # no side effect outside the call
    "end_call", "language_detection", "transfer_to_agent", "transfer_to_number", "skip_turn",
    "play_keypad_touch_tone", "voicemail_detection",
)  # fmt: skip


def read(payload: Json) -> Notice:
    kind, data = f.word(payload.get("type")), f.obj(payload, "data") or payload
    call_id = f.identifier(data.get("conversation_id"))
    if call_id is None:
        if kind and data is not payload:  # a notice about a voice, say
            return Notice(None, [])
        raise InputError("not an ElevenLabs webhook or conversation: it has no conversation_id")
    facts = list(f.labels(f.obj(data, "conversation_initiation_client_data", "dynamic_variables")))
    if kind == "call_initiation_failure":
        status = _UNREACHED.get(f.word(data.get("failure_reason")), "failed")
        facts += [Fact("final"), Fact("status", status, f.when(payload.get("event_timestamp")))]
    elif kind == "answering_machine_detection":  # its shape is not published, so it may only count against a call
        who = f.word(data.get("answered_by") or f.obj(data, "metadata", "body").get("AnsweredBy"))
        if who.startswith(("machine", "voicemail", "fax")):
            facts.append(Fact("answered", "fax" if who == "fax" else "voicemail"))
    elif "status" in data or "transcript" in data:
        facts += _conversation(data, f.word(data.get("status")))
    return Notice(call_id, facts)


def _conversation(data: Json, status: str) -> Iterator[Fact]:
    metadata, transcript = f.obj(data, "metadata") or data, f.objects(data.get("transcript"))
    start, seconds = f.when(metadata.get("start_time_unix_secs")), f.number(metadata.get("call_duration_secs"))
    end = f.when(start + (seconds or 0) * 1000) if start else None
    result = f.word((f.obj(metadata, "phone_call") or f.obj(metadata, "whatsapp")).get("call_result"))
    if status == "initiated":
        yield Fact("status", "queued", start)
    elif result not in _UNREACHED and (transcript or status == "in-progress" or (seconds and status != "failed")):
        yield Fact("status", "in-progress", start)
    if status not in ("done", "failed"):
        return
    yield Fact("final")
    tools = [fact for entry in transcript for fact in _tools(entry, end)]
    reason = f.word(metadata.get("termination_reason"))
    if result in _UNREACHED or status == "failed" or metadata.get("error"):
        yield Fact("status", _UNREACHED.get(result, "failed"), end)
    elif _ORDINARY.search(reason) or _SILENCE.search(reason):
        yield Fact("status", "completed", end)
    if _SILENCE.search(reason):  # either side may be the one that fell silent
        yield Fact("unmeasured")
    if "transferred to number" in reason and not any(fact.kind == "transfer" for fact in tools):
        yield Fact("transfer", "started", end)
    if result == "voicemail" or "voicemail" in reason:
        yield Fact("answered", "voicemail")
    if transcript:
        yield Fact("history")
    yield from _turns(transcript, seconds or 0)
    yield f.spoken(_speech(transcript), start)
    yield from tools


def _speech(transcript: list[Json]) -> Iterator[f.Said]:
    """Only an entry's start is given, in whole seconds, so it is put in the middle of that second."""
    for entry in transcript:
        if entry.get("message") and entry.get("time_in_call_secs") is not None:
            yield f.Said(f.word(entry.get("role")) == "user", _second(entry) * 1000 + 500, None)


def _turns(transcript: list[Json], seconds: float) -> Iterator[Fact]:
    asked: Json | None = None  # what the caller said last, if it has had no reply
    for index, entry in enumerate(transcript):
        latency = f.number(f.obj(entry, "conversation_turn_metrics", "metrics", _LATENCY).get("elapsed_time"))
        if f.word(entry.get("role")) == "user":
            yield from _unanswered(asked, _second(entry))
            asked = asked if entry.get("ignored_as_backchannel") else entry
        elif latency or (asked and entry.get("message")):
            yield f.turn(index, latency and latency * 1000)
            asked = None
    yield from _unanswered(asked, seconds)


def _unanswered(asked: Json | None, until: float) -> Iterator[Fact]:
    if asked and until - _second(asked) > _LEFT_WAITING:
        yield Fact("unmeasured")


def _second(entry: Json) -> float:
    return f.number(entry.get("time_in_call_secs")) or 0


def _tools(entry: Json, end: float | None) -> Iterator[Fact]:
    """`entry` is one of the transcript, or a workflow's step, whose tools are listed nowhere else."""
    for request in f.objects(entry.get("tool_calls") or entry.get("requests")):
        name, kind = request.get("tool_name"), request.get("type")
        if name == "transfer_to_number":
            yield Fact("transfer", "started", end, f.identifier(request.get("request_id")) or "")
        if not (kind in ("system", "workflow") if kind else name in _OWN_TOOLS):
            yield f.tool(name, request.get("request_id"))
    for result in f.objects(entry.get("tool_results") or entry.get("results")):
        for step in f.objects(f.obj(result, "result").get("steps")):
            yield from _tools(step, end)
        name = f.word(f.obj(result, "result").get("result_type")) or f.word(result.get("tool_name"))
        failed = bool(result.get("is_error")) or name.endswith("_error")
        if name.startswith("transfer_to_number"):  # success means that it was dialled
            yield Fact("transfer", "failed" if failed else "started", end, f.identifier(result.get("request_id")) or "")
        elif name.startswith("voicemail_detection") and not failed:
            yield Fact("answered", "voicemail")


def verify(headers: Headers, body: bytes, secret: str, *, now: float | None = None) -> None:
    """Raises SignatureError unless ElevenLabs signed this body within 30 minutes, before or after now."""
    given = signatures.parts(signatures.header(headers, "elevenlabs-signature"))
    stamp = given.get("t", "")
    expected = hmac.digest(signatures.key_of(secret), signatures.raw(stamp) + b"." + body, "sha256").hex()
    signatures.require(given.get("v0", ""), expected)
    signatures.require_recent(stamp, 1800, now)


PROVIDER = Provider("ElevenLabs", read, verify)
translate, record = PROVIDER.translate, PROVIDER.record
