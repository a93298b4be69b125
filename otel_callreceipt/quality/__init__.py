"""Transcript scores. They stand beside the gates and never change a gate or a verdict."""

from .figures import Report, report
from .metrics import Metric
from .scoring import Scored, score
from .settings import QualitySettings
from .sheet import sample
from .transcripts import Transcript

__all__ = ["Metric", "QualitySettings", "Report", "Scored", "Transcript", "report", "sample", "score"]
