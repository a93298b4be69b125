"""The limits and expectations that a call is judged by."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from .errors import InputError
from .events import GATES, MAX_LABEL, AnsweredBy, Gate
from .table import Table, respell

Severity = Literal["info", "warning", "error", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # lowest first


def _word(value: object) -> object:
    return value.strip().lower().replace("-", "_").replace(" ", "_") if isinstance(value, str) else value


_WORD = BeforeValidator(_word)
_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_SET = AfterValidator(lambda values: tuple(sorted(set(values))))
_WHOLE = AfterValidator(lambda value: int(value) if value.is_integer() else value)
Milliseconds = Annotated[float, Field(strict=True, ge=0, le=86_400_000, allow_inf_nan=False), _WHOLE]
GateName = Annotated[Gate, _WORD]


class Policy(Table):
    """Limits are in milliseconds, and a value equal to its limit passes.

    The default limits are examples, not standards: choose yours with `callreceipt calibrate`.
    """

    max_first_response_ms: Milliseconds = 1200
    max_tool_response_ms: Milliseconds | None = None
    max_silence_ms: Milliseconds = 4000
    max_interrupt_stop_ms: Milliseconds = 300
    min_barge_in_ms: Milliseconds = 1000
    join_gap_ms: Milliseconds = 400
    missing_stop: Annotated[Literal["fail", "unknown"], _WORD] = "fail"
    accept_answered_by: Annotated[tuple[Annotated[AnsweredBy, _WORD], ...], _LIST, _SET] = ("human", "unknown")
    outcomes: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=MAX_LABEL)], ...], _LIST, _SET] = ()
    advisory: Annotated[tuple[GateName, ...], _LIST, _SET] = ()
    severity: Mapping[GateName, Annotated[Severity, _WORD]] = {}

    @field_validator("severity")
    @classmethod
    def _without_defaults(cls, severity: Mapping[Gate, Severity]) -> Mapping[Gate, Severity]:
        return {gate: severity[gate] for gate in GATES if severity.get(gate, "error") != "error"}

    def __hash__(self) -> int:
        return hash(tuple({**self.__dict__, "severity": tuple(self.severity.items())}.values()))

    def overridden(self, values: object, where: str) -> "Policy":
        """This policy with some keys replaced. `severity` is merged gate by gate."""
        changes = Policy.parse(values, where)
        assert isinstance(values, Mapping)
        update: dict[str, Any] = {key: getattr(changes, key) for key in changes.model_fields_set}
        if "severity" in update:
            given = respell(values, list(Policy.model_fields))["severity"]
            update["severity"] = {**self.severity, **{_word(gate): level for gate, level in given.items()}}
        return Policy.parse({**dict(self), **update}, where)

    @property
    def text(self) -> str:
        """The effective values as canonical JSON, which `from_text` reads back."""
        return _describe(self)[0]

    @property
    def hash(self) -> str:
        """Identifies the effective values, however they were written."""
        return _describe(self)[1]

    @staticmethod
    @lru_cache(maxsize=256)
    def from_text(text: str) -> "Policy":
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            raise InputError("the recorded policy is not JSON; was the attribute cut short?") from None
        return Policy.parse(values, "the recorded policy")


@lru_cache(maxsize=256)
def _describe(policy: Policy) -> tuple[str, str]:
    text = json.dumps(dict(policy), sort_keys=True, separators=(",", ":"))
    return text, hashlib.sha256(text.encode()).hexdigest()[:16]
