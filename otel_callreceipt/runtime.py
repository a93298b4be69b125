"""`configure`, `call`, `join` and `shutdown`: the layers below, wired together for one process."""

import inspect
import logging
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.trace import TracerProvider

from .core.errors import ConfigError, InputError
from .core.policy import Policy
from .core.settings import Settings, load_settings
from .core.stream import parse_labels
from .effects.closing import settle_call
from .effects.decorator import Wiring
from .effects.errors import LedgerError
from .effects.ledger import Ledger
from .tracing.call import Call, active, assigned
from .tracing.clock import Clock
from .tracing.codec import write_labels
from .tracing.destinations import Destinations
from .tracing.exits import run_at_any_exit
from .tracing.hub import Hub
from .tracing.keys import Key
from .tracing.metrics import Metrics
from .tracing.processor import SCOPE
from .tracing.wrapping import F, Function, bind, decorate, selector

Path = str | os.PathLike[str]
log = logging.getLogger(SCOPE)


class Runtime:
    """`ledger` is a message where set-up failed on first use: calls go on, and effects are refused with it."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger | str,
        destinations: Destinations,
        clock: Clock,
        close_timeout: float,
        metrics: Metrics | None = None,
    ) -> None:
        self.settings, self._ledger = settings, ledger
        self.ledger = ledger if isinstance(ledger, Ledger) else None
        key = self.ledger.key if self.ledger else Key(secrets.token_hex())
        self.hub = Hub(key, destinations, clock, close_timeout, self._settle, metrics)
        # Again then, since this may be a forked child, or the application may have made its provider meanwhile.
        self.hub.on_first_call = partial(run_at_any_exit, shutdown)

    def working_ledger(self) -> Ledger:
        if self.ledger is None:
            raise LedgerError(f"Nothing was sent, because set-up failed: {self._ledger}")
        return self.ledger

    async def _settle(self, call: Call, seconds: float) -> None:
        if self.ledger:
            await settle_call(self.ledger, call, seconds)
        else:
            call.missing()

    def close(self, timeout: float) -> None:
        self.hub.shutdown(timeout)
        if self.ledger:
            self.ledger.close()


_lock = threading.RLock()  # guards changes to _current
_current: Runtime | None = None
_chosen_ledger: Ledger | None = None  # outlives `shutdown`: an effect that comes later must meet the same claims


def configure(
    *,
    policy: Policy | Path | None = None,
    ledger: Ledger | Path | None = None,
    file: Path | None = None,
    exporter: SpanExporter | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    close_timeout: float = 20,
    clock: Clock | None = None,
) -> None:
    """Set the library up, once, at start. Raises ConfigError, with the fix, if the set-up cannot work.

    policy: A `Policy` or a TOML file; else `CALLRECEIPT_POLICY`, `callreceipt.toml` or `[tool.callreceipt]`.
    ledger: A path, a PostgreSQL URL or a `Ledger`; else `CALLRECEIPT_LEDGER`, or a file in the user's state directory.
    file: Append spans here as OTLP JSON lines; else `CALLRECEIPT_FILE`.
    exporter, tracer_provider: Send spans through these, in place of the endpoint in the `OTEL_*` variables.
    meter_provider: Record metrics here; else on the global provider, or over OTLP if `OTEL_METRICS_EXPORTER` says so.
    close_timeout: Seconds that closing a call may take, beyond the longest `within` of its outcome checks.

    Configuring again first shuts the earlier configuration down.
    """
    global _chosen_ledger
    if not (isinstance(close_timeout, int | float) and close_timeout > 0):
        raise ConfigError("close_timeout= must be a number of seconds above 0")
    if not isinstance(file, str | os.PathLike | None):
        raise ConfigError("file= must be a path")
    if not isinstance(ledger, Ledger | str | os.PathLike | None):
        raise ConfigError("ledger= must be a path, a PostgreSQL URL or a Ledger")
    if not isinstance(meter_provider, MeterProvider | None):
        raise ConfigError("meter_provider= must be an OpenTelemetry MeterProvider")
    try:
        settings = _settings(policy)
    except InputError as error:
        raise ConfigError(str(error)) from None
    opened = ledger if isinstance(ledger, Ledger) else Ledger(ledger, clock=clock)
    destinations = Destinations(file or os.environ.get("CALLRECEIPT_FILE") or None, exporter, tracer_provider)
    install(Runtime(settings, opened, destinations, clock or opened.clock, close_timeout, Metrics(meter_provider)))
    _chosen_ledger = None if ledger is None else opened


def install(runtime: Runtime) -> None:
    """Put a configuration in force, in place of any earlier one."""
    global _current
    with _lock:
        shutdown()
        _current = runtime
        run_at_any_exit(shutdown)


def shutdown(timeout: float = 10) -> None:
    """Close open calls and send what is queued, within about `timeout` seconds. Also runs at exit and on SIGTERM."""
    global _current
    with _lock:
        if _current:
            _current.close(timeout)
        _current = None


def current() -> Runtime:
    """The configuration in force. The first use without `configure` reads the environment, and never raises."""
    if _current is None:
        with _lock:
            try:
                if _current is None:
                    configure(ledger=_chosen_ledger)
            except Exception as error:
                log.error("Set-up failed, so receipts are unknown and side effects are refused: %s", error)
                install(Runtime(Settings(), str(error), Destinations(environment=False), Clock(), 1))
    assert _current
    return _current


def _settings(policy: Policy | Path | None) -> Settings:
    if isinstance(policy, Policy):
        return Settings(policy)
    if policy is not None and not isinstance(policy, str | os.PathLike):
        raise InputError("policy= must be a Policy or the path of a TOML file")
    return load_settings(policy)


@lru_cache(maxsize=1024)  # so each is said once
def _warn_if_misspelt(workflow: str, known: tuple[str, ...]) -> None:
    if workflow not in known and (nearest := get_close_matches(workflow, known, n=1, cutoff=0.8)):
        log.warning("The workflow %r has no policy of its own; did you mean %r?", workflow, nearest[0])


def _raw_id(id: object) -> str | None:
    return str(id) if isinstance(id, str | int | UUID) and str(id).strip() else None


def call(
    id: str,
    *,
    workflow: str | None = None,
    policy: Policy | Path | None = None,
    tags: Mapping[str, str] | None = None,
) -> Call:
    """Start a call. Use it with `with` or `async with`, or else `activate()` and later `close()` it.

    `id` must be unique to the call, and is exported only as a pseudonym. `workflow` and `tags` are exported as
    they are: keep them to short labels such as a carrier or a region.
    """
    runtime = current()
    problems = []
    if (raw := _raw_id(id)) is None:
        problems.append("its id is empty or not a string")
    name, labels, chosen = None, dict[str, str](), runtime.settings.policy
    try:
        name = parse_labels(workflow, None)[0]
        chosen = (runtime.settings if policy is None else _settings(policy)).policy_for(name)
        labels = parse_labels(None, tags)[1]
        if name and policy is None:
            _warn_if_misspelt(name.lower(), tuple(runtime.settings.workflows))
    except InputError as error:
        problems.append(str(error))
    hub = runtime.hub
    pseudonym = hub.key.pseudonym(raw or secrets.token_hex())
    started = Call(hub, pseudonym, write_labels(pseudonym, name, labels, chosen, hub.recorder.origin))
    if problems:
        log.error("Call %s cannot be judged: %s", pseudonym, "; ".join(problems))
        started.missing()
    return started


class Joined:
    """What `join` returns: a context manager, sync or async, that gives the call."""

    def __init__(self, joined: Call, *, borrowed: bool) -> None:
        self._call, self._borrowed = joined, borrowed
        self._block: AbstractContextManager[object] = assigned(active, joined) if borrowed else joined

    def __enter__(self) -> Call:
        self._block.__enter__()
        return self._call

    def __exit__(self, *details: Any) -> None:
        self._block.__exit__(*details)

    async def __aenter__(self) -> Call:
        return self.__enter__()

    async def __aexit__(self, *details: Any) -> None:
        if self._borrowed:
            self.__exit__(*details)
        else:
            await self._call.__aexit__(*details)


def join(id: str) -> Joined:
    """Enter a call from another task, request or process, to add evidence without ending it.

    Raises ConfigError for a call that this process did not start, unless a shared ledger is configured: without
    one, each process would have its own key and could send the same effect.
    """
    runtime = current()
    if (raw := _raw_id(id)) is None:
        raise InputError("join() needs the call's id, as a string that is not empty")
    pseudonym = runtime.hub.key.pseudonym(raw)
    known, here = runtime.hub.find(pseudonym)
    if not known and not runtime.working_ledger().shared:
        raise ConfigError(
            "join() was given a call that this process did not start, and joining across processes needs a shared "
            "ledger. Set CALLRECEIPT_LEDGER to the same path or PostgreSQL URL in every process"
        )
    return Joined(here or Call(runtime.hub, pseudonym, None), borrowed=here is not None)


def entrypoint(
    *,
    id: str | Function,
    workflow: str | None = None,
    policy: Policy | Path | None = None,
    tags: Mapping[str, str] | None = None,
) -> Callable[[F], F]:
    """Run each use of a function as a call. `id` is a parameter's name, or a function of the arguments."""

    def wrap(function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("@entrypoint cannot go on a generator; use `with call(...)` inside it")
        signature = inspect.signature(function)
        read_id = selector(id, signature, "id")

        def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            raw: Any = None
            try:
                raw = read_id(bind(signature, args, kwargs))
            except Exception as error:
                log.error("@entrypoint could not read the call's id from the arguments: %s", type(error).__name__)
            return call(raw, workflow=workflow, policy=policy, tags=tags)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            async with start(args, kwargs):
                return await function(*args, **kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as block:
                started = block.enter_context(start(args, kwargs))
                result = function(*args, **kwargs)
                if not inspect.iscoroutine(result):
                    return result
                block.pop_all()  # a sync decorator around an async function: the call is yet to come
            started.deactivate()
            return _within(started, result)

        return awaiting if inspect.iscoroutinefunction(function) else blocking

    return lambda target: decorate(target, "entrypoint", wrap)


async def _within(started: Call, rest: Awaitable[Any]) -> Any:
    async with started:
        return await rest


def read_key(ledger: Path | None = None, *, create: bool = True) -> Key:
    """The key that makes pseudonyms: `CALLRECEIPT_SECRET`, or else the one kept in the ledger.

    To match calls that exist already, turn `create` off: a new ledger's key would match none of them.
    """
    if secret := os.environ.get("CALLRECEIPT_SECRET"):
        return Key(secret)
    try:
        opened = Ledger(ledger, create=create and ledger is None)
    except ConfigError as error:
        raise ConfigError(f"{error}. The key must be the agent's: give its ledger, or set CALLRECEIPT_SECRET") from None
    opened.close()
    return opened.key


Wiring.ledger = lambda: current().working_ledger()


def _before_fork() -> None:
    _lock.acquire()
    if _current and _current.ledger:
        _current.ledger.before_fork()


def _after_fork(*, child: bool) -> None:
    if _current and _current.ledger:
        _current.ledger.after_fork(child=child)
    if _current and child:
        _current.hub.after_fork()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=partial(_after_fork, child=False),
        after_in_child=partial(_after_fork, child=True),
    )
