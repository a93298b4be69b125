"""Did the agent answer in time? t1 is the end of an utterance, t2 the first audio of the reply."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from math import inf
from operator import attrgetter

from ..events import Event, elapsed
from ..policy import Policy
from ..receipt import GateResult, Sample
from ..timeline import Sound, Timeline, weaker

Runs = list[tuple[float, float]]  # when tools were running, by start


def judge(
    timeline: Timeline, reported: list[Event], runs: Runs, connected_at: float | None, policy: Policy
) -> tuple[list[GateResult], list[Sample]]:
    findings = list(timeline.lost)
    if timeline.utterances:
        samples = _replies(timeline, [start for start, _ in runs], policy, findings)
        if not timeline.playbacks:
            findings.append(GateResult("unknown", "no_playback"))
    else:
        limit = policy.max_first_response_ms
        samples = [
            Sample(turn["t_ms"], elapsed(0, turn["latency_ms"]), limit, n, "reported")
            for n, turn in enumerate(reported, 1)
        ]
        if not samples:
            findings.append(GateResult("unknown", "no_caller_speech"))
    for start, value, limit, turn, _ in samples:
        if value > limit:
            findings.append(GateResult("fail", "slow", start, value, limit, turn))
    if runs and timeline.utterances:
        _dead_air(timeline, runs, connected_at, policy.max_silence_ms, findings)
    return findings, samples


def _replies(timeline: Timeline, tool_starts: list[float], policy: Policy, findings: list[GateResult]) -> list[Sample]:
    """A sample for each utterance that playback follows, and a finding for each caller left waiting."""
    utterances, playbacks, starts = timeline.utterances, timeline.playbacks, timeline.playback_starts
    max_silence = policy.max_silence_ms
    samples = []
    waited: float = 0
    waiting_for = -1  # index of the playback that will reset `waited`
    doubt: str | None = None  # a missing edge that could explain `waited`
    for turn, utterance in enumerate(utterances, 1):
        t1, t1_basis = utterance.known_until, utterance.stop_basis
        following = bisect_left(starts, t1)
        earlier = playbacks[following - 1] if following else None
        if t1_basis is None:
            if following < len(playbacks) or elapsed(t1, utterance.stop) > max_silence:
                findings.append(GateResult("unknown", "missing_speech_stop", t1, turn=turn))
                continue
        elif earlier and earlier.stop_basis and t1 < earlier.stop:
            if utterance.declared_at is None or utterance.start < earlier.start:
                continue
            t1, t1_basis = earlier.stop, earlier.stop_basis

        reply = playbacks[following] if following < len(playbacks) else None
        again = utterances[turn] if turn < len(utterances) else None
        if reply and (again is None or reply.start <= again.start):
            if reply.start_basis:
                limit = policy.max_first_response_ms
                if policy.max_tool_response_ms is not None and (
                    bisect_left(tool_starts, utterance.start) < bisect_right(tool_starts, reply.start)
                ):
                    limit = policy.max_tool_response_ms
                samples.append(Sample(t1, elapsed(t1, reply.start), limit, turn, weaker(t1_basis, reply.start_basis)))
            continue

        wait = elapsed(t1, again.start if again else timeline.end)
        if wait <= max_silence / 2 or _is_backchannel(utterance, timeline, policy):
            continue
        if waiting_for != following:
            waited, waiting_for, doubt = 0, following, None
        waited = elapsed(0, waited + wait)
        if t1_basis is None:
            doubt = "missing_speech_stop"
        elif earlier and earlier.stop_basis is None:
            doubt = "missing_playback_stop"
        elif again and again.start_basis is None:
            doubt = "missing_speech_start"
        elif reply and reply.start_basis is None:
            doubt = "missing_playback_start"
        if waited > max_silence:
            findings.append(
                GateResult("unknown", doubt, t1, turn=turn)
                if doubt
                else GateResult("fail", "no_response", t1, waited, max_silence, turn)
            )
    return samples


def _is_backchannel(utterance: Sound, timeline: Timeline, policy: Policy) -> bool:
    index = timeline.playing_at(utterance.start)
    return (
        index is not None
        and timeline.playbacks[index].stop_basis is not None
        and utterance.stop_basis is not None
        and utterance.declared_at is None
        and not utterance.lasts(utterance.start, policy.min_barge_in_ms)
    )


def _dead_air(
    timeline: Timeline, runs: Runs, connected_at: float | None, limit: float, findings: list[GateResult]
) -> None:
    """A finding for each long silence of both parties while a tool runs."""
    sounds = sorted(timeline.utterances + timeline.playbacks, key=attrgetter("start"))
    sounds.append(Sound(timeline.end, timeline.end, "runtime", "runtime"))
    quiet_from = sounds[0].start if connected_at is None else connected_at
    silences: list[tuple[float, Sound]] = []
    for sound in sounds:
        if sound.start - quiet_from > limit:
            silences.append((quiet_from, sound))
        # An open sound counts as silence here. Whether that is certain is settled below.
        quiet_from = max(quiet_from, sound.known_until)
    if not silences:
        return

    tool_starts = [start for start, _ in runs]
    busy_until = [-inf, *accumulate((stop for _, stop in runs), max)]
    speech_starts = [utterance.start for utterance in timeline.utterances]
    playback_ids = set(map(id, timeline.playbacks))
    marks_stops = any(playback.stop_basis for playback in timeline.playbacks)
    for start, breaker in silences:
        length = elapsed(start, breaker.start)
        if length <= limit or busy_until[bisect_left(tool_starts, breaker.start)] <= start:
            continue
        turn = bisect_right(speech_starts, start)
        if turn and timeline.utterances[turn - 1].stop_basis is None:
            findings.append(GateResult("unknown", "missing_speech_stop", start))
        elif timeline.playing_at(start) is not None:
            if marks_stops:
                findings.append(GateResult("unknown", "missing_playback_stop", start))
        elif breaker.start_basis is None:
            party = "playback" if id(breaker) in playback_ids else "speech"
            findings.append(GateResult("unknown", f"missing_{party}_start", start))
        else:
            findings.append(GateResult("fail", "dead_air", start, length, limit, turn or None))
