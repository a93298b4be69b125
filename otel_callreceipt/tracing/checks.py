"""Outcome checks: asking the world outside the conversation, after the call."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from .clock import Clock
from .processor import SCOPE
from .threads import ask

MAX_WITHIN = 3600
log = logging.getLogger(SCOPE)


class Check(NamedTuple):
    verify: Callable[[], Any]
    within: float


async def poll(check: Check, clock: Clock, home: asyncio.AbstractEventLoop | None) -> tuple[str, str | None]:
    """The outcome event's type, and the class of the error if the last try broke."""
    deadline, pause = clock.monotonic() + check.within, 0.05
    while True:
        last_try = clock.monotonic() >= deadline
        answer, error_type = None, None
        try:
            answer = await ask(check.verify, home=home)
        except Exception as error:
            error_type = type(error).__qualname__
        if answer is True:
            return "outcome.verified", None
        if answer is not False and error_type is None:
            log.error("verify= must return True or False, not %s; the outcome is unchecked", type(answer))
            return "outcome.unchecked", "TypeError"
        if last_try:
            if error_type is None:
                return "outcome.refuted", None
            log.error("verify= raised %s, so the outcome is unchecked. It runs on a thread of its own", error_type)
            return "outcome.unchecked", error_type
        await clock.sleep(max(min(pause, deadline - clock.monotonic()), 0.001))
        pause = min(pause * 2, 2)
