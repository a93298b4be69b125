"""Score a call's transcript with a function of your own, and see that the scores leave its verdict alone.

Run it in an empty folder: it writes scores.jsonl and spans.jsonl there. It needs the `quality` extra, and no model.
"""

import otel_callreceipt as cr
from otel_callreceipt import quality

MESSAGES = [
    {"role": "user", "content": "Can I come in on Tuesday at ten?"},
    {"role": "assistant", "content": "Yes, you are booked for Tuesday at ten."},
]


def brevity(transcript: quality.Transcript, metric: quality.Metric) -> int:
    """Takes off a point for every 25 words in the agent's longest turn."""
    longest = max(len(turn.text.split()) for turn in transcript.turns if turn.role == "agent")
    return max(metric.scale - longest // 25, 1)


def main() -> None:
    calendar: set[str] = set()  # the agent says that it has booked, and never does
    cr.configure(file="spans.jsonl")
    with cr.call("call-1") as call:
        call.connected(answered_by="human")
        with call.user_speech():
            pass
        with call.playback():
            pass
        call.expect("booked", verify=lambda: "tue-10" in calendar, within=0)
    cr.shutdown()

    scored = quality.score(
        {"call_id": "call-1", "messages": MESSAGES},
        judge=brevity,
        judge_name="brevity-1",
        metrics=["conciseness"],
        out="scores.jsonl",
        export="spans.jsonl",
    )
    assert call.receipt
    print("conciseness:", scored.calls["call-1"]["conciseness"])
    print("verdict:", call.receipt.verdict.value)


if __name__ == "__main__":
    main()
