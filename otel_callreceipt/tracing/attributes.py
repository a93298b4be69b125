"""The registry of every span attribute that may leave the process. Anything unlisted is removed."""

from ..core.events import GATES

REGISTRY: dict[str, str] = {}
_FAMILIES: list[str] = []
SCHEMA_VERSION = 1


def register(name: str, meaning: str) -> str:
    """A name that ends in `<name>` stands for a family, whose members users name."""
    REGISTRY[name] = meaning
    if name.endswith("<name>"):
        _FAMILIES.append(name.removesuffix("<name>"))
    return name


def _own(name: str, meaning: str) -> str:
    return register("callreceipt." + name, meaning)


def allowed(name: str) -> bool:
    return name in REGISTRY or name.startswith(tuple(_FAMILIES))


# On every span.
CONVERSATION_ID = register("gen_ai.conversation.id", "The call's pseudonym")
SOURCE = _own("source", "Who recorded the span: `live-`, `join-` or `replay-`, and an id")
ERROR_TYPE = register("error.type", "The class of an exception, never its message")

# On spans that carry events.
EVENT = _own("event", "The type of the event at the span's start")
SEQUENCE = _own("sequence", "That event's number within its source, from 0")
END_EVENT = _own("end_event", "The type of the event at the span's end. Absent if it was not recorded")
END_SEQUENCE = _own("end_sequence", "That event's number")
END_BASIS = _own("end_basis", "Where the closing edge was seen")
OPERATION_NAME = register("gen_ai.operation.name", "`execute_tool`")
FIELDS = {
    "status": _own("status", "A call status"),
    "answered_by": _own("answered_by", "`human`, `voicemail`, `ivr`, `fax` or `unknown`"),
    "basis": _own("basis", "Where the opening edge was seen"),
    "interruptible": _own("interruptible", "Whether the playback may be interrupted"),
    "latency_ms": _own("latency_ms", "A provider's own figure for a turn"),
    "operation_id": _own("operation.id", "A keyed hash that names the operation"),
    "action": register("gen_ai.tool.name", "The tool's name"),
    "destination": _own("operation.destination", "The class of destination"),
    "attempt": _own("operation.attempt", "The attempt's number, from 1"),
    "dedupes": _own("operation.dedupes", "The destination enforces the operation id"),
    "read_only": _own("operation.read_only", "The tool has no side effect"),
    "response": _own("operation.response", "`ok`, `rejected`, `timeout`, `cancelled` or `error`"),
    "receipt": _own("operation.receipt", "Whether the destination gave a reference, never the reference"),
    "applied": _own("operation.applied", "A reconciliation's conclusive answer"),
    "name": _own("outcome.name", "The outcome's name"),
    "gate": _own("missing_gate", "The gate whose evidence is missing"),
}
FINDING = _own("operation.finding", "What `reconcile` showed: `in_place`, `absent`, `too_early` or `cannot_tell`")

# On `response` and `interruption`.
VALUE_MS = _own("value_ms", "The response or stop time")
LIMIT_MS = _own("limit_ms", "The limit that applied to it")
TURN = _own("turn", "The caller's utterance, counted from 1")

# On `call.started`, `call` and `call_receipt`.
CALL_ID = _own("call.id", "The call's pseudonym")
WORKFLOW = _own("workflow", "The workflow's name")
TAG = "callreceipt.tag."
register(TAG + "<name>", "A tag")
POLICY = _own("policy", "The effective policy, as JSON")
RUN_ID = _own("run.id", "`CALLRECEIPT_RUN_ID`, or else the CI run")
SERVICE_VERSION = register("service.version", "From the resource")
VCS_REVISION = register("vcs.ref.head.revision", "From the resource or the CI environment")
CI_RUN_ID = register("cicd.pipeline.run.id", "From the resource or the CI environment")
ORIGIN = (RUN_ID, SERVICE_VERSION, VCS_REVISION, CI_RUN_ID)
EVIDENCE = _own("evidence", "`source:count` for each source that was judged, joined by commas")

# On `call_receipt`.
SCHEMA = _own("schema_version", f"The receipt's format: {SCHEMA_VERSION}")
REVISION = _own("revision", "The number of events judged. Readers keep the highest")
FINAL = _own("final", "False while an outcome is pending")
POLICY_HASH = _own("policy.hash", "Identifies the effective policy")
VERDICT = _own("verdict", "The first step that did not hold, or `healthy`")
HEALTHY = _own("healthy", "Whether the verdict is `healthy`")
SEVERITY = _own("severity", "`info`, `warning`, `error` or `critical`")
TERMINAL_STATUS = _own("terminal_status", "How the call ended")
_GATE_PARTS = {  # in the order of GateResult's fields, less `at_ms`
    "status": "`pass`, `fail`, `unknown` or `skipped`",
    "reason": "Why it is `fail` or `unknown`",
    "measured_ms": "The measurement that failed",
    "limit_ms": "The limit that it broke",
    "turn": "The utterance concerned",
    "subject": "The action or outcome concerned",
}
GATE = {gate: {part: _own(f"gate.{gate}.{part}", meaning) for part, meaning in _GATE_PARTS.items()} for gate in GATES}
RESPONSE_COUNT = _own("response.count", "The number of response times")
RESPONSE_MAX = _own("response.max_ms", "The longest")
RESPONSE_P50 = _own("response.p50_ms", "The median")
RESPONSE_VALUES = _own("response.values_ms", "All of them, in time order")
INTERRUPTION_COUNT = _own("interruption.count", "The number of stop times")
INTERRUPTION_MAX = _own("interruption.max_stop_ms", "The longest")
INTERRUPTION_VALUES = _own("interruption.values_ms", "All of them, in time order")
TIMING_BASIS = _own("timing.basis", "The weakest basis among these times")
OPERATIONS = (  # in the order of Operations' fields
    _own("operations.count", "Side effects"),
    _own("operations.confirmed", "Those that the destination confirmed"),
    _own("operations.unresolved", "Those still running, unknown or unconfirmed"),
    _own("operations.replayed", "Repeats answered from the ledger"),
)
LIMITS = {
    key: _own(f"limit.{key}", "The limit that applied")
    for key in ("max_first_response_ms", "max_tool_response_ms", "max_silence_ms", "max_interrupt_stop_ms")
}
