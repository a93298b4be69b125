"""Entries in a database, written only by compare-and-set. The same SQL serves SQLite and PostgreSQL."""

import secrets
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..core.errors import ConfigError
from ..tracing.keys import Key
from .database import Database
from .entry import Entry
from .errors import LedgerError

Values = tuple[Any, ...]
SCHEMA_VERSION = 1
_TABLE = "callreceipt_operations"
# `horizon` is `touched`, or _FOR_EVER while the entry blocks, so one index finds all that a new claim must look at.
_FOR_EVER = 1e300
_SCHEMA = (
    f"""CREATE TABLE IF NOT EXISTS {_TABLE} (
        intent TEXT PRIMARY KEY, version BIGINT NOT NULL, scope TEXT NOT NULL, call TEXT NOT NULL, tool TEXT NOT NULL,
        destination TEXT NOT NULL, horizon DOUBLE PRECISION NOT NULL, touched DOUBLE PRECISION NOT NULL,
        settled DOUBLE PRECISION, body TEXT NOT NULL)""",
    f"CREATE INDEX IF NOT EXISTS callreceipt_by_call ON {_TABLE} (call, destination, horizon)",
    f"CREATE INDEX IF NOT EXISTS callreceipt_by_scope ON {_TABLE} (scope, destination, horizon) WHERE scope <> call",
    f"CREATE INDEX IF NOT EXISTS callreceipt_by_settled ON {_TABLE} (settled)",
    """CREATE TABLE IF NOT EXISTS callreceipt_ledger (
        id INTEGER PRIMARY KEY, version INTEGER NOT NULL, fingerprint TEXT NOT NULL, secret TEXT)""",
)
_CHANGING = ("version", "call", "horizon", "touched", "settled", "body")
_COLUMNS = ("scope", "tool", "destination", *_CHANGING, "intent")
_INSERT = f"INSERT INTO {_TABLE} ({', '.join(_COLUMNS)}) SELECT {', '.join('?' * len(_COLUMNS))}"
_UPDATE = f"UPDATE {_TABLE} SET {', '.join(f'{name} = ?' for name in _CHANGING)} WHERE intent = ? AND version = ?"
_NO_CALL = "-"  # matches no row, where the empty string would match every request made outside a call


@cache
def _codec() -> TypeAdapter[Entry]:
    return TypeAdapter(Entry)


