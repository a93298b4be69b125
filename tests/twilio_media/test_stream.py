import logging

import numpy as np
import pytest

import otel_callreceipt as cr
from otel_callreceipt.integrations import twilio_media
from tests.audio.voices import REPLY, say, to_mulaw, track
from tests.twilio_media.line import CLEAR, STOP, Line, media

ASKED = 3.0  # when the caller's first utterance ends


def caller(*later, seconds=12, noise=100):
    question = say("I would like to book an appointment")
    clips = [(ASKED - len(question) / 8000, question), *((at, say(text)) for at, text in later)]
    return track(seconds, 8000, clips, noise)


def speech(text=REPLY, silence=0.0, chunk=0.2):
    audio = to_mulaw(np.concatenate([np.zeros(round(silence * 8000), np.int16), say(text, voice="en-gb")]))
    size = round(chunk * 8000)
    return [media(audio[start : start + size]) for start in range(0, len(audio), size)]


async def converse(line, *script, **options):
    """Each step is a time and either messages to send or a function of the stream."""
    script, socket, line.seen = list(script), await line.accept(), []
    async with twilio_media.attach(socket, **options) as stream:
        stream.call.no_outcome()
        async for message in socket.iter_json():
            line.seen.append(message)
            while script and line.now >= script[0][0] - 1e-6:
                step = script.pop(0)[1]
                if callable(step):
                    await step(stream, socket)
                else:
                    for each in step:
                        await socket.send_json(each)
    return stream.call.receipt.to_dict() | {"basis": stream.call.receipt.basis}


def gate(receipt, name):
    return tuple(receipt["gates"][name].values())


@pytest.mark.parametrize("chunk", [0.02, 0.2, 30])
@pytest.mark.parametrize("delay", [0, 0.06])
async def test_times_are_those_at_twilio_whatever_the_chunks_and_the_network(clock, chunk, delay):
    line = Line(clock, caller((6, "Wait that is the wrong day")), delay=delay)
    reply, again = speech(silence=0.3, chunk=chunk), speech("Sorry about that", chunk=chunk)
    receipt = await converse(line, (3.5, reply), (6.2, [CLEAR]), (8.2, again))
    stopped = 6 + len(say("Wait that is the wrong day")) / 8000
    expected = [(0.8 + delay) * 1000, (8.2 + delay - stopped) * 1000]
    assert receipt["response_ms"] == pytest.approx(expected, abs=25)
    assert receipt["interrupt_stop_ms"] == pytest.approx([(0.2 + delay) * 1000], abs=25)
    assert (receipt["verdict"], receipt["basis"]) == ("healthy", "acknowledged")


async def test_audio_paced_in_real_time_under_jitter(clock):
    line = Line(clock, caller((6, "Wait that is the wrong day"), seconds=8), delay=0.02, jitter=0.08)
    paced = [(3.5 + max(n - 5, 0) * 0.02, [chunk]) for n, chunk in enumerate(speech(chunk=0.02)[:140])]
    receipt = await converse(line, *paced, (6.2, [CLEAR]))
    assert receipt["response_ms"] == pytest.approx([520], abs=60)
    assert receipt["interrupt_stop_ms"] == pytest.approx([(line.cleared_at - 6) * 1000], abs=40)


async def test_a_delay_that_only_marks_show_makes_the_reply_slow(clock):
    receipt = await converse(Line(clock, caller(), buffer=0.9), (3.5, speech()))
    assert receipt["response_ms"] == pytest.approx([1400], abs=25)
    assert receipt["verdict"] == "slow_response"


async def test_flushed_marks_are_not_taken_for_audio_that_played(clock):
    """All seven seconds are acknowledged at the clear, which would put their start before the question."""
    line = Line(clock, caller((4.5, "Wait that is the wrong day"), seconds=7))
    receipt = await converse(line, (3.5, speech(chunk=30)), (4.7, [CLEAR]))
    assert receipt["response_ms"] == pytest.approx([500], abs=25)
    assert receipt["interrupt_stop_ms"] == pytest.approx([200], abs=25)


