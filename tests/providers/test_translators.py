import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import otel_callreceipt as cr
from otel_callreceipt.integrations import elevenlabs, hosted, retell, twilio, vapi
from otel_callreceipt.integrations.hosted.story import Known, tell
from tests.providers import payloads as p

LENIENT = cr.Policy(advisory=["interruption", "outcome"])


def judged(provider, *payloads, policy=None, **options):
    (stream,) = provider.translate(*payloads, **options)
    assert "SECRET" not in json.dumps(stream.events)
    return cr.evaluate(stream.events, policy)


def state(receipt, gate):
    return receipt.gates[gate][:2]


@pytest.mark.parametrize(
    ("provider", "payload", "times"),
    [(vapi, p.vapi_report(), [800, 900]), (retell, p.retell(), [700, 650]), (elevenlabs, p.elevenlabs(), [900])],
)
def test_a_final_record_proves_the_connection_and_its_own_latencies_and_no_more(provider, payload, times):
    receipt = judged(provider, payload)
    assert (receipt.response_ms, receipt.basis, receipt.terminal_status) == (times, "reported", "completed")
    assert [result.status for result in receipt.gates.values()] == ["pass", "pass", "unknown", "skipped", "fail"]
    assert receipt.verdict == "insufficient_evidence"
    assert judged(provider, payload, policy=LENIENT).healthy


def test_speech_notices_give_no_latency_and_no_barge_in():
    edges = [
        ("user", "started", 980),
        ("assistant", "started", 1660),
        ("user", "stopped", 1823),
        ("assistant", "stopped", 10_593),
    ]
    notices = [p.vapi("speech-update", at=at, role=role, status=status) for role, status, at in edges]
    receipt = judged(vapi, p.vapi("status-update", status="in-progress"), *notices, p.vapi("user-interrupted", at=2000))
    assert receipt.response_ms == receipt.interrupt_stop_ms == []
    assert state(receipt, "turn_timing") == state(receipt, "interruption") == ("unknown", "not_observed")


LEFT_WAITING = {"messages": [{"role": "user", "time": p.START, "endTime": p.START + 900}]}


@pytest.mark.parametrize(
    ("provider", "payloads"),
    [
        (vapi, [p.vapi_report(turns=())]),  # with an average of 0
        (vapi, [p.vapi_report(turns=(800, 0))]),
        (vapi, [p.vapi_report(turns=(800, None))]),
        (vapi, [p.vapi_report(turns=(800, -163))]),
        (vapi, [p.vapi_report(), p.vapi("hang")]),
        (vapi, [p.vapi_report(reason="silence-timed-out")]),
        (vapi, [p.vapi_report(artifact=LEFT_WAITING)]),
        (retell, [p.retell(turns=())]),
        (retell, [p.retell(reason="inactivity")]),
        (elevenlabs, [p.elevenlabs(turns=(0.9, None))]),
        (elevenlabs, [p.elevenlabs(more=[{"role": "user", "message": "Hello?", "time_in_call_secs": 9}])]),
    ],
)
def test_a_wait_that_was_not_timed_never_passes(provider, payloads):
    assert state(judged(provider, *payloads), "turn_timing") == ("unknown", "not_observed")


def vapi_talk(*entries):
    messages = [{"role": role, "time": p.START + a * 1000, "endTime": p.START + b * 1000} for role, a, b in entries]
    return vapi, p.vapi_report(turns=[800], artifact={"messages": messages})


def retell_talk(*entries):
    said = [{"role": role.replace("bot", "agent"), "words": [{"start": a, "end": b}]} for role, a, b in entries]
    return retell, p.retell(turns=[800], transcript_with_tool_calls=said)


@pytest.mark.parametrize("talk", [vapi_talk, retell_talk])
@pytest.mark.parametrize(
    ("more", "status"),
    [
        ([], "pass"),
        ([("user", 7, 8), ("bot", 15, 16)], "unknown"),  # two replies, one figure
        ([("user", 5, 7), ("bot", 6, 9)], "pass"),  # the agent talked on, so nobody waited
        ([("user", 7, 8)], "unknown"),  # hung up after 22 s without a reply
        ([("user", 27, 29)], "pass"),  # said goodbye
    ],
)
def test_every_wait_in_the_transcript_needs_a_figure(talk, more, status):
    assert judged(*talk(("user", 1, 2), ("bot", 3, 6), *more)).gates["turn_timing"].status == status


