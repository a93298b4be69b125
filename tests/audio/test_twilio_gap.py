import pytest

from tests.twilio_media.line import Line
from tests.twilio_media.test_stream import caller, converse, speech


@pytest.mark.parametrize(("stop", "verdict"), [(7, "healthy"), (11, "insufficient_evidence")])
async def test_a_gap_is_found_in_frames_that_have_no_timestamps(clock, stop, verdict):
    line = Line(clock, caller())
    line._due = sorted(due for due in line._due if not 5 < due[0] < stop)
    for _, _, message in line._due:
        message.get("media", {}).pop("timestamp", None)
    assert (await converse(line, (3.5, speech("Hello"))))["verdict"] == verdict
