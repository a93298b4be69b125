"""Payloads shaped like each provider's. Every piece of content in them holds the word SECRET."""

import hmac
import json
import time
from datetime import UTC, datetime
from email.utils import formatdate
from urllib.parse import parse_qsl, urlencode

START = 1_790_000_000_000  # ms
END = START + 30_000
PHONE = "+15550100SECRET"


def iso(ms):
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def vapi(kind, call="call-1", at=0, **fields):
    nested = {"id": call, "status": "ringing", "type": "inboundPhoneCall", "customer": {"number": PHONE}}
    return {"message": {"type": kind, "timestamp": START + at, "call": nested, **fields}}


def vapi_request(name, id="request-1", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def vapi_report(call="call-1", reason="customer-ended-call", turns=(800, 900), tools=(), artifact=None, **fields):
    requests = [vapi_request(name, f"request-{n}", who="SECRET") for n, name in enumerate(tools, 1)]
    messages = [
        {"role": "system", "message": "SECRET", "time": START},
        {"role": "user", "message": "SECRET", "time": START + 1000, "endTime": START + 3000},
        *({"role": "tool_calls", "toolCalls": [request], "time": START + 3100} for request in requests),
        {"role": "bot", "message": "SECRET", "time": START + 2900, "endTime": START + 6000},
    ]
    metrics = {"turnLatencies": [{"turnLatency": ms, "modelLatency": 0} for ms in turns], "turnLatencyAverage": 0}
    artifact = {"messages": messages, "transcript": "SECRET", "performanceMetrics": metrics, **(artifact or {})}
    fields = {"startedAt": iso(START), "endedAt": iso(END), "analysis": {"successEvaluation": "true"}, **fields}
    return vapi("end-of-call-report", call, 33_000, endedReason=reason, artifact=artifact, **fields)


def twilio(status=None, call="CA1", at=0, **fields):
    form = {"CallSid": call, "AccountSid": "ACSECRET", "From": PHONE, "FromCity": "", "Direction": "outbound-api"}
    if status:
        form |= {"CallStatus": status, "Timestamp": formatdate(START / 1000 + at)}
    return form | fields


def retell(event="call_ended", call="call_1", reason="user_hangup", turns=(700, 650), tools=(), **fields):
    body = {"call_id": call, "call_status": "ongoing", "start_timestamp": START, "from_number": PHONE}
    if event in ("call_ended", "call_analyzed"):
        history = [{"role": "user", "content": "SECRET"}, {"role": "agent", "content": "SECRET"}]
        history += [
            {"role": "tool_call_invocation", "name": name, "tool_call_id": f"request-{n}", "arguments": "SECRET"}
            for n, name in enumerate(tools)
        ]
        body |= {"call_status": "ended", "end_timestamp": END, "disconnection_reason": reason}
        body |= {"latency": {"e2e": {"values": list(turns), "p50": 1}}, "transcript_with_tool_calls": history}
    return {"event": event, "call": body | fields}


def elevenlabs(call="conv_1", turns=(0.9,), more=(), **metadata):
    transcript = []
    for seconds in turns:
        metrics = {"convai_llm_service_ttfb": {"elapsed_time": 0.1}}
        if seconds:
            metrics["convai_ttf_audio_since_silence"] = {"elapsed_time": seconds}
        transcript.append({"role": "user", "message": "SECRET", "time_in_call_secs": 2})
        transcript.append({"role": "agent", "message": "SECRET", "conversation_turn_metrics": {"metrics": metrics}})
    metadata = {"start_time_unix_secs": START // 1000, "call_duration_secs": 30, **metadata}
    data = {"conversation_id": call, "status": "done", "transcript": [*transcript, *more], "metadata": metadata}
    return {"type": "post_call_transcription", "event_timestamp": END // 1000 + 5, "data": data}


def signed(provider, payload, secret, url=None, age=0):
    """The body and headers of a webhook."""
    body = (urlencode if provider == "twilio" else json.dumps)(payload).encode()
    return body, signature(provider, body, secret, url, age)


def signature(provider, body, secret, url=None, age=0):
    """The headers for any bytes. Twilio's are signed by its own SDK."""
    if provider == "twilio":
        from twilio.request_validator import RequestValidator

        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        return {"X-Twilio-Signature": RequestValidator(secret).compute_signature(url, form)}

    def mac(signed):
        return hmac.digest(secret.encode(), signed, "sha256").hex()

    now = time.time() - age
    seconds, ms = int(now), int(now * 1000)
    if provider == "vapi":
        return {"X-Timestamp": str(ms), "X-Signature": mac(b"%d.%b" % (ms, body))}
    if provider == "retell":
        return {"X-Retell-Signature": f"v={ms},d={mac(b'%b%d' % (body, ms))}"}
    return {"ElevenLabs-Signature": f"t={seconds},v0={mac(b'%d.%b' % (seconds, body))}"}


def mixed_call(number, random):
    """One call's webhooks in order, as (provider, payload). Every one of them can change the receipt or its spans."""
    call, turns = f"call-SECRET-{number}", [random.randrange(400, 1400) for _ in range(random.randrange(1, 9))]
    tools = ["book_slot"] * (random.random() < 0.3)
    match number % 4:
        case 0:
            reason = random.choice(
                ["customer-ended-call"] * 4 + ["voicemail", "pipeline-error-x", "assistant-forwarded-call"]
            )
            name, payloads = "vapi", [
                vapi("status-update", call, -2000, status="ringing"),
                vapi("status-update", call, status="in-progress"),
                *[vapi("hang", call, 9000)] * (random.random() < 0.2),
                *(vapi("tool-calls", call, 3100, toolCallList=[vapi_request(name)]) for name in tools),
                vapi("status-update", call, 31_000, status="ended", endedReason=reason),
                vapi_report(call, reason, turns, tools),
            ]  # fmt: skip
        case 1:
            name, payloads = "twilio", [
                twilio("initiated", call, -5),
                twilio("ringing", call, -4),
                twilio("in-progress", call),
                twilio(call=call, AnsweredBy=random.choice(["human", "human", "machine_start"])),
                twilio("completed", call, 30, CallDuration="30"),
            ]  # fmt: skip
        case 2:
            analysis = {"in_voicemail": random.random() < 0.2, "call_summary": "SECRET"}
            name, payloads = "retell", [
                retell("call_started", call),
                retell("call_ended", call, turns=turns, tools=tools),
                retell("call_analyzed", call, turns=turns, tools=tools, call_analysis=analysis),
            ]  # fmt: skip
        case _:
            name, payloads = "elevenlabs", [elevenlabs(call, [ms / 1000 for ms in turns])]
    return [(name, payload) for payload in payloads]