class Store:
    """Opening makes the tables and the key if they are not there, and refuses a ledger made with another key."""

    def __init__(self, database: Database, secret: str | None) -> None:
        self.database = database
        self.key = self._open(secret)
        database.on_connect = self._check_key

    def _open(self, secret: str | None) -> Key:
        database, read = self.database, "SELECT version, fingerprint, secret FROM callreceipt_ledger"
        try:
            rows = database.query(read)
        except LedgerError:
            rows = []
        if not rows:
            made = None if secret else secrets.token_hex(32)
            database.create(_SCHEMA)
            values = (SCHEMA_VERSION, Key(secret or str(made)).fingerprint, made)
            database.change("INSERT INTO callreceipt_ledger VALUES (1, ?, ?, ?) ON CONFLICT DO NOTHING", values)
            rows = database.query(read)
        version, fingerprint, kept = rows[0]
        if version != SCHEMA_VERSION:
            raise ConfigError(f"the ledger ({database.name}) has format {version}; upgrade otel-callreceipt to open it")
        key = Key(secret or kept or "")
        if key.fingerprint != fingerprint:
            fix = "Unset CALLRECEIPT_SECRET" if kept else "Set CALLRECEIPT_SECRET to the value it was made with"
            raise ConfigError(
                f"the ledger ({database.name}) was made with another key, and two keys would split one operation "
                f"into two. {fix}, or point CALLRECEIPT_LEDGER at a new ledger"
            )
        return key

    def _check_key(self) -> None:
        if self.database.query("SELECT fingerprint FROM callreceipt_ledger") != [(self.key.fingerprint,)]:
            raise LedgerError(f"{self.database.name}: the ledger was replaced by another; restart this process")

    def insert(self, entry: Entry, now: float, *, unrivalled: bool = False) -> bool:
        """False if the intent has an entry, or, with `unrivalled`, if `neighbours` would find any."""
        condition, values = "1 = 1", (entry.scope, entry.tool, entry.destination, *_row(entry, now))
        if unrivalled:
            near, more = _near("1", entry.destination, entry.scope, entry.call, entry.touched)
            condition, values = f"NOT EXISTS ({near})", values + more
        return self._write(entry, self.database.change, f"{_INSERT} WHERE {condition} ON CONFLICT DO NOTHING", values)

    def swap(self, entry: Entry, now: float, *, lazily: bool = False) -> bool:
        """False unless the stored entry has the version before this one's."""
        change = self.database.change_lazily if lazily else self.database.change
        return self._write(entry, change, _UPDATE, (*_row(entry, now), entry.version - 1))

    def _write(self, entry: Entry, change: Callable[[str, Values], int], sql: str, values: Values) -> bool:
        repeats = self.database.repeats
        return change(sql, values) == 1 or (self.database.repeats > repeats and self.get(entry.intent) == entry)

    def get(self, intent: str) -> Entry | None:
        return next(iter(self._select("intent = ?", intent)), None)

    def neighbours(self, destination: str, scope: str, call: str, time: float) -> list[Entry]:
        """This destination's entries, in this scope or call, that block or were touched at or after `time`."""
        found = self._entries(*_near("body", destination, scope, call, time))
        return list({entry.intent: entry for entry in found}.values())

    def of_call(self, call: str) -> list[Entry]:
        return self._select("call = ?", call)

    def everything(self, *, settled_too: bool, call: str | None = None) -> list[Entry]:
        """`call` is a pseudonym, or the start of one."""
        condition = "1 = 1" if settled_too else "settled IS NULL"
        if call is None:
            return self._select(condition)
        return self._select(f"{condition} AND call BETWEEN ? AND ?", call, call.ljust(32, "f"))

    def touched_since(self, entry: Entry, *, by_another_tool: bool = False) -> bool:
        """Whether another unrejected attempt in its call or scope may have changed the destination since."""
        other, own = ("tool", entry.tool) if by_another_tool else ("intent", entry.intent)
        near, values = _near(f"touched, {other}", entry.destination, entry.scope, entry.call, entry.sent)
        sql = f"SELECT 1 FROM ({near}) AS near WHERE touched > ? AND {other} <> ? LIMIT 1"
        return bool(self.database.query(sql, (*values, entry.sent, own)))

    def expire(self, before: float, intent: str | None = None) -> int:
        """Delete one intent's entry, or the oldest 500, if it was settled before this time."""
        which = "?" if intent else f"SELECT intent FROM {_TABLE} WHERE settled < ? ORDER BY settled LIMIT 500"
        sql = f"DELETE FROM {_TABLE} WHERE intent IN ({which}) AND settled < ?"
        return self.database.change(sql, (intent or before, before))

    def _select(self, condition: str, *values: Any) -> list[Entry]:
        return self._entries(f"SELECT body FROM {_TABLE} WHERE {condition}", values)

    def _entries(self, sql: str, values: Values) -> list[Entry]:
        rows = self.database.query(sql, values)
        try:
            return [_codec().validate_json(body) for (body,) in rows]
        except ValidationError:
            raise LedgerError(f"{self.database.name}: an entry is damaged") from None


def _near(columns: str, destination: str, scope: str, call: str, horizon: float) -> tuple[str, Values]:
    """A query of a destination's entries in a call or a scope, each through its own index."""
    select = f"SELECT {columns} FROM {_TABLE} WHERE destination = ? AND horizon >= ? AND"
    sql, in_call = f"{select} call = ?", (destination, horizon, call or _NO_CALL)
    if scope == call:
        return sql, in_call
    return f"{sql} UNION ALL {select} scope = ? AND scope <> call", (*in_call, destination, horizon, scope)


def _row(entry: Entry, now: float) -> Values:
    horizon, settled = _FOR_EVER if entry.blocks else entry.touched, None if entry.unsettled else now
    body = _codec().dump_json(entry).decode()
    return entry.version, entry.call, float(horizon), float(entry.touched), settled, body, entry.intent