@pytest.mark.parametrize(
    ("reason", "verdict"),
    [
        ("", "healthy"),
        ("end_call tool was called.", "healthy"),
        ("Call ended by remote party", "healthy"),
        ("Client disconnected: 1000", "healthy"),
        ("Client disconnected: 1006", "insufficient_evidence"),
        ("Stopped because the SECRET guardrail was triggered", "insufficient_evidence"),
        ("inactivity timeout", "insufficient_evidence"),
        ("voicemail_detection tool was called.", "unreachable"),
    ],
)
def test_elevenlabs_reasons(reason, verdict):
    assert judged(elevenlabs, p.elevenlabs(termination_reason=reason), policy=LENIENT).verdict == verdict


def test_an_elevenlabs_conversation_with_no_status_has_not_ended():
    assert judged(elevenlabs, p.elevenlabs()["data"] | {"status": None}).terminal_status is None


@pytest.mark.parametrize(("who", "expected"), [("human", None), ("machine_start", "voicemail"), ("fax", "fax")])
def test_elevenlabs_machine_detection_only_counts_against_a_call(who, expected):
    detection = {"type": "answering_machine_detection", "data": {"conversation_id": "conv_1", "answered_by": who}}
    (stream,) = elevenlabs.translate(p.elevenlabs(), detection)
    assert next((event["answered_by"] for event in stream.events if "answered_by" in event), None) == expected


def test_a_tool_inside_an_elevenlabs_workflow_must_be_accounted_for():
    step = {"type": "nested_tools", "requests": [{"type": "webhook", "tool_name": "book", "request_id": "1"}]}
    entry = {"role": "agent", "tool_results": [{"type": "workflow", "result": {"steps": [step]}}]}
    assert state(judged(elevenlabs, p.elevenlabs(more=[entry])), "tool_effect") == ("unknown", "not_observed")


@pytest.mark.parametrize(("requests", "status"), [(1, "pass"), (2, "unknown")])
def test_one_ledger_entry_accounts_for_one_request(requests, status, tmp_path):
    """The other may have reached a replica with another ledger, and booked again."""
    cr.configure(file=tmp_path / "calls.jsonl", ledger=str(tmp_path / "ledger.sqlite3"))

    @cr.effect("calendar", rejects=ValueError, receipt=lambda made: made)
    def book(slot):
        return "booking-1"

    with cr.join("call-1"):
        book("tue-10")
    (receipt,) = vapi.record(p.vapi_report(tools=["book"] * requests))
    assert receipt.gates["tool_effect"].status == status


@pytest.mark.parametrize(("kind", "status"), [("function", "unknown"), ("query", "skipped")])
def test_a_function_named_like_one_of_vapis_own_tools_is_still_an_effect(kind, status):
    assistant = {"model": {"tools": [{"type": kind, "function": {"name": "query"}}]}}
    assert judged(vapi, p.vapi_report(tools=["query"], assistant=assistant)).gates["tool_effect"].status == status


def test_a_bad_item_in_a_list_is_named():
    with pytest.raises(cr.InputError, match="item 2: not a Vapi"):
        vapi.translate([p.vapi_report(), {"who": "SECRET"}])


def test_equal_latencies_are_separate_turns_and_a_slow_one_fails_beside_an_untimed_one():
    receipt = judged(vapi, p.vapi_report(turns=(800, 800, 0, 1546)))
    assert (receipt.response_ms, receipt.verdict) == ([800, 800, 1546], "slow_response")


