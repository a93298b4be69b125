"""One call's receipt, small enough to keep a million of them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from ..core.errors import InputError
from ..core.events import GATES, TERMINAL, Gate
from ..core.policy import SEVERITIES, Policy, Severity
from ..core.receipt import GateResult, GateStatus, Verdict
from ..core.settings import Settings
from ..tracing import attributes as attr
from ..tracing import codec
from ..tracing.codec import Attributes, SpanData
from .selection import Labels

CHECKS: tuple[str, ...] = (*GATES, "terminal")  # what a pass rate can be asked of
_BLAMED: Mapping[Verdict, Gate] = {
    Verdict.UNREACHABLE: "reachability",
    Verdict.SLOW_RESPONSE: "turn_timing",
    Verdict.BARGE_IN_FAILED: "interruption",
    Verdict.UNCERTAIN_TOOL_EFFECT: "tool_effect",
    Verdict.FALSE_COMPLETE: "outcome",
}
_BADNESS = ("skipped", "pass", "unknown", "fail")
_SHARED = (
    attr.SCHEMA, attr.VERDICT, attr.SEVERITY, attr.TERMINAL_STATUS, attr.FINAL, attr.POLICY, attr.POLICY_HASH,
    attr.WORKFLOW, attr.RUN_ID,
    *(attr.GATE[g][part] for g in GATES for part in ("status", "reason")),
)  # fmt: skip
_FINDING = [[attr.GATE[gate][part] for part in ("measured_ms", "limit_ms", "turn", "subject")] for gate in GATES]
ATTRIBUTES = (  # all that a summary is made from, but for tags
    *_SHARED, *(name for names in _FINDING for name in names), attr.CALL_ID, attr.SOURCE, attr.EVIDENCE, attr.REVISION,
    attr.RESPONSE_COUNT, attr.RESPONSE_VALUES, attr.INTERRUPTION_COUNT, attr.INTERRUPTION_VALUES,
)  # fmt: skip
_Times = list[Annotated[float, msgspec.Meta(ge=0, le=1e13)]]
_Finding = tuple[float | None, float | None, int | None, Any]


class Profile(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What many receipts have in common. Calls share one object, so counting profiles counts calls."""

    labels: Labels
    verdict: Verdict
    severity: Severity
    statuses: tuple[GateStatus, ...]  # in the order of CHECKS
    reasons: tuple[str | None, ...]  # in the order of GATES
    terminal_status: str | None
    final: bool
    policy: Policy  # the recorded one, or else the settings'
    policy_hash: str | None


class Details(msgspec.Struct, array_like=True, gc=False):
    """What is a call's own. It is kept packed."""

    trace_id: bytes
    time_ns: int  # when the call ended; 0 if the source does not say
    revision: int
    source: str  # empty if the receipt does not say
    others: dict[str, int]  # the events of other sources that were judged
    count: int  # and those of its own
    response_ms: _Times
    stop_ms: _Times
    whole: bool  # False if the receipt counts more times than it lists
    findings: dict[int, _Finding]  # by the gate's index

    @property
    def covers(self) -> dict[str, int]:
        return {self.source: self.count, **self.others}


_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Details).decode


class CallSummary(msgspec.Struct, gc=False):
    """Properties unpack on each use: in a loop over many calls, take `details` once."""

    id: str  # the pseudonym
    profile: Profile
    packed: bytes
    last_batch: int = 0  # no span of the call comes later in the sources

    @property
    def details(self) -> Details:
        return _unpack(self.packed)

    @property
    def trace_id(self) -> str:
        return self.details.trace_id.hex()

    @property
    def time_ns(self) -> int:
        return self.details.time_ns

    @property
    def response_ms(self) -> list[float]:
        return self.details.response_ms

    @property
    def stop_ms(self) -> list[float]:
        return self.details.stop_ms

    @property
    def workflow(self) -> str | None:
        return self.profile.labels.workflow

    @property
    def tags(self) -> dict[str, str]:
        return dict(self.profile.labels.tags)

    @property
    def verdict(self) -> Verdict:
        return self.profile.verdict

    @property
    def severity(self) -> Severity:
        return self.profile.severity

    @property
    def policy(self) -> Policy:
        return self.profile.policy

    @property
    def gates(self) -> dict[Gate, GateResult]:
        found, profile = self.details.findings, self.profile
        return {
            gate: GateResult(profile.statuses[n], profile.reasons[n], None, *found.get(n, (None, None, None, None)))
            for n, gate in enumerate(GATES)
        }


