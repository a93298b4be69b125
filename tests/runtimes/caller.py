"""A synthetic caller, who knows when each sample was said and heard. Times are `time.monotonic()` values."""

import asyncio
import io
import random
import subprocess
import threading
import time
import wave
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import soxr

LOUD = 300  # of 32767, about -41 dBFS: speech starts and ends at its first and last sample above this
FRAME = 0.02
PAUSE = 0.35  # a shorter silence is part of the sound around it
AGENT_VOICE = "en-gb"
SHORT = "Yes we can do that"
LONG = (
    "We have a visit on Monday morning and another on Tuesday morning and one more on Wednesday around noon "
    "and then a few more later in the week if none of those are any good for you"
)
DONE = "That is all done"


@cache
def clip(text, rate, voice=AGENT_VOICE):
    speech = subprocess.run(["espeak-ng", "-v", voice, "-s", "160", "--stdout", text], capture_output=True, check=True)
    with wave.open(io.BytesIO(speech.stdout)) as file:
        samples = soxr.resample(np.frombuffer(file.readframes(2**30), np.int16), file.getframerate(), rate)
    loud = np.flatnonzero(np.abs(samples.astype(int)) > LOUD)
    return samples[loud[0] : loud[-1] + 1]


@dataclass
class Cue:
    """What the scripted services do about the caller's latest utterance."""

    text: str = ""
    reply: str = SHORT
    heard: bool = True  # whether there is a transcript
    thinking: float = 0.3
    leading_silence: float = 0
    interruptible: bool = True
    tool: str | None = None
    arguments: dict = field(default_factory=dict)

    def voice(self, text, rate):
        return bytes(round(self.leading_silence * rate) * 2) + clip(text, rate).tobytes()


class Interval(NamedTuple):
    start: float
    stop: float


class Caller:
    """`noise` is the line's standard deviation. The speech's is about 3,200. A frame is up to `jitter` s late."""

    def __init__(self, script, noise=15, seed=0, jitter=0):
        self.script, self._noise_level, self._seed, self._jitter = script, noise, seed, jitter
        self.cue = Cue()
        self.said = []
        self.answered = True  # an agent that is slow to start clears this until it is ready
        self.cpu_seconds = 0
        self._speech = np.zeros(0)
        self._loud = []
        self._stalled = False

    async def call(self, send, listen, rate, agent_rate):
        """Play the script. `send` takes each microphone frame, and `listen` runs until it is cancelled."""
        self.rate, self.agent_rate = rate, agent_rate
        self._noise = np.random.default_rng(self._seed).normal(0, self._noise_level, rate * 7)
        line = [asyncio.create_task(self._microphone(send)), asyncio.create_task(listen())]
        try:
            async with asyncio.timeout(900):
                while not self.answered:
                    await asyncio.sleep(0.1)
                await asyncio.sleep(1)
                await self.script(self)
        finally:
            for task in line:
                task.cancel()
            await asyncio.gather(*line, return_exceptions=True)
            self.drop(time.monotonic())

    def on_own_thread(self, coroutine):
        """The caller has its own event loop, so that the agent's cannot hold up its clock."""
        done = Future()

        def run():
            try:
                asyncio.run(coroutine)
                self.cpu_seconds = time.thread_time()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return asyncio.wrap_future(done)

    async def _microphone(self, send):
        """A frame leaves when its last sample would have been captured."""
        size, began, self._sent = round(FRAME * self.rate), time.monotonic(), 0
        self._began = began
        while True:
            due = began + (self._sent + size) / self.rate + random.uniform(0, self._jitter)
            await asyncio.sleep(due - time.monotonic())
            offset = self._sent % len(self._noise)
            frame = self._noise[offset : offset + size].copy()
            spoken, self._speech = self._speech[:size], self._speech[size:]
            frame[: len(spoken)] += spoken
            self._sent += size
            if not self._stalled:
                await send(frame.clip(-32768, 32767).astype(np.int16).tobytes())

    async def stall(self, seconds):
        """The line loses every frame."""
        self._stalled = True
        await asyncio.sleep(seconds)
        self._stalled = False

    async def say(self, text, *, voice="en-us", gain=1, **cue):
        samples = await asyncio.to_thread(clip, text, self.rate, voice)
        cue = Cue(text, **cue)
        for reply in filter(None, (cue.reply, DONE)):  # made now, so that they do not hold up the agent
            await asyncio.to_thread(clip, reply, self.agent_rate)
        self.cue = cue
        wait = max(round((time.monotonic() - self._began) * self.rate) - self._sent, 0)  # not on a frame's edge
        start = self._began + (self._sent + wait) / self.rate
        self._speech = np.concatenate([np.zeros(wait), samples * gain])
        self.said.append(Interval(start, start + len(samples) / self.rate))
        await asyncio.sleep(self.said[-1].stop - time.monotonic())

    def hear(self, pcm, rate, at):
        """Audio that starts to play at `at`."""
        loud = np.flatnonzero(np.abs(np.frombuffer(pcm, np.int16).astype(int)) > LOUD)
        for run in np.split(loud, np.flatnonzero(np.diff(loud) > rate // 500) + 1) if len(loud) else ():
            self._loud.append(Interval(at + int(run[0]) / rate, at + int(run[-1] + 1) / rate))

    def drop(self, at):
        """Whatever has not played by `at` never will."""
        while self._loud and self._loud[-1].stop > at:
            start = self._loud.pop().start
            if start < at:
                self._loud.append(Interval(start, at))

    @property
    def heard(self):
        sounds = []
        for start, stop in self._loud:
            if sounds and start - sounds[-1].stop < PAUSE:
                start = sounds.pop().start
            sounds.append(Interval(start, stop))
        return sounds

    async def reply(self, listen_for=None, patience=20):
        """Wait for the agent to start, then listen for so many seconds, or else to the end."""
        asked = self.said[-1].stop if self.said else 0
        async with asyncio.timeout(patience):
            while not (self._loud and asked < self.heard[-1].start < time.monotonic()):
                await asyncio.sleep(0.1)
        await (self.silence() if listen_for is None else asyncio.sleep(listen_for))

    async def silence(self):
        while self._loud and time.monotonic() - self._loud[-1].stop < 0.7:
            await asyncio.sleep(0.1)

    def responses(self):
        """From the end of each utterance to the next sound, unless the agent talked on or the caller did."""
        heard, found = self.heard, []
        for said, following in zip(self.said, [*self.said[1:], None], strict=True):
            sound = next((sound for sound in heard if sound.stop > said.stop), None)
            if sound and said.stop < sound.start and (following is None or sound.start < following.start):
                found.append(Interval(said.stop, sound.start))
        return found

    def barge_ins(self):
        """From the start of each utterance over the agent to the end of the agent's sound."""
        heard = self.heard
        return [Interval(s.start, h.stop) for s in self.said for h in heard if h.start < s.start < h.stop]
