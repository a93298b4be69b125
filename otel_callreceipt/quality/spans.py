"""Scores as `call_quality` spans in their calls' traces."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry import trace

from ..core.errors import ConfigError
from ..runtime import read_key
from ..tracing.attributes import CALL_ID, CONVERSATION_ID
from ..tracing.destinations import Destinations
from ..tracing.recorder import Recorder
from ..tracing.trace import Draft, Trace
from .attributes import JUDGE, MISSING, SCORE, SPAN
from .records import Score
from .tables import Path

_BATCH = 10_000  # half of what an outlet queues
_TIMEOUT = 30  # seconds for a batch
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


class _Scores(Draft):
    """Has no source and no event, so that no reader takes it for evidence or for a call that started."""

    def attributes(self) -> dict[str, Any]:
        return dict(self.extra or {})


class SpanExport:
    """To `file` alone; or else wherever the environment or the application's provider sends receipts."""

    def __init__(self, file: Path | None, ledger: Path | None) -> None:
        self._destinations = Destinations(file or os.environ.get("CALLRECEIPT_FILE") or None, environment=not file)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            raise ConfigError("no spans can be exported while OTEL_SDK_DISABLED is set")
        hosted = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        if not (self._destinations.file or hosted or any(map(os.environ.get, _ENDPOINTS))):
            raise ConfigError("spans have nowhere to go: set OTEL_EXPORTER_OTLP_ENDPOINT, or name a file for them")
        self._key = read_key(ledger)
        Recorder(self._destinations).close(_TIMEOUT)  # raises now if a destination cannot work

    def send(self, rows: Iterable[Score], calls: Mapping[str, Mapping[str, float]]) -> None:
        by_call: dict[str, list[Score]] = defaultdict(list)
        for row in rows:
            by_call[row.call_id].append(row)
        ids = list(by_call)
        for start in range(0, len(ids), _BATCH):
            recorder = Recorder(self._destinations)
            try:
                for call_id in ids[start : start + _BATCH]:
                    recorder.emit(self._draft(call_id, by_call[call_id], calls[call_id], recorder))
            finally:
                recorder.close(_TIMEOUT)
            if failed := [outlet.name for outlet in recorder.outlets if outlet.dropped_spans]:
                raise ConfigError(f"not every span reached {failed[0]}; run this again to send them")

    def _draft(self, call_id: str, rows: list[Score], scores: Mapping[str, float], recorder: Recorder) -> Draft:
        pseudonym = self._key.pseudonym(call_id)
        values: dict[str, Any] = {CONVERSATION_ID: pseudonym, CALL_ID: pseudonym}
        values |= {SCORE + metric: value for metric, value in scores.items()}
        values |= {JUDGE + row.metric: row.judge for row in rows}
        values[MISSING] = sum(row.score is None for row in rows)
        ns = round(max(row.evaluated_at for row in rows).timestamp() * 1e6) * 1000
        draft = _Scores(Trace(pseudonym, "", recorder.emit), SPAN, ns, None, values)
        # The same scores make the same span, so a backend can tell that a second export is a repeat.
        draft.end_ns, draft.span_id = ns, int.from_bytes(hashlib.sha256(repr((ns, values)).encode()).digest()[:8])
        return draft
