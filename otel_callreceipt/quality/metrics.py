"""What is scored: seven rubrics for spoken calls, and the two metrics that are worked out from them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

COMPLETION, SATISFACTION = "request_completion", "user_satisfaction"
DERIVED = (COMPLETION, SATISFACTION)
_COMPLETION_PARTS = ("intent_accuracy", "slot_filling")


class Metric(NamedTuple):
    """A question for a judge, and what earns the lowest, the middle and the highest score."""

    name: str
    question: str
    worst: str = "Not at all."
    middle: str = "In part."
    best: str = "Fully."
    scale: int = 5

    @property
    def rubric(self) -> str:
        steps = f"1: {self.worst}\n{(self.scale + 1) // 2}: {self.middle}\n{self.scale}: {self.best}"
        return f"{self.question}\n{steps}" + ("\n2 and 4 lie between their neighbours." if self.scale == 5 else "")


JUDGED = {
    metric.name: metric
    for metric in (
        Metric(
            "intent_accuracy",
            "Did the agent understand what the caller wanted, and respond to that? Weigh every request in the call.",
            "It pursued the wrong request, or ignored the main one.",
            "It got there after the caller had to rephrase, or it missed a lesser request.",
            "It understood each request, asking only where the caller was unclear.",
        ),
        Metric(
            "slot_filling",
            "Did the agent take the values that it needed, such as names, dates and numbers, from the caller's words?",
            "It went ahead with a wrong or missing value that mattered.",
            "The values ended up right, but only after the caller corrected or repeated them.",
            "Every value was taken correctly and doubtful ones were read back, or none was needed.",
        ),
        Metric(
            "smooth_flow",
            "Did the agent keep the call moving, with no loop or dead end?",
            "The call went in circles, or left the caller with no way forward.",
            "It stalled or repeated a step, and then recovered.",
            "Each turn moved the call on, also after an interruption or a misheard word.",
        ),
        Metric(
            "context_retention",
            "Did the agent remember and use what the caller had already said?",
            "It lost or contradicted facts that mattered, or asked for them again and again.",
            "It forgot something once, and the caller had to say it again.",
            "It used earlier answers and corrections throughout. Reading a value back to confirm it is no fault.",
        ),
        Metric(
            "truthfulness",
            "Did the agent say only what the caller's words, its instructions and its tool results support?",
            "It invented a fact that mattered, or said that something was done when the call shows it was not.",
            "It stated a minor detail with no support, or sounded surer than it could be.",
            "Every claim has support, and it said so when it did not know.",
        ),
        Metric(
            "conciseness",
            "Were the agent's turns short and specific enough for someone who is listening and cannot skim?",
            "Long speeches, stock phrases or read-out lists buried the answer.",
            "Some turns were padded or generic.",
            "Each turn said what was needed and stopped. A short greeting or 'one moment' is no fault.",
        ),
        Metric(
            "coherence",
            "Were the agent's answers clear and in a logical order when heard once?",
            "They were jumbled or contradicted each other.",
            "They could be followed with effort, or asked several things at once.",
            "Each followed from the turn before and made one point at a time.",
        ),
    )
}
BUILT_IN = (*_COMPLETION_PARTS, COMPLETION, *list(JUDGED)[2:], SATISFACTION)


def on_five(score: float, scale: int) -> float:
    """1, 2 and 3 on a three-point scale are 1, 3 and 5."""
    return float(2 * score - 1 if scale == 3 else score)


def clamp(score: float) -> float:
    return min(max(score, 1.0), 5.0)


def with_derived(scores: Mapping[str, float], weight: Callable[[str], float]) -> dict[str, float]:
    """One call's five-point scores, and the derived metrics that they allow and do not hold already."""
    result = dict(scores)
    if all(part in result for part in _COMPLETION_PARTS):
        result.setdefault(COMPLETION, min(result[part] for part in _COMPLETION_PARTS))
    if SATISFACTION not in result and (total := math.fsum(map(weight, result))):
        result[SATISFACTION] = math.fsum(score * weight(name) for name, score in result.items()) / total
    return result


def feeds(name: str, derived: str, weight: Callable[[str], float]) -> bool:
    """Whether a metric has any part in a derived one."""
    if derived == COMPLETION:
        return name in _COMPLETION_PARTS
    return weight(name) > 0 or (name in _COMPLETION_PARTS and weight(COMPLETION) > 0)
