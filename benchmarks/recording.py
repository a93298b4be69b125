"""`callreceipt replay --from audio` on a long two-channel call: time, peak memory, and the error of its figures.

The target is an hour in at most a minute, in memory that does not grow with the length. Needs espeak-ng.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.audio.voices import PHRASES, REPLY, say, track

FORMATS = {"wav-8k": (8000, "wav"), "flac-16k": (16000, "flac"), "mp3-44k": (44100, "mp3"), "wav-48k": (48000, "wav")}
VOICES = ["en-us", "en-gb+f2", "en-us+m5", "en-gb-scotland+f4"]
SCENE = 12  # seconds: a question, the reply, a barge-in that stops it, and a second reply


def write(path, rate, minutes, noise, kind):
    """Gives the true response and stop times, in ms."""
    rng, responses, stops = random.Random(1), [], []
    with soundfile.SoundFile(path, "w", rate, 2) as file:
        for scene in range(round(minutes * 60 / SCENE)):
            voice = rng.choice(VOICES)
            question = say(rng.choice(PHRASES), rate, voice)
            barge_in = say(rng.choice([text for text in PHRASES if len(text) > 20]), rate, voice)
            replied = 0.8 + len(question) / rate + (first := rng.uniform(0.5, 1.2))
            interrupted = replied + rng.uniform(0.8, 1.5)
            reply = say(REPLY, rate, "en-gb")[: round((interrupted + rng.uniform(0.25, 0.6) - replied) * rate)]
            again = interrupted + len(barge_in) / rate + (second := rng.uniform(0.5, 1.2))
            responses += [first * 1000, second * 1000]
            stops.append((replied + np.flatnonzero(np.abs(reply) > 300)[-1] / rate - interrupted) * 1000)
            caller = track(SCENE, rate, [(0.8, question), (interrupted, barge_in)], noise, kind, seed=scene)
            agent = track(SCENE, rate, [(replied, reply), (again, say("Very well", rate, "en-gb"))], 5, seed=scene + 1)
            file.write(np.stack([caller, agent], axis=1) / 32768)  # libsndfile garbles 16-bit stereo into MP3
    return responses, stops


def errors(measured, true):
    """Samples are matched in order, so a missed or an extra one is reported in place of the errors."""
    if len(measured) != len(true):
        return {"samples": len(measured), "expected": len(true)}
    median, p95 = np.percentile(np.abs(np.subtract(measured, true)), [50, 95]).round(1).tolist()
    return {"samples": len(true), "median": median, "p95": p95}


def measure(folder, name, minutes, noise, kind):
    rate, suffix = FORMATS[name]
    path = folder / f"call.{suffix}"
    responses, stops = write(path, rate, minutes, noise, kind)
    command = [sys.executable, "-m", "otel_callreceipt", "replay", path, "--from", "audio", "--json"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"XDG_STATE_HOME": str(folder)}) as child:
        receipt = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    seconds = time.perf_counter() - began
    path.unlink()
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)),
        "response_error_ms": errors(receipt["response_ms"], responses),
        "stop_error_ms": errors(receipt["interrupt_stop_ms"], stops),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--noise", type=float, default=300, help="standard deviation; the speech's is about 3,000")
    parser.add_argument("--kind", choices=["white", "hum", "swell"], default="white")
    parser.add_argument("--format", choices=FORMATS, action="append")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = {
            name: measure(Path(folder), name, options.minutes, options.noise, options.kind)
            for name in options.format or FORMATS
        }
    print(json.dumps(results) if options.json else "\n".join(f"{name}: {row}" for name, row in results.items()))


if __name__ == "__main__":
    main()