@pytest.mark.parametrize(
    ("reason", "started", "verdict", "status"),
    [
        ("assistant-ended-call-after-message-spoken", True, "healthy", "completed"),
        ("exceeded-max-duration", True, "healthy", "completed"),
        ("call.in-progress.twilio-completed-call", True, "healthy", "completed"),
        ("customer-did-not-answer", True, "unreachable", "no-answer"),
        ("customer-busy", False, "unreachable", "busy"),
        ("call.in-progress.error-sip-outbound-call-failed-to-connect", False, "unreachable", "failed"),
        ("call.start.error-get-assistant", False, "unreachable", "failed"),
        ("assistant-request-returned-no-assistant", False, "unreachable", "failed"),
        ("call.ringing.sip-inbound-caller-hungup-before-call-connect", False, "unreachable", "canceled"),
        ("voicemail", True, "unreachable", "completed"),
        ("pipeline-error-openai-llm-failed", True, "call_failed", "failed"),
        ("call.in-progress.error-assistant-did-not-receive-customer-audio", True, "call_failed", "failed"),
        ("worker-shutdown", True, "call_failed", "failed"),
        ("a-reason-from-next-year", True, "insufficient_evidence", None),
    ],
)
def test_vapi_reasons(reason, started, verdict, status):
    never = {} if started else {"startedAt": None, "artifact": {"messages": []}}
    receipt = judged(vapi, p.vapi_report(reason=reason, **never), policy=LENIENT)
    assert (receipt.verdict, receipt.terminal_status) == (verdict, status)


def test_old_vapi_shapes_and_call_objects():
    report = p.vapi_report()["message"]
    old = {
        **report,
        "timestamp": p.iso(p.END),
        "messages": report["artifact"]["messages"],
        "artifact": {"messages": []},
    }
    del old["startedAt"], old["endedAt"]
    assert state(judged(vapi, {"message": old}), "reachability") == ("pass", None)
    call = {key: report[key] for key in ("endedReason", "startedAt", "endedAt", "artifact")}
    calls = [{**call, "id": name, "type": "webCall", "status": "ended", "results": []} for name in "ab"]
    for shape in (calls, {"results": calls}, json.dumps(calls).encode()):
        assert [(s.call_id, cr.evaluate(s.events).response_ms) for s in vapi.translate(shape)] == [
            ("a", [800, 900]),
            ("b", [800, 900]),
        ]
    assert judged(vapi, calls[0]).response_ms == [800, 900]
    log = {"call_id": "c", "events": [{"at_s": 0.1, "event": {"type": "status-update", "status": "in-progress"}}]}
    assert state(judged(vapi, log), "reachability") == ("pass", None)


@pytest.mark.parametrize(
    "fields",
    [
        {"toolCallList": [p.vapi_request("book")]},
        {"toolCallList": [{"id": "1", "name": "book", "parameters": {}}]},
        {"toolCalls": [{"id": "1", "function": {"name": "book", "arguments": {"a": 1}}}]},
        {"toolWithToolCallList": [{"toolCall": p.vapi_request("book")}]},
        {"functionCall": {"name": "book", "parameters": {}}},
    ],
)
def test_a_tool_that_only_the_provider_saw_is_unknown(fields):
    payloads = p.vapi("tool-calls", **fields), p.vapi_report()
    assert state(judged(vapi, *payloads), "tool_effect") == ("unknown", "not_observed")
    assert judged(vapi, *payloads, read_only=["Book"]).gates["tool_effect"].status == "skipped"


def test_the_providers_own_tools_are_no_effects_and_a_withheld_history_is_unknown():
    assert judged(vapi, p.vapi_report(tools=["endCall"])).gates["tool_effect"].status == "skipped"
    assert judged(retell, p.retell(tools=["end_call"])).gates["tool_effect"].status == "skipped"
    used = {"role": "agent", "tool_calls": [{"tool_name": "book", "request_id": "1"}]}
    for provider, payload in (
        (vapi, p.vapi_report(artifact={"messages": []})),
        (retell, p.retell(transcript_with_tool_calls=None)),
        (retell, p.retell(post_session_transcript_with_tool_calls=[{"role": "tool_call_invocation", "name": "crm"}])),
        (elevenlabs, p.elevenlabs(more=[used])),
    ):
        assert judged(provider, payload).gates["tool_effect"].status == "unknown"


def test_an_appointment_that_the_provider_calls_successful_is_no_outcome():
    """An interim transcript once invented consent, and the tool and the analysis both reported success."""
    receipt = judged(retell, p.retell("call_analyzed", tools=["book"], call_analysis={"call_successful": True}))
    assert (state(receipt, "tool_effect"), state(receipt, "outcome")) == (
        ("unknown", "not_observed"),
        ("fail", "not_verified"),
    )