async def test_a_bridge_that_never_clears_talks_over_the_caller(clock):
    """It finished sending seconds before the caller spoke, so only Twilio's queue is sounding."""
    receipt = await converse(Line(clock, caller((5, "Wait that is the wrong day"))), (3.5, speech()))
    assert receipt["verdict"] == "barge_in_failed"
    assert receipt["interrupt_stop_ms"] == pytest.approx([len(say(REPLY, voice="en-gb")) / 8 - 1500], abs=25)


async def test_late_chunks_after_the_clear_mean_that_it_had_not_stopped(clock):
    line = Line(clock, caller((5, "Wait that is the wrong day"), seconds=8))
    receipt = await converse(line, (3.5, speech()), (5.2, [CLEAR]), (5.3, speech()[:3]))
    assert receipt["interrupt_stop_ms"] == pytest.approx([900], abs=40)


async def test_a_backchannel_is_not_judged_unless_the_bridge_clears_for_it(clock):
    ignored = await converse(Line(clock, caller((5, "Yeah"))), (3.5, speech()))
    assert (ignored["verdict"], ignored["interrupt_stop_ms"]) == ("healthy", [])
    obeyed = await converse(Line(clock, caller((5, "Yeah"), seconds=7)), (3.5, speech()), (5.6, [CLEAR]))
    assert obeyed["interrupt_stop_ms"] == pytest.approx([600], abs=25)


async def test_a_clear_with_no_speech_gives_no_instant_stop(clock):
    receipt = await converse(Line(clock, caller(seconds=7)), (3.5, speech()), (5.6, [CLEAR]))
    assert gate(receipt, "interruption") == ("skipped", None)


async def test_uninterruptible_audio(clock):
    async def notice(stream, socket):
        with stream.uninterruptible():
            for message in speech():
                await socket.send_json(message)

    receipt = await converse(Line(clock, caller((5, "Wait that is the wrong day"))), (3.5, notice))
    assert (receipt["verdict"], receipt["interrupt_stop_ms"]) == ("healthy", [])


async def test_a_bridge_that_stops_reading_moves_no_edge(clock):
    async def blocked(stream, socket):
        clock.advance(1.6)

    line = Line(clock, caller())
    receipt = await converse(line, (2.5, blocked), (4, speech()), (4, blocked))
    assert receipt["response_ms"] == pytest.approx([1100], abs=45)


async def test_marks_that_never_return_leave_playback_unknown(clock):
    receipt = await converse(Line(clock, caller(), echoes=False), (3.5, speech()))
    assert gate(receipt, "turn_timing") == gate(receipt, "interruption") == ("unknown", "not_observed")


@pytest.mark.parametrize("chunk", [0.2, 30])
async def test_audio_that_twilio_never_acknowledged_is_unknown_however_soon_the_caller_leaves(clock, chunk):
    unaddressed = [message | {"streamSid": None} for message in speech(chunk=chunk)]
    receipt = await converse(Line(clock, caller(seconds=6)), (3.5, unaddressed))
    assert gate(receipt, "turn_timing") == ("unknown", "not_observed")


@pytest.mark.parametrize(("sid", "verdict"), [("MZ1", "healthy"), (None, "insufficient_evidence")])
async def test_a_last_reply_is_not_taken_as_played_while_its_mark_is_late(clock, sid, verdict):
    last = [message | {"streamSid": sid} for message in speech()]
    line = Line(clock, caller((5, "Yes please"), seconds=8.5), delay=0.06, buffer=0.2)
    assert (await converse(line, (3.5, speech("Hello")), (6.2, last)))["verdict"] == verdict


async def test_a_clear_that_twilio_ignored_is_no_stop_though_later_marks_return(clock):
    line = Line(clock, caller((5, "No thanks"), seconds=14))
    receipt = await converse(line, (3.5, speech()[:15]), (5.2, [{"event": "clear"}]), (6.6, speech("Sorry")))
    assert gate(receipt, "interruption") == ("unknown", "not_observed")


async def test_a_bridge_that_stops_listening_for_good_is_unknown(clock):
    async def deaf(stream, socket):
        clock.advance(20)
        line._due.clear()

    line = Line(clock, caller())
    assert gate(await converse(line, (3.5, speech("Hello")), (6, deaf)), "interruption") == ("unknown", "not_observed")


