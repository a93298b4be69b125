"""A long, seeded conversation for the benchmarks: several voices and levels, and a barge-in on most turns."""

import asyncio
import random
from contextlib import suppress

from tests.runtimes.caller import LONG, SHORT

VOICES = ["en-us", "en-us+f3", "en-gb-x-rp", "en-029", "en-gb-scotland+m3", "en-us+f2"]
PHRASES = [
    "Can I book a visit for next week",
    "Sorry I meant the week after that",
    "Hold on which doctor would that be with",
    "Friday would suit me a lot better please",
    "Is there anything earlier in the morning",
    "My date of birth is the fifth of March",
    "No that will not work for me at all",
    "Should I bring my old prescriptions",
    "Thanks but I need a longer appointment",
    "Please send the details to my phone",
    "Actually could my wife come as well",
    "How much is that going to cost",
]


def conversation(turns, seed):
    rng = random.Random(seed)

    async def script(caller):
        for turn in range(turns):
            interrupted = turn % 3 != 2 and turn < turns - 1
            await caller.say(
                rng.choice(PHRASES),
                voice=rng.choice(VOICES),
                gain=rng.uniform(0.7, 1.1),
                reply=LONG if interrupted else SHORT,
                thinking=rng.uniform(0.2, 0.5),
                leading_silence=rng.choice([0, 0, 0.12, 0.3]),
            )
            with suppress(TimeoutError):  # an agent that misses a turn is simply asked the next thing
                await caller.reply(rng.uniform(0.6, 1.4) if interrupted else None, patience=10)
        await asyncio.sleep(0.5)

    return script
