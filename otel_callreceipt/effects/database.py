"""One connection to SQLite or PostgreSQL, behind the few calls that a store needs. Not thread-safe."""

import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import ConfigError, needs_extra
from .errors import LedgerError

TIMEOUT = 5  # seconds to wait for a lock, a connection or a statement
T = TypeVar("T")
Rows = list[tuple[Any, ...]]
_NOW = "SELECT extract(epoch FROM clock_timestamp())::float8"


class Database(ABC):
    """Statements use `?` and commit one by one, durably. Every failure is a LedgerError that says why."""

    name: str  # safe to print
    shared = True  # whether other processes can open it
    repeats = 0  # statements sent again on a new connection, which may have been applied the first time
    skew = 0.0  # seconds to add to this machine's clock to get the database's

    def __init__(self) -> None:
        self.on_connect: Callable[[], None] = lambda: None
        self._connection: Any = None

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def create(self, statements: Sequence[str]) -> None:
        """Run `IF NOT EXISTS` statements, safely beside other processes that are doing the same."""

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        """Run any statement, and give its rows if it has any."""

    @abstractmethod
    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Run one of a few fixed statements, with text, numbers or None, and give the number of rows changed."""

    @abstractmethod
    def change_lazily(self, sql: str, parameters: Sequence[Any]) -> int:
        """`change` for a statement that ends in a WHERE clause, without waiting for the disk. It is seen at once and
        outlives this process; only if the database's machine fails in the next moments can it be lost."""

    def keep_time(self) -> None:  # noqa: B027
        """Bring `skew` up to date, if the database has a clock of its own."""

    def _open(self) -> Any:
        if self._connection is None:
            self._connection = self._connect()
            try:
                self.on_connect()
            except BaseException:
                self.close()
                raise
        return self._connection

    def close(self) -> None:
        """The next statement connects again."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


class Sqlite(Database):
    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self._path = path
        self._inode: int | None = None
        self.name, self.shared = str(path or "memory"), path is not None

    def _connect(self) -> sqlite3.Connection:
        if self._path and self._inode is None:  # made once: a file that vanishes later is an error
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._path.exists():  # closing any descriptor would drop this process's locks on the file
                self._path.touch(mode=0o600)
        if self._path:
            self._inode = self._path.stat().st_ino
        connection = sqlite3.connect(
            self._path or ":memory:", timeout=TIMEOUT, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                connection.execute("PRAGMA journal_mode=WAL")  # does not wait for a lock by itself
                connection.execute("PRAGMA synchronous=FULL")
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(0.01)
            else:
                return connection

    def _run(self, sql: str, parameters: Sequence[Any]) -> tuple[Rows, int]:
        try:
            if self._path and self._connection and os.stat(self._path).st_ino != self._inode:
                self.close()  # replaced: other processes no longer see what this connection writes
            cursor = self._open().execute(sql, parameters)
            return cursor.fetchall(), cursor.rowcount
        except (sqlite3.Error, OSError) as error:
            raise LedgerError(f"{self.name}: {getattr(error, 'strerror', None) or error}") from None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        return self._run(sql, parameters)[0]

    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        return self._run(sql, parameters)[1]

    def change_lazily(self, sql: str, parameters: Sequence[Any]) -> int:
        self.change("PRAGMA synchronous=NORMAL")
        try:
            return self.change(sql, parameters)
        finally:
            if self._connection:
                self._connection.execute("PRAGMA synchronous=FULL")

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.change(statement)

    def close(self) -> None:
        if self._path:  # closing a memory database would erase it
            super().close()


class Postgres(Database):
    name = "PostgreSQL"
    _epoch: float | None = None  # the wall clock less the monotonic one, when `skew` was measured

    def __init__(self, url: str) -> None:
        super().__init__()
        with needs_extra("postgres", "PostgreSQL"):
            import psycopg
            from psycopg.conninfo import conninfo_to_dict
        self._psycopg = psycopg
        limits = {"connect_timeout": TIMEOUT, "tcp_user_timeout": 2000 * TIMEOUT, "keepalives_idle": TIMEOUT}
        try:
            self._settings: dict[str, Any] = limits | conninfo_to_dict(url) | {"client_encoding": "utf8"}
        except psycopg.Error:  # its message would quote the password
            raise ConfigError("the PostgreSQL URL is not valid; write postgresql://user:password@host/name") from None

    def _connect(self) -> Any:
        connection = self._psycopg.connect(**self._settings, autocommit=True)
        connection.execute(
            f"SET statement_timeout = {TIMEOUT * 1000};"
            "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
        )
        self._cursor = connection.cursor()
        self._prepared: dict[str, bytes] = {}  # names, by statement
        self._set_clock(self._query(_NOW, ()))
        return connection

    def keep_time(self) -> None:
        if self._epoch is not None and abs(time.time() - time.monotonic() - self._epoch) > 0.1:  # our clock stepped
            self._set_clock(self.query(_NOW))

    def _set_clock(self, rows: Rows) -> None:
        self.skew, self._epoch = rows[0][0] - time.time(), time.time() - time.monotonic()

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        return self._run(self._query, sql, parameters)

    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        return self._run(self._change, sql, parameters)

    def _query(self, sql: str, parameters: Sequence[Any]) -> Rows:
        cursor = self._cursor.execute(sql.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def _change(self, sql: str, parameters: Sequence[Any]) -> int:
        """A caller waits for two of these on every effect, so they skip the cursor and its adapters."""
        libpq = self._connection.pgconn
        if sql not in self._prepared:
            name, numbers = f"callreceipt_{len(self._prepared)}".encode(), range(1, len(parameters) + 1)
            self._checked(libpq.prepare(name, sql.replace("?", "${}").format(*numbers).encode()))
            self._prepared[sql] = name
        texts = [None if value is None else str(value).encode() for value in parameters]
        return self._checked(libpq.exec_prepared(self._prepared[sql], texts)).command_tuples or 0

    def _checked(self, result: Any) -> Any:
        if result.status != self._psycopg.pq.ExecStatus.COMMAND_OK:
            raise self._psycopg.errors.error_from_result(result)
        return result

    def _run(self, execute: Callable[[str, Sequence[Any]], T], sql: str, parameters: Sequence[Any]) -> T:
        reused = self._connection is not None
        try:
            self._open()
            return execute(sql, parameters)
        except self._psycopg.Error as error:
            broken = self._connection is not None and self._connection.broken
            self.close()  # in any case: after a failover, it may lead to a server that is now read-only
            if broken and reused:  # it may only have gone stale. Stores write by compare-and-set, so a repeat is safe
                self.repeats += 1
                return self._run(execute, sql, parameters)
            raise LedgerError(f"{self.name}: {error.diag.message_primary or str(error).splitlines()[0]}") from None

    def change_lazily(self, sql: str, parameters: Sequence[Any]) -> int:
        return self.change(sql + " AND set_config('synchronous_commit', 'off', true) = 'off'", parameters)

    def create(self, statements: Sequence[str]) -> None:
        self.query(";".join(["SELECT pg_advisory_xact_lock(hashtext('callreceipt'))", *statements]))


def open_database(location: str | os.PathLike[str], *, create: bool = True) -> Database:
    """A path, `sqlite:///path`, `postgresql://...` or `:memory:`. Nothing is opened until the first statement."""
    text = os.fspath(location)
    scheme, is_url, rest = text.partition("://")
    scheme = scheme.lower().partition("+")[0]
    if text in (":memory:", "memory") or (is_url and scheme == "memory") or (scheme, rest) == ("sqlite", "/:memory:"):
        return Sqlite(None)
    if is_url and scheme in ("postgres", "postgresql"):
        return Postgres("postgresql://" + rest)
    if is_url and (scheme != "sqlite" or len(rest) < 2 or rest[0] != "/"):
        raise ConfigError("expected a path, sqlite:///path, postgresql://... or :memory: for the database")
    path = Path(rest[1:] if is_url else text).expanduser().absolute()
    if not create and not path.exists():
        raise ConfigError(f"{path}: no such file")
    return Sqlite(path)