async def test_the_bridge_sees_its_own_messages_and_none_of_ours(clock):
    own = {"event": "mark", "streamSid": "MZ1", "mark": {"name": "reply"}}
    line = Line(clock, caller(seconds=6))
    line.schedule(1, {"event": "dtmf", "dtmf": {"digit": "1"}})
    await converse(line, (3.5, sent := [*speech("Hello there"), own]))
    others = [message for message in line.seen if message["event"] != "media"]
    assert [message["event"] for message in others] == ["connected", "start", "dtmf", "mark", "stop"]
    assert others[3] == own
    assert [m for m in line.received if "callreceipt:" not in str(m.get("mark"))] == sent


@pytest.mark.parametrize(
    ("ending", "code", "status"), [((STOP,), 1006, "completed"), ((), 1000, "completed"), ((), 1006, "failed")]
)
async def test_how_the_call_ended(clock, ending, code, status):
    socket = await Line(clock, caller(seconds=4), ending=ending, code=code).accept()
    async with twilio_media.attach(socket) as stream:
        async for _ in socket.iter_text():
            pass
    assert stream.call.receipt.terminal_status == status
    assert not {"receive", "send", "close"} & vars(socket).keys()


async def test_the_bridges_own_error_is_its_own_and_fails_the_call(clock):
    socket = await Line(clock, caller(seconds=4)).accept()
    with pytest.raises(KeyError):
        async with twilio_media.attach(socket) as stream:
            raise KeyError
    assert stream.call.receipt.terminal_status == "failed"


@pytest.mark.parametrize("bad", [{"payload": "secret words!"}, {}, None, {"payload": "", "timestamp": "secret"}])
async def test_a_bad_message_reaches_the_bridge_and_gives_unknown(clock, caplog, bad):
    line = Line(clock, caller(seconds=6))
    line.schedule(5, message := {"event": "media", "media": bad})
    with caplog.at_level(logging.DEBUG):
        receipt = await converse(line, (3.5, speech("Hello")))
    assert message in line.seen
    assert receipt["verdict"] == "insufficient_evidence"
    assert "Evidence of call" in caplog.text
    assert "secret" not in caplog.text
    assert "CA1" not in caplog.text


async def test_the_call_is_named_by_start_and_an_open_one_is_borrowed(clock):
    socket = await Line(clock, caller(seconds=1)).accept()
    async with cr.call("CA1") as outer:
        async with twilio_media.attach(socket) as stream:
            assert stream.call is outer
        assert outer.receipt is None
    socket = await Line(clock, caller(seconds=1)).accept()
    async with cr.call("another") as other, twilio_media.attach(socket) as stream:
        assert cr.current_call() is stream.call is not other
        assert stream.call.id == outer.id


@pytest.mark.parametrize(("options", "verdict"), [({"call_id": "CA1"}, "healthy"), ({}, "insufficient_evidence")])
async def test_attaching_after_start_was_read_needs_the_id(clock, options, verdict):
    line = Line(clock, caller(seconds=6))
    del line._due[:]
    line._due += sorted(Line(clock, caller(seconds=6))._due)[2:]
    assert (await converse(line, (3.5, speech("Hello")), **options))["verdict"] == verdict


def test_something_that_is_not_a_socket():
    with pytest.raises(TypeError, match="needs an async websocket"):
        twilio_media.attach("CA1")


async def test_an_application_that_closes_the_call_itself_loses_no_edge(clock):
    async def close(stream, socket):
        stream.call.close()

    receipt = await converse(Line(clock, caller(seconds=6)), (4.5, speech()), (4.6, close))
    assert receipt["verdict"] == "slow_response"


@pytest.mark.parametrize(
    ("start", "stop", "verdict"), [(6, 7, "healthy"), (5, 11, "insufficient_evidence"), (0, 6, "insufficient_evidence")]
)
async def test_a_long_gap_in_the_callers_audio_is_unknown_wherever_it_falls(clock, start, stop, verdict):
    line = Line(clock, np.roll(caller(), 0 if start else 6 * 8000))
    line._due = sorted(due for due in line._due if not start < due[0] < stop)
    assert (await converse(line, (3.5 if start else 9.5, speech("Hello"))))["verdict"] == verdict
