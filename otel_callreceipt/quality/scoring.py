"""Asks a judge about each transcript and metric that has no answer yet."""

import hashlib
import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime

from ..core.errors import ConfigError, InputError
from .figures import choose_metrics
from .journal import journal
from .judges import Answer, Function, Judge, function_judge
from .metrics import DERIVED, Metric, feeds, on_five, with_derived
from .records import Score
from .settings import AnySettings, QualitySettings, quality_settings
from .tables import Path
from .transcripts import Source, Transcript, read_transcripts

GIVE_UP_AFTER = 20  # errors in a row
_FREE = ("error", "too_long")  # asked again on the next run, since the cause may have been put right
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Scored:
    """`scores` has a row for each call and judged metric, from this run or an earlier one."""

    scores: list[Score]
    reused: int
    errors: Counter[str]  # by cause
    settings: QualitySettings

    @property
    def missing(self) -> Counter[str]:
        return Counter(row.missing or "invalid" for row in self.scores if row.score is None)

    @property
    def calls(self) -> dict[str, dict[str, float]]:
        """By call id, the five-point scores that exist, with the derived ones."""
        calls: dict[str, dict[str, float]] = {row.call_id: {} for row in self.scores}
        for row in self.scores:
            if row.score:
                calls[row.call_id][row.metric] = on_five(row.score, row.scale)
        return {call_id: with_derived(scores, self.settings.weight) for call_id, scores in calls.items()}


def score(
    transcripts: Source | Iterable[Source],
    *,
    out: Path | None = None,
    judge: Function | None = None,
    judge_name: str | None = None,
    settings: AnySettings = None,
    metrics: Sequence[str] = (),
    retry_missing: bool = False,
    keep_reasoning: bool = False,
    export: bool | Path = False,
    ledger: Path | None = None,
    progress: Progress | None = None,
) -> Scored:
    """Score calls that have ended. This blocks; from async code, use `asyncio.to_thread`.

    transcripts: Files, or the objects that they would hold.
    out: A file of JSON lines. Each answer is added as it arrives, and those that it holds are not asked for again.
    judge: A function of a transcript and a metric, sync or async, in place of the settings' endpoint.
    judge_name: Stands for that function in `out`, which needs it. Change it when the function's behaviour changes.
    retry_missing: Ask again where an earlier answer was a refusal or invalid.
    keep_reasoning: Write the model's reasoning, which may quote the call, to `out`. It never goes on a span.
    export: Send `call_quality` spans to the destination in the environment, or add them to this file.
    ledger: Holds the key of the calls' pseudonyms, if `CALLRECEIPT_SECRET` is not set.
    progress: Called with the number of answers so far, and the number needed.
    """
    if judge and out and not judge_name:
        raise InputError("give a judge_name, such as 'brevity-1': answers in `out` are reused while it is the same")
    chosen = quality_settings(settings)
    calls, asked = read_transcripts(transcripts), _metrics(metrics, chosen)
    if out and not isinstance(export, bool) and os.path.realpath(out) == os.path.realpath(export):
        raise InputError(f"{out}: holds the scores; choose another file for the spans")
    if export:
        from .spans import SpanExport

        spans = SpanExport(None if export is True else export, ledger)  # fails before anything is paid for
    with _judge(judge, judge_name, chosen) as opened, journal(out, chosen) as (earlier, write):
        names = {metric: _name(opened, metric) for metric in asked}
        held = {(row.call_id, row.metric): row for row in earlier}
        rows: dict[tuple[str, str], Score] = {}
        reusable = {(row.call_id, row.metric, row.judge, row.transcript): row for row in earlier}
        work = []
        for call in calls:
            for metric in asked:
                row = reusable.get((call.call_id, metric.name, names[metric], call.digest))
                if row is None or row.missing in _FREE or (retry_missing and row.score is None):
                    work.append((call, metric))
                    continue
                if row is not held[row[:2]]:  # back to an earlier judge or transcript, which readers must see
                    write(row := row._replace(evaluated_at=datetime.now(UTC)), None)
                rows[row[:2]] = row
        # What has failed before goes last, so that a few bad calls cannot stop every run at the same place.
        work.sort(key=lambda job: (job[0].call_id, job[1].name, names[job[1]], job[0].digest) in reusable)
        reused, total = len(rows), len(rows) + len(work)
        errors: Counter[str] = Counter()

        def keep(call: Transcript, metric: Metric, answer: Answer) -> None:
            facts = metric.scale, names[metric], call.called_at, answer.missing, call.digest
            row = rows[call.call_id, metric.name] = Score(
                call.call_id, metric.name, answer.score, datetime.now(UTC), *facts
            )
            write(row, answer.reasoning if keep_reasoning else None)
            errors.update(filter(None, [answer.cause]))
            if progress:
                progress(len(rows), total)

        _ask_all(work, opened, chosen, keep)
    result = Scored([rows[call.call_id, metric.name] for call in calls for metric in asked], reused, errors, chosen)
    if export:
        spans.send(result.scores, result.calls)
    return result


def _metrics(wanted: Sequence[str], settings: QualitySettings) -> list[Metric]:
    """The judged metrics that were named or that a named one is worked out from; else all that are enabled."""
    named = choose_metrics(wanted, settings.names, settings) if wanted else []

    def needed(name: str) -> bool:
        return not named or any(feeds(name, each, settings.weight) for each in named if each in DERIVED)

    names = [name for name in settings.judged if name in named or (settings.enabled(name) and needed(name))]
    if not names:
        raise InputError("every metric is turned off in [quality]")
    return [settings.metric(name) for name in names]


def _judge(function: Function | None, name: str | None, settings: QualitySettings) -> AbstractContextManager[Judge]:
    if function is not None:
        return function_judge(function, name)
    from .endpoint import endpoint_judge

    return endpoint_judge(settings)


def _name(judge: Judge, metric: Metric) -> str:
    """Changes with the model, the prompt and the scale."""
    return f"{judge.name}#{hashlib.sha256(json.dumps([judge.prompt, metric.rubric]).encode()).hexdigest()[:8]}"


def _ask_all(
    work: list[tuple[Transcript, Metric]],
    judge: Judge,
    settings: QualitySettings,
    keep: Callable[[Transcript, Metric, Answer], None],
) -> None:
    """On Ctrl-C or a fatal error, answers that are on their way are still kept, since they are paid for."""
    waiting, errors_in_a_row = iter(work), 0
    lock = threading.Lock()  # guards both of those, and `keep`
    stop = threading.Event()

    def run() -> None:
        nonlocal errors_in_a_row
        try:
            while not stop.is_set():
                with lock:
                    job = next(waiting, None)
                if job is None:
                    return
                answer = _unaskable(job[0], settings) or judge.ask(*job)
                with lock:
                    keep(*job, answer)
                    errors_in_a_row = errors_in_a_row + 1 if answer.cause else 0
                    if errors_in_a_row >= GIVE_UP_AFTER:
                        raise ConfigError(f"the judge failed {GIVE_UP_AFTER} times in a row: {answer.cause}")
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(settings.concurrency, "callreceipt-judge") as pool:
        try:
            for worker in [pool.submit(run) for _ in range(settings.concurrency)]:
                worker.result()
        finally:
            stop.set()


def _unaskable(call: Transcript, settings: QualitySettings) -> Answer | None:
    if not any(turn.role == "caller" for turn in call.turns):
        return Answer(missing="no_conversation")
    return Answer(missing="too_long") if len(call.text) > settings.max_characters else None
