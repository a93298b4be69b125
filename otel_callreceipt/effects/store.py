"""Entries in a database, written only by compare-and-set. The same SQL serves SQLite and PostgreSQL."""

import secrets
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
_SCHEMA = (
    f"""CREATE TABLE IF NOT EXISTS {_TABLE} (
        intent TEXT PRIMARY KEY, version BIGINT NOT NULL, scope TEXT NOT NULL, call TEXT NOT NULL, tool TEXT NOT NULL,
        destination TEXT NOT NULL, blocks INTEGER NOT NULL, touched DOUBLE PRECISION NOT NULL,
        settled DOUBLE PRECISION, body TEXT NOT NULL)""",
    f"CREATE INDEX IF NOT EXISTS callreceipt_by_call ON {_TABLE} (call, destination, touched)",
    f"CREATE INDEX IF NOT EXISTS callreceipt_by_scope ON {_TABLE} (scope, destination, touched) WHERE scope <> call",
    f"CREATE INDEX IF NOT EXISTS callreceipt_blocking ON {_TABLE} (tool, call, scope) WHERE blocks = 1",
    """CREATE TABLE IF NOT EXISTS callreceipt_ledger (
        id INTEGER PRIMARY KEY, version INTEGER NOT NULL, fingerprint TEXT NOT NULL, secret TEXT)""",
)
_COLUMNS = ("version", "scope", "call", "tool", "destination", "blocks", "touched", "settled", "body", "intent")
_INSERT = f"INSERT INTO {_TABLE} ({', '.join(_COLUMNS)}) SELECT {', '.join('?' * len(_COLUMNS))}"
_UPDATE = f"UPDATE {_TABLE} SET {', '.join(f'{name} = ?' for name in _COLUMNS[:-1])} WHERE intent = ? AND version = ?"
_RIVALS = "blocks = 1 AND tool = ? AND (scope = ? OR call = ?)"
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
        """False if the intent has an entry, or, with `unrivalled`, if `rivals` or `touched_from` would find any."""
        condition, values = "1 = 1", _row(entry, now)
        if unrivalled:
            later, more = _near("1", "touched >= ?", (entry.touched,), entry.destination, entry.scope, entry.call)
            condition = f"NOT EXISTS (SELECT 1 FROM {_TABLE} WHERE {_RIVALS}) AND NOT EXISTS ({later})"
            values += (entry.tool, entry.scope, entry.call or _NO_CALL, *more)
        return self.database.change(f"{_INSERT} WHERE {condition} ON CONFLICT DO NOTHING", values) == 1

    def swap(self, entry: Entry, now: float, *, lazily: bool = False) -> bool:
        """False unless the stored entry has the version before this one's."""
        change = self.database.change_lazily if lazily else self.database.change
        return change(_UPDATE, (*_row(entry, now), entry.version - 1)) == 1

    def get(self, intent: str) -> Entry | None:
        return next(iter(self._select("intent = ?", intent)), None)

    def rivals(self, tool: str, scope: str, call: str) -> list[Entry]:
        """This tool's entries, in this scope or call, that are unsettled or whose result reached nobody."""
        return self._select(_RIVALS, tool, scope, call or _NO_CALL)

    def of_call(self, call: str) -> list[Entry]:
        return self._select("call = ?", call)

    def everything(self, *, settled_too: bool) -> list[Entry]:
        return self._select("1 = 1" if settled_too else "blocks = 1 AND settled IS NULL")

    def touched_since(self, entry: Entry, *, by_another_tool: bool = False) -> bool:
        """Whether another unrejected attempt in its call or scope may have changed the destination since."""
        other, own = ("tool", entry.tool) if by_another_tool else ("intent", entry.intent)
        condition = f"touched > ? AND {other} <> ?"
        sql, values = _near("1", condition, (entry.sent, own), entry.destination, entry.scope, entry.call)
        return bool(self.database.query(sql + " LIMIT 1", values))

    def touched_from(self, time: float, destination: str, scope: str, call: str) -> list[Entry]:
        """Entries of this destination, in this scope or call, that were touched at or after `time`."""
        return self._entries(*_near("body", "touched >= ?", (time,), destination, scope, call))

    def expire(self, before: float, intent: str | None = None) -> int:
        """Delete one intent's entry, or up to 500 of any, if it was settled before this time."""
        if intent:
            return self.database.change(f"DELETE FROM {_TABLE} WHERE intent = ? AND settled < ?", (intent, before))
        rows = self.database.query(f"SELECT intent FROM {_TABLE} WHERE settled < ? LIMIT 500", (before,))
        sql = f"DELETE FROM {_TABLE} WHERE settled < ? AND intent IN ({', '.join('?' * len(rows))}) RETURNING 1"
        return len(self.database.query(sql, (before, *(row[0] for row in rows)))) if rows else 0

    def _select(self, condition: str, *values: Any) -> list[Entry]:
        return self._entries(f"SELECT body FROM {_TABLE} WHERE {condition}", values)

    def _entries(self, sql: str, values: Values) -> list[Entry]:
        rows = self.database.query(sql, values)
        try:
            return [_codec().validate_json(body) for (body,) in rows]
        except ValidationError:
            raise LedgerError(f"{self.database.name}: an entry is damaged") from None


def _near(column: str, condition: str, values: Values, destination: str, scope: str, call: str) -> tuple[str, Values]:
    """A query of a destination's entries in a call or scope, each through its own index."""
    select = f"SELECT {column} FROM {_TABLE} WHERE {condition} AND destination = ? AND"
    sql, in_call = f"{select} call = ?", (*values, destination, call or _NO_CALL)
    if scope == call:
        return sql, in_call
    return f"{sql} UNION ALL {select} scope = ? AND scope <> call", (*in_call, *values, destination, scope)


def _row(entry: Entry, now: float) -> Values:
    settled = None if entry.unsettled else now
    body = _codec().dump_json(entry).decode()
    return (
        entry.version, entry.scope, entry.call, entry.tool, entry.destination,
        int(entry.blocks), float(entry.touched), settled, body, entry.intent,
    )  # fmt: skip