class Unfinished(NamedTuple):
    """A call that left spans and no receipt."""

    id: str
    trace_id: str
    time_ns: int
    labels: Labels | None


def read_labels(span: SpanData) -> Labels:
    workflow, run = (_text(span.attributes.get(name)) for name in (attr.WORKFLOW, attr.RUN_ID))
    return Labels(workflow, tuple(sorted(codec.read_tags(span.attributes).items())), run, span.service)


def _text(value: object) -> str | None:
    return None if value is None else sys.intern(str(value))


class Summarizer:
    """Turns receipt spans into summaries. `settings` stand in for a policy that a receipt does not carry."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._profiles: dict[tuple[Any, ...], Profile] = {}
        self._tag_names: dict[tuple[str, ...], tuple[str, ...]] = {}

    def __call__(self, call_id: str, span: SpanData) -> CallSummary:
        try:
            profile = self._profile(span)
            return CallSummary(call_id, profile, _pack(_details(span, profile)))
        except InputError as error:
            raise InputError(f"the receipt of call {call_id[:40]}: {error}") from None
        except (ValueError, TypeError, OverflowError, msgspec.MsgspecError) as error:
            raise InputError(f"the receipt of call {call_id[:40]} has a damaged attribute ({error})") from None

    def _profile(self, span: SpanData) -> Profile:
        names, get = tuple(span.attributes), span.attributes.get
        if (tags := self._tag_names.get(names)) is None:
            if len(self._tag_names) > 4096:
                self._tag_names.clear()
            tags = self._tag_names[names] = tuple(name for name in names if name.startswith(attr.TAG))
        key = (span.service, tags, *map(get, _SHARED + tags))
        return self._profiles.get(key) or self._profiles.setdefault(key, self._new_profile(span))

    def _new_profile(self, span: SpanData) -> Profile:
        values, labels = span.attributes, read_labels(span)
        if str(version := values.get(attr.SCHEMA)) not in (str(attr.SCHEMA_VERSION), f"{attr.SCHEMA_VERSION}.0"):
            found = "is missing" if version is None else f"is {str(version)[:20]}"
            raise InputError(f"{attr.SCHEMA} {found}, and this version reads only {attr.SCHEMA_VERSION}")
        verdict = Verdict(_word(values, attr.VERDICT, list(Verdict), None))
        blamed, statuses, reasons = _BLAMED.get(verdict), {}, []
        for gate, names in attr.GATE.items():
            implied = "fail" if gate == blamed else "unknown"
            statuses[gate] = _word(values, names["status"], get_args(GateStatus), implied)
            reasons.append(_text(values.get(names["reason"], "not_observed" if statuses[gate] == "unknown" else None)))
        if blamed and statuses[blamed] != "fail":
            raise InputError(f"the verdict is {verdict}, but {blamed} did not fail")
        text = values.get(attr.POLICY)
        policy = Policy.from_text(str(text)) if text else self._settings.policy_for(labels.workflow)
        ended = _word(values, attr.TERMINAL_STATUS, sorted(TERMINAL), "") or None
        doubted = any(status == "unknown" and gate not in policy.advisory for gate, status in statuses.items())
        if verdict is Verdict.UNREACHABLE and (ended != "failed" or reasons[0] in ("failed", None)):
            terminal = "skipped"  # reachability has counted it
        elif ended == "failed" or verdict is Verdict.CALL_FAILED:
            terminal = "fail"
        elif (not ended and verdict is not Verdict.HEALTHY) or (
            verdict is Verdict.INSUFFICIENT_EVIDENCE and not doubted
        ):
            terminal = "unknown"
        else:
            terminal = "pass"
        checks: Any = (*statuses.values(), terminal)
        severity = _word(values, attr.SEVERITY, SEVERITIES, "info" if verdict is Verdict.HEALTHY else "error")
        final = msgspec.convert(values.get(attr.FINAL, True), bool, strict=False) and "pending" not in reasons
        policy_hash = _text(values.get(attr.POLICY_HASH))
        return Profile(labels, verdict, severity, checks, tuple(reasons), ended, final, policy, policy_hash)


def _word(values: Attributes, name: str, known: Sequence[str], default: str | None) -> Any:
    if name not in values and default is not None:
        return default
    word = str(values.get(name, "")).lower()
    if word not in known:
        raise InputError(f"{name} is {word[:40] or 'missing'}; expected one of {', '.join(known)}")
    return sys.intern(word)


def _details(span: SpanData, profile: Profile) -> Details:
    get = span.attributes.get
    source, revision = str(get(attr.SOURCE, "")), int(get(attr.REVISION, 0))
    others = codec.read_coverage(span.attributes)
    responses, stops = _times(get(attr.RESPONSE_VALUES)), _times(get(attr.INTERRUPTION_VALUES))
    whole = int(get(attr.RESPONSE_COUNT, 0)) <= len(responses) and int(get(attr.INTERRUPTION_COUNT, 0)) <= len(stops)
    findings = {
        index: msgspec.convert([get(name) for name in _FINDING[index]], _Finding, strict=False)
        for index, reason in enumerate(profile.reasons)
        if reason
    }
    count = others.pop(source, revision)
    trace_id = bytes.fromhex(span.trace_id)
    return Details(trace_id, span.end_ns, revision, source, others, count, responses, stops, whole, findings)


def _times(values: object) -> list[float]:
    if isinstance(values, str):  # as backends without arrays keep them
        values = msgspec.json.decode(values)
    return [] if values is None else msgspec.convert(values, _Times, strict=False)


def worse(first: CallSummary, second: CallSummary) -> CallSummary:
    """Two receipts that both stand, as one. Each gate is the worse of the two, so that no failure hides another."""
    base, other = sorted((first, second), key=_badness, reverse=True)
    details, theirs = base.details, other.details
    statuses, reasons = list(base.profile.statuses), list(base.profile.reasons)
    for index, status in enumerate(other.profile.statuses):
        if _BADNESS.index(status) > _BADNESS.index(statuses[index]):
            statuses[index] = status
            if index < len(GATES):
                reasons[index] = other.profile.reasons[index]
                details.findings[index] = theirs.findings.get(index, (None, None, None, None))
    details.response_ms = max(details.response_ms, theirs.response_ms, key=_slowest)
    details.stop_ms = max(details.stop_ms, theirs.stop_ms, key=_slowest)
    details.whole = details.whole and theirs.whole
    advisory = tuple(gate for gate in base.policy.advisory if gate in other.policy.advisory)
    changes: Mapping[str, Any] = {
        "statuses": tuple(statuses),
        "reasons": tuple(reasons),
        "final": base.profile.final and other.profile.final,
        "severity": max(base.severity, other.severity, key=SEVERITIES.index),
        "policy": base.policy
        if advisory == base.policy.advisory
        else base.policy.model_copy(update={"advisory": advisory}),
    }
    same = all(getattr(base.profile, name) == value for name, value in changes.items())
    profile = base.profile if same else msgspec.structs.replace(base.profile, **changes)
    return CallSummary(base.id, profile, _pack(details), max(base.last_batch, other.last_batch))


def _badness(call: CallSummary) -> tuple[Any, ...]:
    """Ends in the packed bytes, so that the order of the sources never decides."""
    verdict = call.verdict
    rank = 0 if verdict is Verdict.HEALTHY else 1 if verdict is Verdict.INSUFFICIENT_EVIDENCE else 2
    return rank, SEVERITIES.index(call.severity), call.time_ns, call.packed


def _slowest(values: list[float]) -> list[float]:
    return sorted(values, reverse=True)
