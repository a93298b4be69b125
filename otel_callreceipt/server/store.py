"""Evidence and receipts in SQLite or PostgreSQL, safe for any number of replicas with no lock held between statements.

Evidence is only ever added. Each addition raises its call's `version`, and a receipt is current while `judged`
equals that. Work is claimed by moving its time a lease ahead, so what a dead replica had claimed comes due again.
"""

import hashlib
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import ConfigError
from ..effects.database import Postgres, Rows, open_database
from ..effects.errors import LedgerError
from ..tracing.keys import Key
from .pieces import Piece

SCHEMA_VERSION = 1
LEASE = 15  # seconds
_ROWS = 500  # in one statement
_CALLS, _EVIDENCE = "callreceipt_calls", "callreceipt_evidence"
_TIME, _COUNT = "DOUBLE PRECISION NOT NULL DEFAULT 0", "BIGINT NOT NULL DEFAULT 0"
_SCHEMA = (
    f"""CREATE TABLE IF NOT EXISTS {_EVIDENCE} (
        call TEXT NOT NULL, digest TEXT NOT NULL, received {_TIME}, body TEXT NOT NULL, PRIMARY KEY (call, digest))""",
    f"CREATE INDEX IF NOT EXISTS callreceipt_evidence_by_age ON {_EVIDENCE} (received)",
    f"""CREATE TABLE IF NOT EXISTS {_CALLS} (
        call TEXT PRIMARY KEY, version {_COUNT}, judged {_COUNT}, claim {_COUNT}, revision {_COUNT}, snapshot TEXT,
        seen {_TIME}, earliest {_TIME}, latest {_TIME}, wait {_TIME},
        judge_at DOUBLE PRECISION, export_at DOUBLE PRECISION)""",
    f"CREATE INDEX IF NOT EXISTS callreceipt_to_judge ON {_CALLS} (judge_at) WHERE judge_at IS NOT NULL",
    f"CREATE INDEX IF NOT EXISTS callreceipt_to_export ON {_CALLS} (export_at) WHERE export_at IS NOT NULL",
    f"CREATE INDEX IF NOT EXISTS callreceipt_calls_by_age ON {_CALLS} (seen)",
    f"CREATE INDEX IF NOT EXISTS callreceipt_calls_by_time ON {_CALLS} (latest, call)",
    "CREATE TABLE IF NOT EXISTS callreceipt_server (id INTEGER PRIMARY KEY, version INTEGER, fingerprint TEXT)",
)


class Row(NamedTuple):
    call: str
    version: int
    judged: int
    claim: int  # only the latest to claim a call may save its receipt
    revision: int  # 0 until it has a receipt
    snapshot: str | None
    earliest: float
    latest: float


_ROW = ", ".join(Row._fields)


def _marks(count: int) -> str:
    return f"({', '.join('?' * count)})"


