"""`[quality]` in `callreceipt.toml`."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from ..core.errors import suggest
from ..core.settings import Settings, load_settings
from ..core.table import Table, fold
from .metrics import BUILT_IN, DERIVED, JUDGED, Metric

Text = Annotated[str, Field(min_length=1, max_length=10_000)]
_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,63}")


class MetricSettings(Table):
    question: Text | None = None
    worst: Text | None = None
    middle: Text | None = None
    best: Text | None = None
    scale: Literal[3, 5] | None = None
    weight: Annotated[float, Field(strict=True, ge=0, le=1e6)] = 1.0
    enabled: bool = True

    @property
    def wording(self) -> dict[str, str]:
        return self.model_dump(include={"question", "worst", "middle", "best"}, exclude_none=True)


class QualitySettings(Table):
    endpoint: Text | None = None
    model: Text | None = None
    api_key_env: Text | None = None
    request: Mapping[str, JsonValue] = {}
    concurrency: Annotated[int, Field(strict=True, ge=1, le=256)] = 4
    retries: Annotated[int, Field(strict=True, ge=0, le=20)] = 3
    timeout_seconds: Annotated[float, Field(strict=True, gt=0, le=3600)] = 120
    max_characters: Annotated[int, Field(strict=True, ge=1)] = 400_000
    scale: Literal[3, 5] = 5
    min_gaps: Annotated[int, Field(strict=True, ge=1)] = 30
    date_order: Literal["dmy", "mdy"] | None = None
    metrics: Annotated[Mapping[str, MetricSettings], Field(max_length=100)] = {}

    @field_validator("metrics")
    @classmethod
    def _named(cls, given: Mapping[str, MetricSettings]) -> Mapping[str, MetricSettings]:
        spellings = {fold(name): name for name in BUILT_IN}
        metrics: dict[str, MetricSettings] = {}
        for written, metric in given.items():
            name = spellings.setdefault(fold(written), written)
            if name in metrics:
                raise ValueError(f"{name} is given twice, in different spellings")
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name[:80]!r}: a name is up to 64 letters, digits and underscores")
            if name not in BUILT_IN and not metric.question:
                raise ValueError(f"{name}: a metric of your own needs a question; or {suggest(name, BUILT_IN)}")
            if name in DERIVED and (metric.wording or not metric.enabled):
                raise ValueError(f"{name} is worked out from other metrics, so it has no rubric and is always on")
            metrics[name] = metric
        return metrics

    @model_validator(mode="after")
    def _request_leaves_the_question_alone(self) -> Self:
        if taken := self.request.keys() & {"model", "messages", "response_format", "stream", "n"}:
            raise ValueError(f"request: {min(taken)} cannot be changed here")
        return self

    def overridden(self, options: Mapping[str, object]) -> Self:
        """With the options that are not None in place. A key named for one endpoint never follows to another."""
        given = {key: value for key, value in options.items() if value is not None}
        moved = self.endpoint and given.get("endpoint", self.endpoint) != self.endpoint
        kept = {**dict(self), "api_key_env": self.api_key_env if not moved else None}
        return self.parse(kept | given, "an option")

    @property
    def names(self) -> list[str]:
        """Every metric that these settings know, in the order of a report."""
        return [*BUILT_IN[:-1], *(name for name in self.metrics if name not in BUILT_IN), BUILT_IN[-1]]

    @property
    def judged(self) -> list[str]:
        return [name for name in self.names if name not in DERIVED]

    def weight(self, name: str) -> float:
        return metric.weight if (metric := self.metrics.get(name)) else 1.0

    def scale_of(self, name: str) -> int:
        return metric.scale if (metric := self.metrics.get(name)) and metric.scale else self.scale

    def metric(self, name: str) -> Metric:
        wording = self.metrics[name].wording if name in self.metrics else {}
        base = JUDGED.get(name) or Metric(name, f"How well did the agent do on {name}?")
        return Metric(**{**base._asdict(), **wording, "scale": self.scale_of(name)})

    def enabled(self, name: str) -> bool:
        return name not in self.metrics or self.metrics[name].enabled


AnySettings = QualitySettings | Settings | str | os.PathLike[str] | None


def quality_settings(settings: AnySettings) -> QualitySettings:
    """From loaded settings, a TOML file's path, or else the nearest settings file."""
    if isinstance(settings, QualitySettings):
        return settings
    loaded = settings if isinstance(settings, Settings) else load_settings(settings)
    return loaded.section("quality", QualitySettings)
