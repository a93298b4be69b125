"""The attributes of a `call_quality` span, beside the call's pseudonym."""

from ..tracing.attributes import register

SPAN = "call_quality"
SCORE, JUDGE = "callreceipt.quality.score.", "callreceipt.quality.judge."
register(SCORE + "<name>", "A metric's unadjusted score, from 1 to 5. Absent if it was not scored")
register(JUDGE + "<name>", "The model or function that was asked, and a hash of its prompt")
MISSING = register("callreceipt.quality.missing", "The number of metrics for which the judge gave no score")
