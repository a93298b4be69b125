"""What the tests of both runtimes share: a calendar, a policy, and a way to run real-time calls side by side."""

import asyncio
import gc
import logging
import os
import uuid
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_callreceipt as cr
from otel_callreceipt.tracing.attributes import FIELDS
from tests.runtimes.caller import Caller

# The agents take about 1.3 s to reply and 0.5 s to stop. These limits leave room for a loaded machine.
POLICY = cr.Policy(
    max_first_response_ms=5000,
    max_tool_response_ms=20000,
    max_silence_ms=15000,
    max_interrupt_stop_ms=4500,
    min_barge_in_ms=2000,
)
SLOT = "tuesday-at-ten"
BOOK = {"tool": "book", "arguments": {"slot": SLOT}}
AT_ONCE = 3


class Calendar:
    """Commits at once and answers late."""

    def __init__(self, seconds=0.1, error=None):
        self.bookings, self._seconds, self._error = [], seconds, error

    async def create(self, slot):
        self.bookings.append(slot)
        reference = f"reference-{len(self.bookings)}"
        cr.current_call().expect("booked", verify=lambda: self.bookings == [slot], within=0)
        await asyncio.sleep(self._seconds)
        if self._error:
            raise self._error
        return {"id": reference}

    async def touched(self):
        await until(lambda: self.bookings)


def protected(function):
    return cr.effect("calendar", rejects=(), receipt=lambda booking: booking["id"])(function)


def new_id():
    return "CA" + uuid.uuid4().hex


def spans_of(exporter, call, name):
    """A closed call's spans whose names start with `name`. The receipt is the last to leave."""
    mine = [span for span in exporter.get_finished_spans() if span.attributes["gen_ai.conversation.id"] == call.id]
    return [span for span in mine if span.name.startswith(name)]


def responses(exporter, call):
    """Each tool's name, and how it ended."""
    tools = spans_of(exporter, call, "execute_tool")
    return sorted((span.name.split()[1], span.attributes[FIELDS["response"]]) for span in tools)


async def until(condition):
    async with asyncio.timeout(40):
        while not condition():
            await asyncio.sleep(0.02)


async def exported(exporter, call):
    await until(lambda: call.receipt and spans_of(exporter, call, "call_receipt"))
    return call.receipt


@dataclass
class Placed:
    """A finished call. `told` is what the model was given as the results of tools."""

    caller: Caller
    call: cr.Call
    told: list
    exporter: InMemorySpanExporter

    @property
    def receipt(self):
        return self.call.receipt

    def gate(self, name):
        return self.receipt.gates[name][:2]

    def spans(self, name):
        return spans_of(self.exporter, self.call, name)


@dataclass
class Run:
    errors: dict
    spans: tuple
    logs: list

    def check(self, scenario):
        if error := self.errors[scenario]:
            raise error


def run_together(scenarios, place, folder):
    """Run each `scenario(place)`, a few at a time, and keep what each raises for its own test."""
    exporter, logs = InMemorySpanExporter(), BufferingHandler(10**6)

    async def run(scenario, lines):
        async def placed(script, **options):
            caller = Caller(script)
            call, told = await place(caller, **options)
            await exported(exporter, call)
            return Placed(caller, call, told, exporter)

        async with lines:
            await scenario(placed)

    async def first_turn(caller):
        await caller.say("Can I book a visit")
        await caller.reply(0, patience=90)

    async def run_all():
        # A runtime imports and loads things during its first turn, which would hold up the calls that are judged.
        await run(lambda placed: placed(first_turn), asyncio.Semaphore())
        gc.freeze()
        lines = asyncio.Semaphore(AT_ONCE)
        return await asyncio.gather(*(run(scenario, lines) for scenario in scenarios), return_exceptions=True)

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OTEL_", "CALLRECEIPT_", "LIVEKIT_"))]:
            patch.delenv(name)
        cr.configure(exporter=exporter, policy=POLICY, ledger=folder / "ledger.sqlite")
        logging.root.addHandler(logs)
        gc.freeze()  # a full collection of all that the runtimes import would stall every call
        try:
            errors = asyncio.run(run_all())
        finally:
            logging.root.removeHandler(logs)
            cr.shutdown()
            gc.unfreeze()
    return Run(dict(zip(scenarios, errors, strict=True)), exporter.get_finished_spans(), logs.buffer)
