"""A store with what a running process adds to it: a clock, leases, live results and a thread for the waiting."""

import logging
import os
import queue
import threading
import time
from asyncio import AbstractEventLoop
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs

from ..core.errors import ConfigError, InputError
from ..tracing.clock import Clock
from ..tracing.processor import SCOPE
from .database import TIMEOUT, open_database
from .entry import Entry
from .errors import LedgerError
from .store import Store

if TYPE_CHECKING:
    from .declaration import Declaration, Operation

T = TypeVar("T")
Then = Callable[[Any, BaseException | None], object]  # is given a job's result and its exception
MAX_LIVE = 10_000
NO_RESULT: Any = object()
log = logging.getLogger(SCOPE)


@dataclass(slots=True)
class Live:
    """What only the process that made an attempt knows of it."""

    declaration: "Declaration"
    operation: "Operation"
    result: Any = NO_RESULT
    ended: float | None = None  # on the monotonic clock


class Ledger:
    """Pass one to `configure(ledger=)` to change its timings, which are in seconds.

    `location` is a path, a `postgresql://` URL or `:memory:`; by default `CALLRECEIPT_LEDGER`, or else a file in
    the user's state directory. A claim becomes unknown `lease` after its owner last renewed it. A repeat waits
    `wait` for a running attempt. Settled entries are kept for `retention`. Without `create`, a file must exist.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        lease: float = 10,
        wait: float = 30,
        retention: float = 24 * 3600,
        clock: Clock | None = None,
        create: bool = True,
    ) -> None:
        if not (lease > 0 and wait >= 0 and retention >= 1):
            raise ConfigError("a ledger needs lease > 0, wait >= 0 and retention >= 1, in seconds")
        chosen = location or os.environ.get("CALLRECEIPT_LEDGER")
        database = open_database(
            chosen or platformdirs.user_state_path("callreceipt") / "ledger.sqlite3", create=create
        )
        try:
            self.store = Store(database, os.environ.get("CALLRECEIPT_SECRET"))
        except LedgerError as error:
            raise ConfigError(
                f"the ledger cannot be opened ({error}). "
                "Point CALLRECEIPT_LEDGER at a writable path or a PostgreSQL URL"
            ) from None
        self.key = self.store.key
        self.shared = bool(chosen) and database.shared  # replicas would each have a default ledger of their own
        self.lease, self.wait, self.retention, self.clock = lease, wait, retention, clock or Clock()
        self.live: OrderedDict[str, Live] = OrderedDict()  # by operation id
        self.answered_at = 0.0  # when a submitted job last succeeded, by `time.monotonic`
        self._order = 0.0
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # guards the store, `live`, `leases` and `unwritten`
        self._starting = threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Then] | None] | None = None
        self.leases: dict[tuple[str, int], tuple[Entry, AbstractEventLoop | None]] = {}  # by operation id, attempt
        self.unwritten: list[Callable[[], object]] = []  # results that the store could not take, to be tried again

    def now(self) -> float:
        return self.clock.time() + self.store.database.skew

    def order(self, after: float = 0) -> float:
        """Now, but always later than `after` and than the last answer, whatever the wall clock does."""
        self._order = max(self.now(), self._order + 1e-6, after + 1e-6)
        return self._order

    def run(self, job: Callable[[], T]) -> T:
        """Use the store on this thread."""
        if not self._lock.acquire(timeout=2 * TIMEOUT):
            raise LedgerError(f"{self.store.database.name}: earlier requests are still waiting for it")
        try:
            self.store.database.keep_time()
            return job()
        finally:
            self._lock.release()

    def submit(self, job: Callable[[], object], then: Then) -> None:
        """Use the store on the ledger's thread, in order of submission. `then` runs there too, and must not raise."""
        with self._starting:  # or `close` could stop the thread first
            self.start().put((job, then))

    def catch_up(self) -> bool:
        """Wait for the jobs that have been submitted. False if they take too long."""
        done = threading.Event()
        self.submit(lambda: None, lambda *_: done.set())
        return done.wait(TIMEOUT)

    def defer(self, job: Callable[[], object]) -> None:
        """Submit a write that nobody waits for. If it fails, it is tried again until it succeeds."""

        def retry_if_failed(_: object, error: BaseException | None) -> None:
            if isinstance(error, LedgerError):
                self.unwritten.append(job)

        self.submit(job, retry_if_failed)

    def start(self) -> queue.SimpleQueue[Any]:
        """Start the thread, which also renews leases and removes expired entries."""
        with self._starting:
            if self._jobs is None:
                jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=(jobs,), name="callreceipt-ledger", daemon=True).start()
                self._jobs = jobs
            return self._jobs

    def _serve(self, jobs: queue.SimpleQueue[Any]) -> None:
        renew_at = time.monotonic() + self.lease / 4
        expire_at = time.monotonic() + 1
        while True:
            try:
                if (item := jobs.get(timeout=max(renew_at - time.monotonic(), 0))) is None:
                    return
                self._answer(*item)
                del item  # or an idle thread would keep the last request's arguments alive
            except queue.Empty:
                pass
            try:
                if time.monotonic() >= renew_at:
                    renew_at = time.monotonic() + self.lease / 4
                    self.run(self._keep_up)
                if time.monotonic() >= expire_at:
                    expire_at = time.monotonic() + 600
                    if self.run(lambda: self.store.expire(self.now() - self.retention)):
                        expire_at = time.monotonic() + 0.05
            except LedgerError as error:
                log.error("The ledger cannot be kept up to date: %s", error)

    def _answer(self, job: Callable[[], object], then: Then) -> None:
        try:
            result = self.run(job)
        except BaseException as error:
            then(None, error)
        else:
            self.answered_at = time.monotonic()
            then(result, None)

    def write_backlog(self) -> None:
        """Do this before deciding anything: until then the store does not show all that this process knows."""
        while self.unwritten:
            self.unwritten[0]()
            del self.unwritten[0]

    def hold(self, claim: Entry, loop: AbstractEventLoop | None) -> None:
        """Renew a claim until its attempt ends, or the loop that runs it is closed."""
        self.leases[claim.operation_id, claim.attempt] = claim, loop
        self.start()

    def holds(self, entry: Entry) -> bool:
        return (entry.operation_id, entry.attempt) in self.leases

    def _keep_up(self) -> None:
        self.write_backlog()
        for key, (claim, loop) in list(self.leases.items()):
            if loop and loop.is_closed():
                del self.leases[key]
            else:
                self.update(claim, partial(self._renewed, claim))

    def _renewed(self, claim: Entry, entry: Entry) -> Entry:
        same = (entry.operation_id, entry.attempt, entry.state) == (claim.operation_id, claim.attempt, "running")
        return entry.but(ended=self.now() + self.lease) if same else entry

    def write(self, entry: Entry, *, unrivalled: bool = False, lazily: bool = False) -> Entry | None:
        """Store a changed entry, or a new one. None if another process changed it first."""
        new, now = entry.but(version=entry.version + 1), self.now()
        written = (
            self.store.swap(new, now, lazily=lazily)
            if entry.version
            else self.store.insert(new, now, unrivalled=unrivalled)
        )
        return new if written else None

    def update(self, known: Entry, change: Callable[[Entry], Entry], *, lazily: bool = False) -> Entry | None:
        """Apply `change` to the entry as it is now. `known` saves a read when it is still current."""
        entry: Entry | None = known
        while entry is not None and (changed := change(entry)) is not entry:
            if written := self.write(changed, lazily=lazily):
                return written
            entry = self.store.get(entry.intent)
        return entry

    def is_running(self, entry: Entry) -> bool:
        """False once the lease has run out: a claim whose owner died is unknown, never free."""
        return entry.state == "running" and (self.holds(entry) or self.now() < entry.ended)

    def remember(self, live: Live) -> None:
        self.live[live.operation.id] = live
        self.live.move_to_end(live.operation.id)
        if len(self.live) > MAX_LIVE:
            self.live.popitem(last=False)

    def conclude(self, entry: Entry, applied: bool, result: str | None = None, ns: int | None = None) -> Entry | None:
        """Record a conclusive answer about the entry as it was read. None if it has changed since."""
        if not applied and entry.unreferenced and self.store.touched_since(entry, by_another_tool=True):
            return self.write(entry.proved_absent())  # perhaps undone on purpose, which does not contradict the tool
        event = {"type": "tool.reconciled", "operation_id": entry.operation_id, "applied": applied}
        ns = ns or max([round(self.clock.time() * 1e6) * 1000, *(note[1] + 1000 for note in entry.notes)])
        settled = (entry.found(result) if applied else entry.proved_absent()).but(unreferenced=False)
        return self.write(settled.noted((entry.call, ns, event) if entry.call else None))

    def entries(self, *, settled_too: bool = False, call: str | None = None) -> list[Entry]:
        """Oldest first. A claim whose lease has run out is shown as unknown. `call` is a pseudonym or its start."""
        entries = self.run(lambda: self.store.everything(settled_too=settled_too, call=call))
        shown = (e.but(state="unknown") if e.state == "running" and not self.is_running(e) else e for e in entries)
        return sorted(shown, key=lambda entry: entry.sent)

    def resolve(self, operation_id: str, *, applied: bool) -> Entry:
        """Settle an unknown operation on a person's word. The start of its id is enough."""
        start = "op_" + operation_id.strip().lower().removeprefix("op_")
        if len(start) < len("op_") + 6:
            raise InputError("give at least six digits of an id from `callreceipt ledger list`")
        matches = [entry for entry in self.entries() if entry.operation_id.startswith(start)]
        if not matches:
            raise InputError(
                f"no unsettled operation starts with {start[:40]!r}; "
                "`callreceipt ledger list --all` shows whether it is settled already"
            )
        if len(matches) > 1:
            raise InputError(f"{len(matches)} unsettled operations start with {start!r}; give more digits")
        if matches[0].state == "running":
            raise InputError(f"{matches[0].operation_id} is still running; wait until it ends or its lease runs out")
        settled = self.run(lambda: self.conclude(matches[0], applied))
        if settled is None:
            raise InputError(f"{matches[0].operation_id} has just changed; list it again")
        return settled

    # An SQLite connection must not cross a fork, and a PostgreSQL one must not be shared by two processes.
    def before_fork(self) -> None:
        self._lock.acquire()
        self.store.database.close()

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._reset()
        else:
            self._lock.release()

    def close(self) -> None:
        """Finish queued writes and disconnect. The ledger opens again if it is used."""
        try:
            if self._jobs and not self.catch_up():
                raise LedgerError("writes are still waiting for it")
            with self._starting:
                if self._jobs and not self.leases:  # attempts that are still running keep their leases
                    self._jobs.put(None)
                    self._jobs = None
            self.run(self.write_backlog)
            self.run(self.store.database.close)
        except LedgerError as error:
            log.error("The ledger was not closed cleanly, so recent results may show as unknown: %s", error)