class Store:
    """Thread-safe. Every failure is a LedgerError, except in opening."""

    def __init__(self, location: str, key: Key, clock: Callable[[], float]) -> None:
        self._writer, self._reader, self._clock = open_database(location), open_database(location), clock
        self._writing, self._reading = threading.Lock(), threading.Lock()
        self.name = self._writer.name
        postgres = isinstance(self._writer, Postgres)
        self._least, self._most = ("LEAST", "GREATEST") if postgres else ("MIN", "MAX")
        self._unlocked = "FOR UPDATE SKIP LOCKED" if postgres else ""
        if not self._writer.shared:
            raise ConfigError("the store cannot be in memory, since evidence must be durable; give a path or a URL")
        found = self._open(key)
        if found[0] != SCHEMA_VERSION:
            raise ConfigError(f"the store ({self.name}) has format {found[0]}; upgrade otel-callreceipt to open it")
        if found[1] != key.fingerprint:
            raise ConfigError(
                f"the store ({self.name}) was made with another key, which would split each call in two. "
                "Give every replica the same CALLRECEIPT_LEDGER or CALLRECEIPT_SECRET"
            )

    def _open(self, key: Key) -> tuple[Any, ...]:
        read = "SELECT version, fingerprint FROM callreceipt_server"
        try:
            return self._write(read)[0]  # making an index that exists would still lock the other replicas out
        except (LedgerError, IndexError):
            pass
        try:
            self._writer.create(_SCHEMA)
            values = (SCHEMA_VERSION, key.fingerprint)
            self._write("INSERT INTO callreceipt_server VALUES (1, ?, ?) ON CONFLICT DO NOTHING", values)
            return self._write(read)[0]
        except LedgerError as error:
            raise ConfigError(f"the store cannot be opened ({error}); give --store a writable path or a URL") from None

    def now(self) -> float:
        return self._clock() + self._writer.skew

    def _write(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        with self._writing:
            return self._writer.query(sql, values)

    def _read(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        with self._reading:
            return self._reader.query(sql, values)

    def _upsert(self, into: str, rows: Rows, conflict: str) -> Rows:
        """In order of key, so that two replicas never each wait for a row that the other holds."""
        rows, result = sorted(rows), []
        for start in range(0, len(rows), _ROWS):
            chunk = rows[start : start + _ROWS]
            sql = f"INSERT INTO {into} VALUES {', '.join([_marks(len(chunk[0]))] * len(chunk))} ON CONFLICT {conflict}"
            result += self._write(sql, [value for row in chunk for value in row])
        return result

    def add(self, pieces: Sequence[Piece], wait_after: Callable[[str], float]) -> dict[str, int]:
        """Durable on return. Gives each call's version, which is 1 for a call that was not known."""
        now = self.now()
        evidence = {(p.call, hashlib.sha256(p.body.encode()).hexdigest()[:32], now, p.body) for p in pieces}
        self._upsert(f"{_EVIDENCE} (call, digest, received, body)", list(evidence), "DO NOTHING")
        calls: dict[str, tuple[float, float, float]] = {}
        for piece in pieces:
            earliest, latest, wait = calls.get(piece.call, (now, now, float("inf")))
            times = [earliest, latest, *(ms / 1000 for ms in piece.times_ms)]
            calls[piece.call] = min(times), max(times), min(wait, wait_after(piece.stage))
        shortest = f"{self._least}(c.wait, excluded.wait)"
        versions = self._upsert(
            f"{_CALLS} AS c (call, version, seen, earliest, latest, wait, judge_at)",
            [(call, 1, now, first, last, float(wait), now + wait) for call, (first, last, wait) in calls.items()],
            f"""(call) DO UPDATE SET version = c.version + 1, seen = excluded.seen, wait = {shortest},
            judge_at = excluded.seen + {shortest}, earliest = {self._least}(c.earliest, excluded.earliest),
            latest = {self._most}(c.latest, excluded.latest) RETURNING call, version""",
        )
        return dict(versions)

    def reopen(self, call: str) -> None:
        """Something outside the store has changed for this call, if it is one of ours."""
        self._write(
            f"UPDATE {_CALLS} SET version = version + 1, judge_at = ? + wait WHERE call = ?", (self.now(), call)
        )

    def _claim(self, column: str, most: int, also: str = "") -> list[Row]:
        """The rows are found again by their lease's unique end. With RETURNING, SQLite would keep its write lock
        until Python had fetched each one, and webhooks would wait."""
        now = self.now()
        end = now + LEASE - secrets.randbelow(10**6) / 2e6
        due = f"SELECT call FROM {_CALLS} WHERE {column} <= ? ORDER BY {column} LIMIT {most} {self._unlocked}"
        update = f"UPDATE {_CALLS} SET {column} = ? {also} WHERE call IN (SELECT call FROM due)"
        self._write(f"WITH due AS ({due}) {update}", (now, end))
        return [Row(*row) for row in self._read(f"SELECT {_ROW} FROM {_CALLS} WHERE {column} = ?", [end])]

    def claim_to_judge(self, most: int) -> list[Row]:
        return self._claim("judge_at", most, ", claim = claim + 1")

    def claim_to_export(self, most: int) -> list[Row]:
        return self._claim("export_at", most)

    def evidence(self, calls: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {call: [] for call in calls}
        sql = f"SELECT call, body FROM {_EVIDENCE} WHERE call IN {_marks(len(calls))} ORDER BY call, digest"
        for call, body in self._read(sql, calls) if calls else ():
            found[call].append(body)
        return found

    def save(self, rows: Sequence[Row], grace: float) -> None:
        """Keep the receipts of claimed calls. From now on, late evidence waits only `grace`."""
        now = self.now()
        self._upsert(
            f"{_CALLS} AS c (call, judged, claim, revision, snapshot, wait, export_at)",
            [(row.call, row.version, row.claim, row.revision, row.snapshot, float(grace), now) for row in rows],
            """(call) DO UPDATE SET judged = excluded.judged, revision = excluded.revision, wait = excluded.wait,
            snapshot = excluded.snapshot,
            export_at = CASE WHEN excluded.revision > c.revision THEN excluded.export_at ELSE c.export_at END,
            judge_at = CASE WHEN c.version > excluded.judged THEN c.seen + excluded.wait END
            WHERE c.claim = excluded.claim""",
        )

    def mark_exported(self, rows: Sequence[Row]) -> None:
        self._upsert(
            f"{_CALLS} AS c (call, revision)",
            [(row.call, row.revision) for row in rows],
            "(call) DO UPDATE SET export_at = NULL WHERE c.revision = excluded.revision",
        )

    def pages(self, since: float, until: float, size: int) -> Iterator[list[Row]]:
        """Every call that happened, or of which evidence came, between the two times."""
        sql = f"SELECT {_ROW} FROM {_CALLS} WHERE (latest, call) > (?, ?) AND earliest <= ? ORDER BY latest, call"
        after = since, ""  # `latest` only grows, so a call that changes meanwhile may come twice but is never missed
        while True:
            page = [Row(*row) for row in self._read(f"{sql} LIMIT {size}", (*after, until))]
            if page:
                yield page
            if len(page) < size:
                return
            after = page[-1].latest, page[-1].call

    def expire(self, retention: float, *, exporting: bool) -> bool:
        """Delete some calls that have been quiet for `retention`, unless a receipt is owed. True if any went."""
        before, owed = self.now() - retention, "judge_at IS NULL" + (" AND export_at IS NULL" if exporting else "")
        old = f"SELECT call FROM {_CALLS} WHERE seen < ? AND {owed} LIMIT 200 {self._unlocked}"
        self._write(f"WITH old AS ({old}) DELETE FROM {_CALLS} WHERE call IN (SELECT call FROM old)", [before])
        unowned = f"received < ? AND NOT EXISTS (SELECT 1 FROM {_CALLS} c WHERE c.call = {_EVIDENCE}.call)"
        if orphans := sorted(
            {row[0] for row in self._read(f"SELECT call FROM {_EVIDENCE} WHERE {unowned} LIMIT 1000", [before])}
        ):
            self._write(
                f"DELETE FROM {_EVIDENCE} WHERE {unowned} AND call IN {_marks(len(orphans))}", [before, *orphans]
            )
        return bool(orphans)

    def backlog(self) -> dict[str, int]:
        judge, export = (f"(SELECT count(*) FROM {_CALLS} WHERE {name}_at IS NOT NULL)" for name in ("judge", "export"))
        return dict(zip(("unjudged", "unexported"), self._read(f"SELECT {judge}, {export}")[0], strict=True))

    def check(self) -> None:
        self._write("SELECT 1 FROM callreceipt_server")

    def close(self) -> None:
        with self._writing, self._reading:
            self._writer.close()
            self._reader.close()