def leg(status, sid="CA2", **fields):
    return p.twilio(status, sid, 20, ParentCallSid="CA1", **fields)


def dial(status, **fields):
    return p.twilio(CallStatus="in-progress", DialCallStatus=status, DialCallSid="CA2", **fields)


def dialled(error):
    result = {"tool_name": "transfer_to_number", "request_id": "1", "is_error": error}
    return p.elevenlabs(more=[{"role": "agent", "tool_results": [result]}])


def forwarded(*statuses):
    return p.vapi_report(reason="assistant-forwarded-call", artifact={"transfers": [{"status": s} for s in statuses]})


DONE = p.twilio("completed", at=30, CallDuration="30")


@pytest.mark.parametrize(
    ("provider", "payloads", "reason", "handed_over"),
    [
        (vapi, [forwarded()], "not_verified", False),  # logged as forwarded, though the call may have dropped
        (vapi, [p.vapi("transfer-update", destination={"type": "number"}), p.vapi_report()], "not_verified", False),
        (vapi, [forwarded("connected")], "not_verified", True),
        (vapi, [forwarded("busy", "completed")], "not_verified", True),
        (vapi, [forwarded("voicemail")], "refuted", False),
        (vapi, [forwarded("cancelled")], "refuted", False),
        (vapi, [p.vapi_report(reason="call.forwarding.operator-busy")], "refuted", False),
        (vapi, [p.vapi_report(reason="customer-ended-call-during-transfer")], "refuted", False),
        (twilio, [DONE, dial("completed", DialBridged="true")], "not_verified", True),
        (twilio, [DONE, leg("completed"), dial("completed", DialBridged="false")], "refuted", False),
        (twilio, [DONE, dial("no-answer")], "refuted", False),
        (twilio, [DONE, leg("in-progress", AnsweredBy="machine_end_beep")], "refuted", False),
        (twilio, [DONE, leg("canceled", "CA3"), leg("completed", AnsweredBy="human")], None, True),
        (twilio, [p.twilio(call="CA2", AnsweredBy="human"), DONE, dial("answered")], None, True),
        (retell, [p.retell(reason="call_transfer")], "not_verified", False),
        (retell, [p.retell("transfer_bridged"), p.retell(reason="call_transfer")], "not_verified", True),
        (retell, [p.retell("transfer_started"), p.retell("transfer_cancelled"), p.retell()], "refuted", False),
        (elevenlabs, [dialled(error=False)], "not_verified", False),
        (elevenlabs, [dialled(error=True)], "refuted", False),
        (elevenlabs, [p.elevenlabs(termination_reason="Call was transferred to number")], "not_verified", False),
    ],
)
def test_a_transfer_counts_only_with_proof_of_who_answered(provider, payloads, reason, handed_over):
    receipt = judged(provider, *payloads)
    assert state(receipt, "outcome") == ("fail" if reason else "pass", reason)
    assert receipt.gates["outcome"].subject == (reason and "transfer")
    assert state(receipt, "reachability") == ("pass", None)
    assert ("call.transferred" in {event["type"] for event in provider.translate(*payloads)[0].events}) == handed_over


def failure(reason):
    return {"type": "call_initiation_failure", "data": {"conversation_id": "c", "failure_reason": reason}}


