"""How often `gate --baseline` raises a false alarm, and how often it finds a real regression. Seeded.

Each trial draws a baseline and a build, and runs the gate's own comparison on them. The turns of a call share a
random factor, as they share a network path. Every gate fails now and then, so that every comparison is in play.
"""

import argparse
import json
import random

from otel_callreceipt.core.settings import Settings
from otel_callreceipt.release.calls import Calls
from otel_callreceipt.release.rules import decide
from otel_callreceipt.release.selection import Selection
from otel_callreceipt.release.sources import Sources
from otel_callreceipt.release.summary import Summarizer
from otel_callreceipt.tracing import attributes as attr
from otel_callreceipt.tracing.codec import SpanData

FAILURES = {"turn_timing": 0.1, "interruption": 0.1, "tool_effect": 0.03, "outcome": 0.05}
VERDICTS = ("slow_response", "barge_in_failed", "uncertain_tool_effect", "false_complete")
CHANGES = {
    "no change": {},
    "no change, in 4 groups": {"by": ["region"]},
    "outcome 95% to 85%": {"outcome": 0.15},
    "outcome 95% to 65%": {"outcome": 0.35},
    "replies 20% slower": {"slower": 1.2},
    "replies 50% slower": {"slower": 1.5},
    "one reply in 10 takes 3 times as long": {"stalls": 0.1},
}
summarize = Summarizer(Settings())


def draw(rng, calls, slower=1.0, stalls=0.0, **failures):
    summaries = []
    for number in range(calls):
        failed = {gate: rng.random() < chance for gate, chance in (FAILURES | failures).items()}
        interrupted = rng.random() < 0.6
        failed["interruption"] &= interrupted
        pace = 700 * slower * rng.lognormvariate(0, 0.25)
        turns = range(rng.randint(3, 10))
        values = {attr.GATE[gate]["status"]: "fail" if bad else "pass" for gate, bad in failed.items()}
        values |= {
            attr.SCHEMA: 1,
            attr.VERDICT: next((v for v, bad in zip(VERDICTS, failed.values(), strict=True) if bad), "healthy"),
            attr.TERMINAL_STATUS: "completed",
            attr.TAG + "region": str(number % 4),
            attr.GATE["reachability"]["status"]: "pass",
            attr.RESPONSE_VALUES: [
                pace * rng.lognormvariate(0, 0.3) * (1 + 2 * (rng.random() < stalls)) for _ in turns
            ],
        }
        if interrupted:
            values[attr.INTERRUPTION_VALUES] = [rng.lognormvariate(5.3, 0.5) for _ in range(rng.randint(1, 3))]
        else:
            values[attr.GATE["interruption"]["status"]] = "skipped"
        summaries.append(summarize(str(number), SpanData("call_receipt", "", 1, 1, values)))
    return Calls(Sources([]), Selection(), summaries)


def alarms(change, calls, trials):
    """The share of trials in which the baseline rule would not let the build ship."""
    rng, settings = random.Random(f"{change} {calls}"), dict(CHANGES[change])
    by, count = settings.pop("by", ()), 0
    for _ in range(trials):
        decision = decide(draw(rng, calls, **settings), baseline=draw(rng, calls), by=by)
        count += any(finding.rule.startswith("baseline") for finding in decision.problems)
    return count / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[20, 50, 200], help="in each of the two builds")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for change in CHANGES:
        rates = {calls: alarms(change, calls, options.trials) for calls in options.calls}
        text = f"{change:40}" + "".join(f"{rate:8.1%} of {calls}" for calls, rate in rates.items())
        print(json.dumps({"change": change, "alarms": rates}) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
