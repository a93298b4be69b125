"""The release gate from end to end: read, decide, and read again while the evidence is incomplete."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.errors import InputError
from ..core.settings import Settings
from .calls import read_calls
from .decision import Decision
from .rules import Release, decide
from .selection import Selection
from .sources import Progress, UnavailableError, is_url

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0


def run_gate(
    sources: Sequence[str],
    settings: Settings,
    selection: Selection | None = None,
    *,
    by: Sequence[str] = (),
    expect_calls: int | None = None,
    baseline: Sequence[str] = (),
    baseline_run: str | None = None,
    wait: float = 0,
    progress: Progress | None = None,
    on_wait: Callable[[str], None] | None = None,
) -> Decision:
    """`wait` is in seconds. The baseline is selected by workflow, tags and service alone, and by `baseline_run`."""
    selection, release = selection or Selection(), settings.section("release", Release)
    if wait and any(
        s == "-" or (os.path.exists(s) and not os.path.isfile(s) and not os.path.isdir(s)) for s in sources
    ):
        raise InputError("--wait cannot read a pipe again; name a file, a folder or a URL")
    deadline, pause = time.monotonic() + wait, _FIRST_PAUSE if not any(map(is_url, sources)) else 4 * _FIRST_PAUSE
    earlier = None
    if baseline or baseline_run:
        chosen = replace(selection, run=baseline_run, since_ns=None, calls=None)
        earlier = read_calls(baseline or sources, chosen, settings, progress)
    while True:
        last = time.monotonic() >= deadline
        try:
            calls = read_calls(sources, selection, settings, progress)
        except UnavailableError as error:
            if last:
                raise
            reason = str(error)
        else:
            decision = decide(calls, release, by=by, expect_calls=expect_calls, baseline=earlier)
            waiting = [finding for finding in decision.findings if finding.state == "open" and finding.waits]
            if last or not waiting:
                return decision
            reason = waiting[0].message
            del calls, decision
        if on_wait:
            on_wait(reason)
        time.sleep(max(min(pause, deadline - time.monotonic()), 0))
        pause = min(pause * 1.5, _LONGEST_PAUSE)