@pytest.mark.parametrize(
    ("provider", "payloads", "reason"),
    [
        (twilio, [DONE], None),  # the only callback, by default
        (twilio, [DONE, p.twilio("ringing", at=40)], None),  # ringing, recorded after the end
        (twilio, [DONE | {"AnsweredBy": "machine_start"}], "voicemail"),  # a machine is also `completed`
        (twilio, [DONE | {"AnsweredBy": "unknown"}, p.twilio(AnsweredBy="fax")], "fax"),
        (twilio, [p.twilio("initiated")], "not_connected"),
        (twilio, [p.twilio("completed", CallDuration="0", Duration="1")], "no_connect_event"),
        (twilio, [p.twilio("busy")], "busy"),
        (twilio, [{"calls": [{"sid": "CA1", "status": "completed", "duration": "9", "answered_by": None}]}], None),
        (retell, [p.retell(reason="dial_no_answer", call_status="not_connected")], "no_answer"),
        (retell, [p.retell(reason="sip_routing_error", call_status="not_connected")], "failed"),
        (retell, [p.retell(reason="ivr_reached")], "ivr"),
        (retell, [p.retell(), p.retell("call_analyzed", call_analysis={"in_voicemail": True})], "voicemail"),
        (elevenlabs, [failure("no-answer")], "no_answer"),
        (elevenlabs, [failure("SECRET")], "failed"),
        (elevenlabs, [p.elevenlabs(phone_call={"call_result": "voicemail"})], "voicemail"),
    ],
)
def test_reachability(provider, payloads, reason):
    assert judged(provider, *payloads).gates["reachability"].reason == reason


def test_a_dialled_legs_end_is_not_the_calls_and_a_fault_after_connecting_fails_the_call():
    assert judged(twilio, p.twilio("in-progress"), leg("completed")).terminal_status is None
    assert judged(retell, p.retell(reason="error_asr", call_status="error"), policy=LENIENT).verdict == "call_failed"
    assert judged(elevenlabs, p.elevenlabs(error={"code": 1011}), policy=LENIENT).verdict == "call_failed"


def test_only_our_own_keys_are_read_from_metadata():
    metadata = {
        "callreceipt_workflow": "booking",
        "callreceipt_run": 7,
        "callreceipt_tag_region": "eu",
        "who": "SECRET",
    }
    (stream,) = retell.translate(p.retell(metadata=metadata))
    assert (stream.workflow, stream.tags, stream.origin) == ("booking", {"region": "eu"}, {"callreceipt.run.id": "7"})


def test_the_carrier_and_the_agent_cannot_hide_each_others_faults():
    def with_agent(ending, *payloads):
        edges = {"user.speech.started": 29_000, "user.speech.stopped": 29_500, "assistant.audio.started": 30_900}
        events = [{"t_ms": p.START + at, "type": kind} for kind, at in edges.items()]
        events.append({"t_ms": p.START, "type": "call.status", "status": "in-progress", "answered_by": "human"})
        events += [{"t_ms": p.START + 31_000, "type": "call.status", "status": ending}] * bool(ending)
        facts = [fact for payload in payloads for fact in twilio.read(payload).facts]
        return cr.evaluate(tell("CA1", facts, Known(events, owned=True)).events)

    assert with_agent(None, DONE).response_ms == [1400]  # Twilio's whole seconds put the end before the reply
    assert with_agent("failed", DONE).terminal_status == "failed"
    assert with_agent("completed", p.twilio("failed", at=40)).terminal_status == "failed"
    assert with_agent("completed", DONE, p.twilio(AnsweredBy="machine_start")).answered_by == "voicemail"


@given(st.integers(0, 10_000))
def test_repeats_and_order_change_nothing(seed):
    """Retell sends `call_ended` and `call_analyzed` several times over."""
    chance = random.Random(seed)
    webhooks = p.mixed_call(seed, chance)
    translate, orderly = hosted.load(webhooks[0][0]).translate, [payload for _, payload in webhooks]
    shuffled = orderly + chance.choices(orderly, k=4)
    chance.shuffle(shuffled)
    assert translate(*shuffled) == translate(*orderly)


ODD = [None, [], {}, [None], [[]], "", "x", "1e999", "9" * 30, 0, -1, 10**400, 1e308, float("nan"), True, "\ud800"]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize(
    ("provider", "payload"),
    [
        (vapi, p.vapi_report(tools=["a"], artifact={"transfers": [{"status": "busy"}]})),
        (vapi, p.vapi("tool-calls", toolCallList=[p.vapi_request("a")])),
        (twilio, DONE | dial("busy") | {"CallStatus": "completed"}),
        (twilio, leg("completed", AnsweredBy="human")),
        (retell, p.retell(tools=["a"], metadata={"callreceipt_workflow": "a"})),
        (elevenlabs, dialled(error=True)),
    ],
)
def test_any_value_in_any_field_gives_a_valid_stream_or_a_clear_error(provider, payload):
    for holder, key in places(payload):
        kept = holder[key]
        for holder[key] in ODD:
            try:
                streams = provider.translate(payload)
            except cr.InputError:
                continue
            assert not any(cr.evaluate(stream.events).healthy for stream in streams)
        holder[key] = kept


