"""The release gate from end to end: read, decide, and read again while the evidence is incomplete."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from ..core.errors import InputError
from ..core.settings import Settings, load_settings
from .calls import Calls, read_calls
from .decision import Decision
from .formats import UnavailableError
from .rules import Release, decide
from .selection import Selection, read_call_ids
from .sources import Progress, files_of, is_url

if TYPE_CHECKING:
    from ..quality.rule import QualityRule

_FILE_PAUSE, _BACKEND_PAUSE, _LONGEST_PAUSE = 0.25, 1.0, 15.0
_OTHER_POLICY = "calls keep the policy that they were recorded with; to apply this file's, use `replay --from otlp`"


@dataclass(frozen=True)
class Question:
    """What the gate is asked. The fields are the command's options."""

    sources: Sequence[str]
    selection: Selection = field(default_factory=Selection)
    policy: str | None = None
    expect_calls: int | None = None
    manifest: str | None = None  # a file of raw call ids
    baseline: Sequence[str] = ()
    baseline_run: str | None = None
    by: Sequence[str] = ()
    scores: Sequence[str] = ()
    labels: Sequence[str] = ()

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.policy)

    @cached_property
    def release(self) -> Release:
        return self.settings.section("release", Release)

    def reads(self, path: str) -> bool:
        """Whether writing to `path` would destroy an input."""
        spans = (*self.sources, *self.baseline)
        names = (*spans, *files_of(spans), *self.scores, *self.labels, self.policy, self.manifest)
        return os.path.realpath(path) in {os.path.realpath(name) for name in names if name}


def run_gate(
    question: Question,
    progress: Progress | None = None,
    *,
    wait: float = 0,
    on_wait: Callable[[str], None] | None = None,
) -> Decision:
    """`wait` is in seconds."""
    deadline = time.monotonic() + wait
    settings, release, selection = question.settings, question.release, question.selection
    if wait and any(map(_is_pipe, question.sources)):
        raise InputError("--wait cannot read a pipe again; name a file, a folder or a URL")
    if question.manifest is not None:
        selection = replace(selection, calls=read_call_ids(question.manifest))
    baseline = _baseline(question, settings, progress)
    pause = _BACKEND_PAUSE if any(map(is_url, question.sources)) else _FILE_PAUSE
    while True:
        quality, last = _quality_rule(question, release, settings), time.monotonic() >= deadline
        try:
            calls = read_calls(question.sources, selection, settings, progress)
        except UnavailableError as error:
            if last:
                raise
            reason = str(error)
        else:
            decision = decide(
                calls, release, by=question.by, expect_calls=question.expect_calls, baseline=baseline, quality=quality
            )
            waiting = [finding for finding in decision.findings if finding.state == "open" and finding.waits]
            if last or not waiting:
                profiles = decision.overall.profiles if question.policy else ()
                if any(profile.policy != settings.policy_for(profile.labels.workflow) for profile in profiles):
                    decision.notes.append(_OTHER_POLICY)
                return decision
            reason = waiting[0].message
            del calls, decision  # before the next reading fills memory again
        if on_wait:
            on_wait(reason)
        time.sleep(max(min(pause, deadline - time.monotonic()), 0))
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def _is_pipe(source: str) -> bool:
    return source == "-" or (os.path.exists(source) and not os.path.isfile(source) and not os.path.isdir(source))


def _baseline(question: Question, settings: Settings, progress: Progress | None) -> Calls | None:
    """Of the selection, only the workflow, the tags and the service describe both builds."""
    if not question.baseline and not question.baseline_run:
        return None
    if not question.baseline and question.selection.run in (None, question.baseline_run):
        raise InputError("--baseline-run needs --baseline, or a different --run")
    if not question.baseline and any(map(_is_pipe, question.sources)):
        raise InputError("--baseline-run cannot read a pipe again; name a file, a folder or a URL")
    selection = replace(question.selection, run=question.baseline_run, since_ns=None, calls=None)
    return read_calls(question.baseline or question.sources, selection, settings, progress)


def _quality_rule(question: Question, release: Release, settings: Settings) -> "QualityRule | None":
    if not release.min_quality:
        return None
    from ..quality.rule import QualityRule

    return QualityRule(release.min_quality, question.scores, question.labels, settings=settings)
