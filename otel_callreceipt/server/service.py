"""One replica without its HTTP: it judges the calls that are due, exports receipts, and reads them back."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from ..core.errors import ConfigError
from ..core.settings import Settings, load_settings
from ..effects.database import Postgres
from ..effects.entry import Entry
from ..effects.errors import LedgerError
from ..effects.ledger import Ledger
from ..integrations.hosted.story import ledger_events
from ..tracing import codec
from ..tracing.otlp_file import json_line
from ..tracing.processor import SCOPE
from ..tracing.recorder import Recorder
from ..tracing.replay import export_stream
from ..tracing.trace import Trace
from .assemble import Snapshot, assemble
from .config import Config
from .export import Exporters, Renderer
from .pieces import Piece
from .store import Row, Store

BATCH = 50  # calls
COMPLETE = b'{"resourceSpans":[],"complete":true}\n'
log = logging.getLogger(SCOPE)


class Service:
    def __init__(
        self, config: Config, settings: Settings | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.config, self.settings = config, settings or load_settings(config.policy)
        self.exporters = Exporters(config.file)
        self.ledger = Ledger(config.ledger)
        self.key = self.ledger.key
        self.store = Store(config.store or self._default_store(), self.key, clock)
        self._renderer = Renderer()
        self._export_batch = BATCH
        self._unsettled: set[tuple[str, str, int, bool]] = set()

    def _default_store(self) -> str:
        """The ledger's PostgreSQL, or a file beside its file: sharing that would make tools wait for webhooks."""
        database = self.ledger.store.database
        if isinstance(database, Postgres):
            return self.config.ledger or os.environ["CALLRECEIPT_LEDGER"]
        if not database.shared:
            raise ConfigError("a ledger in memory loses its key at exit; give a path or a PostgreSQL URL")
        return str(Path(database.name).with_suffix(".server.sqlite3"))

    def add(self, pieces: Sequence[Piece]) -> dict[str, int]:
        return self.store.add(pieces, self.config.wait_after)

    def _assemble(self, row: Row, bodies: list[str], entries: list[Entry]) -> Snapshot:
        notes, origin = ledger_events(entries, row.call), self._renderer.recorder.origin
        return assemble(row, bodies, notes, self.settings, self.config.read_only, origin)

    def judge(self) -> bool:
        """Judge some of the calls that are due. True, here and below, if more work may be waiting."""
        rows = self.store.claim_to_judge(BATCH)
        evidence, judged = self.store.evidence([row.call for row in rows]), []
        entries = self.ledger.run(lambda: [self.ledger.store.of_call(row.call) for row in rows])
        for row, effects in zip(rows, entries, strict=True):
            if any(map(self.ledger.is_running, effects)):
                continue  # `watch` sees it end
            try:
                snapshot = self._assemble(row, evidence[row.call], effects)
            except Exception as error:  # it stays unjudged, and must not hold the others up
                log.error("Call %s could not be judged: %s", row.call, type(error).__name__)
            else:
                judged.append(row._replace(revision=snapshot.revision, snapshot=msgspec.json.encode(snapshot).decode()))
        self.store.save(judged, self.config.grace)
        return len(rows) == BATCH

    def watch(self) -> bool:
        """Reopen each call in which an effect has begun, ended or been settled, whether or not a span said so."""
        unsettled = {(e.call, e.operation_id, e.attempt, e.state == "running") for e in self.ledger.entries()}
        for call in {change[0] for change in unsettled ^ self._unsettled} - {""}:
            self.store.reopen(call)
        self._unsettled = unsettled
        return False

    def export(self) -> bool:
        """Send some of the receipts that are owed. One that fails comes due again when its claim runs out."""
        most = self._export_batch
        rows = self.store.claim_to_export(most) if self.exporters.by_name else []
        if not rows:
            return False
        if self.exporters.send([span for row in rows for span in self._receipt(row)]):
            self.store.mark_exported(rows)
            self._export_batch = min(most * 2, BATCH)
            return len(rows) == most
        self._export_batch = max(most // 4, 1)  # so that a call which the backend refuses ends up alone
        return False

    def expire(self) -> bool:
        return self.store.expire(self.config.retention, exporting=bool(self.exporters.by_name))

    def _receipt(self, row: Row) -> list[ReadableSpan]:
        snapshot = Snapshot.of(row)
        assert snapshot
        stream = snapshot.stream(row.call)
        policy = stream.policy_under(self.settings)
        return self._renderer.spans(lambda recorder: export_stream(stream, policy, self.key, recorder, snapshot.covers))

    def _awaited(self, row: Row, bodies: list[str]) -> list[ReadableSpan]:
        """The mark of a call that has no current receipt. It is dated now, so that no window on it leaves it out."""
        stream = self._assemble(row, bodies, []).stream(row.call)
        labels = codec.write_labels(
            row.call, stream.workflow, stream.tags, stream.policy_under(self.settings), stream.origin
        )

        def start(recorder: Recorder) -> None:
            Trace(row.call, "live-awaited", recorder.emit).start(round(self.store.now() * 1e6) * 1000, labels)

        return self._renderer.spans(start)

    def read(self, since: float, until: float) -> Iterator[bytes]:
        """OTLP JSON lines. The last says that they are complete, and a failure on the way leaves it out."""
        unsettled: dict[str, list[Entry]] = {}
        for entry in self.ledger.entries():
            unsettled.setdefault(entry.call, []).append(entry)
        for page in self.store.pages(since, until, BATCH):
            waiting = self.store.evidence([row.call for row in page if not _is_current(row, unsettled.get(row.call))])
            spans = (
                self._awaited(row, waiting[row.call]) if row.call in waiting else self._receipt(row) for row in page
            )
            yield json_line(self._renderer.recorder.resource, chain.from_iterable(spans))
        yield COMPLETE

    def close(self) -> None:
        """What is unjudged or unexported stays in the store, for another replica or the next start."""
        self.exporters.close()
        self._renderer.close()
        self.ledger.close()
        with suppress(LedgerError):
            self.store.close()


def _is_current(row: Row, unsettled: list[Entry] | None) -> bool:
    """Whether the receipt has seen all the stored evidence, and every unsettled effect in the ledger."""
    if row.judged != row.version or not unsettled:
        return row.judged == row.version
    snapshot = Snapshot.of(row)
    return snapshot is not None and all(note in snapshot.notes for note in ledger_events(unsettled, row.call))