def retell_said(role, *spans, **fields):
    return {"role": role, "content": "SECRET", "words": [{"start": a, "end": b} for a, b in spans], **fields}


def asked_twice(source, pause):
    """The caller speaks from 1 to 2 s and again after the pause. The provider times only the reply to that."""
    again = 2 + pause
    if source == "vapi":
        spans = [("user", 1, 2), ("user", again, again + 1), ("bot", again + 2, again + 3)]
        messages = [{"role": role, "time": p.START + a * 1000, "endTime": p.START + b * 1000} for role, a, b in spans]
        return vapi, p.vapi_report(turns=[800], artifact={"messages": messages})
    if source == "elevenlabs":
        payload = p.elevenlabs()
        payload["data"]["transcript"][0]["time_in_call_secs"] = again
        payload["data"]["transcript"].insert(0, {"role": "user", "message": "SECRET", "time_in_call_secs": 1})
        return elevenlabs, payload
    spans = [(1, 2), (again, again + 1)]
    said = [retell_said("user", *spans)] if source == "retell, one entry" else [retell_said("user", s) for s in spans]
    return retell, p.retell(turns=[800], transcript_with_tool_calls=[*said, retell_said("agent", (again + 2, 29))])


@pytest.mark.parametrize("source", ["vapi", "retell", "retell, one entry", "elevenlabs"])
@pytest.mark.parametrize(("pause", "status"), [(1, "pass"), (15, "unknown")])
def test_a_quick_reply_does_not_hide_that_the_caller_had_to_ask_twice(source, pause, status):
    assert judged(*asked_twice(source, pause)).gates["turn_timing"].status == status


@pytest.mark.parametrize(
    ("then", "status"), [([], "unknown"), ([retell_said("agent", (3.5, 29))], "pass")], ids=["silence", "reply"]
)
def test_retells_backchannel_is_no_reply(then, status):
    mhm = retell_said("agent", (1.5, 1.8), metadata={"is_backchannel": True})
    history = [retell_said("user", (1, 3)), mhm, *then]
    receipt = judged(retell, p.retell(turns=[500], transcript_with_tool_calls=history))
    assert receipt.gates["turn_timing"].status == status


@pytest.mark.parametrize(
    ("results", "reason"),
    [([False], "refuted"), ([None], "not_verified"), ([True], "not_verified"), ([False, True], "not_verified")],
)
def test_a_transfer_that_only_retells_transcript_shows_is_expected(results, reason):
    payload = p.retell()
    for number, successful in enumerate(results):
        payload["call"]["transcript_with_tool_calls"] += [
            {"role": "tool_call_invocation", "type": "transfer_call", "name": "SECRET", "tool_call_id": f"t{number}"},
            {"role": "tool_call_result", "tool_call_id": f"t{number}", "successful": successful},
        ]
    outcome = judged(retell, payload).gates["outcome"]
    assert (outcome.reason, outcome.subject) == (reason, "transfer")


@pytest.mark.parametrize("name", ["end_call", "transfer_to_number"])
@pytest.mark.parametrize(("kind", "status"), [("webhook", "unknown"), ("system", "skipped"), (None, "skipped")])
def test_a_webhook_named_like_one_of_elevenlabs_own_tools_is_still_an_effect(name, kind, status):
    entry = {"role": "agent", "tool_calls": [{"type": kind, "tool_name": name, "request_id": "1"}]}
    assert judged(elevenlabs, p.elevenlabs(more=[entry])).gates["tool_effect"].status == status


@pytest.mark.parametrize("channel", ["phone_call", "whatsapp"])
@pytest.mark.parametrize("result", ["voicemail", "busy", "no_answer", "failed"])
def test_elevenlabs_call_results_on_either_channel(channel, result):
    receipt = judged(elevenlabs, p.elevenlabs(**{channel: {"call_result": result}}))
    assert state(receipt, "reachability") == ("fail", result)
