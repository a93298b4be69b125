import re

import pytest

from otel_callreceipt.core.evaluate import judge
from otel_callreceipt.core.policy import Policy
from otel_callreceipt.core.settings import Settings
from otel_callreceipt.core.stream import Stream, read_streams
from otel_callreceipt.release.report.chart import Flag, chart
from otel_callreceipt.release.report.terminal import draw_timeline
from tests.report.calls import audio, event, fleet, simple, speech
from tests.support import ROOT


def charted(stream):
    return chart(stream.events, judge(stream.events, Policy()))


def drawn(stream, width=80):
    return draw_timeline(stream, judge(stream.events, Policy()), width)


def attempt(start, stop, key="op", **returned):
    return [
        event(start, "tool.attempted", operation_id=key, action="book"),
        event(stop, "tool.returned", operation_id=key, **returned),
    ]


def test_a_late_reply_in_the_terminal():
    stream = simple("late", 1800, attempt(1200, 2000, response="rejected"))
    assert drawn(stream, 51) == [
        "late: slow_response",
        "",
        "           |0s  |0.5s     |1.5s     |2.5s     |3.5s",
        "call       |......................................|",
        "caller     .#########..............................",
        "assistant  ............................##########..",
        "tool       ............########....................",
        "outcome    .......................................|",
        "FAIL                 ^^^^^^^^^^^^^^^^^^ turn_timing",
        "",
        "# sound or tool   | moment   + verified   x failed",
        "? in doubt   ^ finding",
        "",
        "      0.00s  call       connected",
        "      1.20s  tool       book: rejected (800 ms)",
        "      3.90s  outcome    nothing promised",
        "      4.00s  call       completed",
        "",
        "turn_timing at 1.00s: The reply came late: 1800 ms,",
        "  limit 1200 ms (turn 1).",
    ]


@pytest.mark.parametrize(
    ("extra", "flag"),
    [
        ([*speech(1700, 2400), event(1800, "user.interrupted")], Flag("interruption", 1700, 2500, True)),
        (
            attempt(200, 300, "settled", response="rejected") + attempt(1100, 1200, response="timeout"),
            Flag("tool_effect", 1100, 2700, True),
        ),
        (attempt(1100, 1200, response="ok"), Flag("tool_effect", 1100, 2700, False)),
        ([event(2650, "outcome.refuted")], Flag("outcome", 2650, 2650, True)),
        ([event(1200, "outcome.expected", name="booked")], Flag("outcome", 2700, 2700, True)),
    ],
)
def test_the_interval_behind_a_finding(extra, flag):
    assert charted(simple(extra=extra)).flags == [flag]


def test_an_intervals_length_is_rounded_as_its_sentence_is():
    (flag,) = charted(Stream("call", [*speech(0, 1000.6), *audio(2802.4, 3000)])).flags
    assert flag.stop - flag.start == 1802


def test_a_wait_that_adds_up_is_marked_where_it_happened():
    events = [*audio(0, 500), *speech(1000, 2000), *speech(5000, 6000), *speech(9000, 9500), *audio(10_000, 11_000)]
    assert charted(Stream("call", events)).flags == [Flag("turn_timing", 6000, 9000, True, partial=True)]
    assert any(line.startswith("turn_timing, last wait at 6.00s") for line in drawn(Stream("call", events)))


def test_the_attempt_that_was_sent_again_is_not_drawn_as_good():
    twice = attempt(1100, 1200, response="ok", receipt=True) + attempt(1300, 1400, response="ok", receipt=True)
    tools = [mark[3:] for mark in charted(simple(extra=twice)).marks if mark.lane == "tool"]
    assert tools == [("book: confirmed", "good"), ("book: sent again, confirmed", "bad")]


def bad_marks(stream):
    return [mark[:4] for mark in charted(stream).marks if mark.tone == "bad"]


def test_an_unchecked_outcome_is_drawn_beside_one_that_was_verified():
    extra = [event(1200, "outcome.expected", name="broadband"), event(2650, "outcome.verified", name="phone")]
    assert bad_marks(simple(extra=extra)) == [("outcome", 2700, 2700, "broadband: never checked")]


def test_the_lookup_that_contradicts_a_tool_is_drawn_as_bad():
    extra = [*attempt(1100, 1200, response="ok"), event(2000, "tool.reconciled", operation_id="op", applied=False)]
    assert bad_marks(simple(extra=extra)) == [("tool", 2000, 2000, "book: found not applied")]


def test_times_over_their_limit_after_the_first_are_drawn_too():
    events = [*speech(0, 1000), *audio(3000, 4500), *speech(4000, 5500), *audio(7000, 8600), *speech(8000, 9500)]
    events += [*audio(10_000, 11_000), event(11_000, "outcome.none")]
    assert bad_marks(Stream("call", events)) == [
        ("call", 5500, 7000, "also late"),
        ("call", 8000, 8600, "also slow to stop"),
    ]


def test_an_axis_past_two_minutes_has_one_notation():
    axis = drawn(simple(reply_ms=140_000), 120)[2]
    assert axis.split() == ["|0:00", "|0:20", "|0:40", "|1:00", "|1:20", "|1:40", "|2:00"]


def test_an_outcome_settled_the_next_day_does_not_squeeze_the_call():
    stream = simple(extra=[event(86_400_000, "outcome.refuted", name="booked")])
    assert 2700 < charted(stream).views[0].stop < 3000
    assert "24:00:00.00  outcome    booked: refuted" in drawn(stream)


def test_a_long_call_gets_a_close_up_of_each_failure():
    drawing = charted(next(fleet(1, turns=(300, 300))))
    assert drawing.flags and len(drawing.views) == len(drawing.flags) + 1
    for flag in drawing.flags:
        assert any(view.start <= flag.start <= flag.stop <= view.stop < view.start + 15_000 for view in drawing.views)


def test_every_worked_case_is_drawn_within_the_width_with_a_sentence_for_each_problem():
    streams = [s for path in (ROOT / "tests/cases").glob("*.jsonl") for s in read_streams(str(path), Settings())]
    assert len(streams) > 80
    for stream in [*streams, Stream("empty", [])]:
        receipt = judge(stream.events, stream.policy_under(Settings()))
        for width in (40, 120):
            lines = draw_timeline(stream, receipt, width)
            assert all(len(line) <= width for line in lines[2 : lines.index("", 2)]), stream.call_id
        named = {re.split("[:, ]", line)[0] for line in lines}
        assert {gate for gate, result in receipt.gates.items() if result.reason} <= named
        assert receipt.healthy or "No gate failed, and none is unknown." not in lines
