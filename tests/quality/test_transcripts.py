import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from otel_callreceipt.core.errors import InputError
from otel_callreceipt.quality.transcripts import read_transcripts
from tests.quality.support import chat, write

CALLS = [{"id": "1", "type": "function", "function": {"name": "book", "arguments": '{"day": "tue"}'}}]
TURNS = (
    ("instructions", "Be brief."),
    ("caller", "Tuesday, please."),
    ("tool_call", 'book({"day": "tue"})'),
    ("tool_result", "book: done"),
    ("agent", "Booked."),
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "User", "content": [{"type": "text", "text": "Tuesday,"}, {"type": "audio", "transcript": "please."}]},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "name": "book", "content": "done"},
    {"role": "assistant", "content": "Booked."},
]
VAPI = [
    {"role": "system", "message": "Be brief.", "time": 1},
    {"role": "user", "message": "Tuesday, please."},
    {"role": "tool_calls", "message": "", "toolCalls": CALLS},
    {"role": "tool_call_result", "name": "book", "result": "done"},
    {"role": "bot", "message": "Booked."},
]
AT = "2026-06-01T09:00:00.000Z"
REPORT = {"type": "end-of-call-report", "call": {"id": "a", "createdAt": AT}}


@pytest.mark.parametrize(
    "document",
    [
        {"call_id": "a", "called_at": AT, "messages": CHAT},
        {"message": {**REPORT, "artifact": {"messages": VAPI}}},
        {"message": {**REPORT, "messages": VAPI, "artifact": {"messages": []}}},
        {**REPORT, "artifact": {"messages": VAPI}},
        [{"id": "a", "type": "inboundPhoneCall", "startedAt": AT, "messages": VAPI}],
    ],
)
def test_each_form_gives_the_same_transcript(document):
    other = {"message": {"type": "conversation-update", "call": {"id": "a"}, "messages": VAPI[:2]}}
    text = "\r\n".join(json.dumps(each, indent=1) for each in (other, document, document))
    Path("t.json").write_text("\ufeff" + text, encoding="utf-8")
    (got,) = read_transcripts("t.json")
    assert (got.call_id, got.turns, got.called_at) == ("a", TURNS, datetime(2026, 6, 1, 9, tzinfo=UTC))
    assert "Tuesday" not in repr(got)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"messages": CHAT}, "call_id"),
        ({"call_id": "b", "transcript": "private"}, "expected .*messages"),
        (
            {"call_id": "b", "messages": [{"role": "usr", "content": "private"}]},
            r"messages\[0\]: .*did you mean 'user'",
        ),
        ({"call_id": "b", "messages": [{"role": "user", "body": "private"}]}, "expected content"),
        ({"call_id": "b", "messages": [{"role": "user", "content": [{"input_audio": "private"}]}]}, "as text"),
        (chat("a", "private"), "given before, with another transcript"),
    ],
)
def test_what_cannot_be_read_in_full_is_refused(second, message):
    with pytest.raises(InputError, match="t.jsonl: line 2: .*" + message) as caught:
        read_transcripts(write("t.jsonl", [chat("a"), second]))
    assert "private" not in str(caught.value)
