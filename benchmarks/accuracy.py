"""How far a receipt's response and stop times are from the audio that a separate caller sent and heard.

Each call runs in real time, in a process of its own, with the caller on its own thread and clock. A time that the
receipt lacks counts as an infinite error. The targets, over the clean and the noisy line together, are 30 ms at the
median and 80 ms at the 95th percentile. The harsh line shows what happens beyond them.

Beside each is the runtime's own figure:
  pipecat  UserBotLatencyObserver, and InterruptionFrame to BotStoppedSpeakingFrame
  livekit  a message's e2e_latency, and the caller's speaking state to playback_finished
  twilio   a bridge's end of turn to its first audio, and nothing from deciding to stop to sending `clear`
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from math import inf
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent))

import otel_callreceipt as cr
from otel_callreceipt.release.stats import percentile
from tests.runtimes.caller import Caller
from tests.runtimes.conversation import conversation

LINES = {"clean": 15, "noisy": 300, "harsh": 600}  # white noise, about 45, 20 and 14 dB below the speech
JUDGED = ("clean", "noisy")
FIGURES = [("", "error"), ("", "p95"), ("own_", "error")]
MATCH_SECONDS = 1  # a figure belongs to the true interval that ends this near to it


async def on_pipecat(caller, own):
    from pipecat.frames.frames import BotStoppedSpeakingFrame, InterruptionFrame
    from pipecat.observers.user_bot_latency_observer import UserBotLatencyObserver

    from otel_callreceipt.integrations.pipecat import ReceiptObserver
    from tests.runtimes.pipecat_rig import place_call

    latency, interrupted = UserBotLatencyObserver(), [-inf]
    latency.add_event_handler("on_latency_measured", lambda _, took: own["response"].append((time.monotonic(), took)))

    def pushed(output, frame):
        now = time.monotonic()
        if isinstance(frame, InterruptionFrame):
            interrupted[0] = now
        elif isinstance(frame, BotStoppedSpeakingFrame):
            own["stop"].append((now, now - interrupted[0]))

    gc.freeze()
    (observer, _), _ = await place_call(
        caller,
        "CA1",
        lambda: [ReceiptObserver("CA1"), latency],
        prepare=lambda worker, transport: transport.output().add_event_handler("on_before_push_frame", pushed),
    )
    return await observer.call.closed()


async def on_livekit(caller, own):
    from livekit.agents import Agent

    from otel_callreceipt.integrations.livekit import attach
    from tests.runtimes.livekit_rig import place_call

    async def start(session):
        call, speaking = attach(session, "CA1"), []

        @session.on("conversation_item_added")
        def message(event):
            if "e2e_latency" in (metrics := getattr(event.item, "metrics", {})):
                began = metrics["started_speaking_at"] - time.time() + time.monotonic()
                own["response"].append((began, metrics["e2e_latency"]))

        @session.on("user_state_changed")
        def state(event):
            if event.new_state == "speaking" and session.agent_state == "speaking":
                speaking.append(time.monotonic())

        @session.output.audio.on("playback_finished")
        def finished(event):
            if event.interrupted and speaking:
                own["stop"].append((speaking[-1] + 0.5, time.monotonic() - speaking[-1]))  # near where it paused

        await session.start(Agent(instructions=""), record=False)
        return call

    gc.freeze()
    return await (await place_call(caller, start)).closed()


async def on_twilio(caller, own):
    from tests.runtimes.phone import ring
    from tests.twilio_media.bridge import Bridge

    class Timed(list):
        def append(self, milliseconds):
            own["response"].append((time.monotonic(), milliseconds / 1000))

    gc.freeze()
    bridge = await ring(caller, "CA1", Bridge(caller, own_response_ms=Timed()).answer)
    own["stop"] = [(stop, 0) for _, stop in caller.barge_ins()]
    return bridge.receipt


RUNTIMES = {"pipecat": on_pipecat, "livekit": on_livekit, "twilio": on_twilio}


def errors(truths, figures):
    """For each true interval, by how many milliseconds its figure is too long. Figures are (end, seconds)."""
    found = []
    for start, stop in truths:
        end, seconds = min(figures, key=lambda figure: abs(figure[0] - stop), default=(inf, 0))
        found.append((seconds - (stop - start)) * 1000 if abs(end - stop) <= MATCH_SECONDS else inf)
    return found


def measure(runtime, line, turns, seed):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "CALLRECEIPT_", "LIVEKIT_"))]:
        del os.environ[name]
    seed += list(LINES).index(line)
    caller, own = Caller(conversation(turns, seed), LINES[line], seed), {"response": [], "stop": []}
    with tempfile.TemporaryDirectory() as folder:
        cr.configure(ledger=Path(folder, "ledger.sqlite"), file=Path(folder, "calls.jsonl"))
        receipt = asyncio.run(RUNTIMES[runtime](caller, own))
        cr.shutdown()
    shift, result = time.monotonic() - time.time(), {}
    for kind, truths, samples in (
        ("response", caller.responses(), receipt.responses),
        ("stop", caller.barge_ins(), receipt.interruptions),
    ):
        ours = [((each.start_ms + each.value_ms) / 1000 + shift, each.value_ms / 1000) for each in samples]
        result[kind] = errors(truths, ours)
        result["own_" + kind] = [error for error in errors(truths, own[kind]) if error != inf]
        result["extra_" + kind] = [len(ours) - sum(error != inf for error in result[kind])]
    return result


def summary(calls):
    def pooled(name):
        return [abs(value) for call in calls for value in call[name]]

    def shown(statistic, values):
        return round(statistic(values), 1) if values and statistic(values) != inf else None

    figures = {"turns": len(pooled("response")), "barge_ins": len(pooled("stop"))}
    for kind in ("response", "stop"):
        figures[f"{kind}_error_ms"] = shown(median, pooled(kind))
        figures[f"{kind}_p95_ms"] = shown(lambda values: percentile(values, 95), pooled(kind))
        figures[f"own_{kind}_error_ms"] = shown(median, pooled("own_" + kind))
    figures["missed"] = (pooled("response") + pooled("stop")).count(inf)
    figures["extra"] = sum(pooled("extra_response") + pooled("extra_stop"))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=33, help="on each line; two in three are barge-ins")
    parser.add_argument("--runtime", action="append", choices=RUNTIMES)
    parser.add_argument("--jobs", type=int, default=5, help="calls at once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    runtimes = options.runtime or list(RUNTIMES)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        calls = {
            runtime: {line: pool.submit(measure, runtime, line, options.turns, options.seed) for line in LINES}
            for runtime in runtimes
        }
        results = {
            runtime: summary([lines[line].result() for line in JUDGED])
            | {"lines": {line: summary([call.result()]) for line, call in lines.items()}}
            for runtime, lines in calls.items()
        }
    if options.json:
        print(json.dumps(results))
        return
    columns = [f"{own}{kind}_{figure}_ms" for kind in ("response", "stop") for own, figure in FIGURES]
    print(f"{'Absolute error, ms':<36}{'response':<27}stop")
    print(f"{'':<20}{'turns':>6}{'barge':>6}" + f"{'median':>9}{'p95':>9}{'own':>9}" * 2 + f"{'missed':>8}{'extra':>7}")
    for runtime, result in results.items():
        for line, row in {**result["lines"], "+".join(JUDGED): result}.items():
            cells = "".join(f"{'none' if row[column] is None else row[column]:>9}" for column in columns)
            counts = f"{row['turns']:>6}{row['barge_ins']:>6}"
            print(f"{runtime + ' ' + line:<20}{counts}{cells}{row['missed']:>8}{row['extra']:>7}")


if __name__ == "__main__":
    main()
