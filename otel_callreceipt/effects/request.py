"""What one request does, given what the ledger says. Written once, for sync and async tools."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..tracing.call import Call, active_turn, assigned
from .attempt import Attempt
from .declaration import Declaration, Operation, Use
from .drivers import Driver, NeverRan
from .entry import Entry, Outcome
from .errors import AlreadyApplied, EffectError, EffectUnknown, LedgerError
from .ledger import NO_RESULT, Ledger
from .lookup import Lookup, active_operation
from .witness import Witness

_UNKNOWN = (
    "An earlier {action} request may or may not have gone through, so nothing was sent this time. Do not say that it "
    "worked or that it failed. Tell the caller that it is being confirmed, and try again shortly with the same details."
)
_OTHER_DETAILS = (
    "An earlier {action} request with different details has already gone through, so nothing was sent this time. "
    "Tell the caller what is in place before you change or add anything."
)
_MAYBE_UNDONE = (
    "This {action} request has already gone through once, so nothing was sent this time. It may since have been "
    "undone: check what is in place now before you tell the caller."
)
_NO_DETAILS = (
    "This {action} request has already gone through, so nothing was sent this time. Its details are not available."
)
_OLD_ANSWER = (
    "This {action} request was accepted, but that may only be the answer to an earlier one, which may since have been "
    "undone: check what is in place now before you tell the caller."
)
_SHARED_NAME = "Nothing was sent: two different functions are both called {action}. Give each @effect its own name="


class View(NamedTuple):
    """The ledger, as one request sees it."""

    own: Entry | None
    rivals: list[Entry]
    stale: bool  # `own`, if it was applied, may since have been undone
    read_ns: int


class Replay(NamedTuple):
    result: Any


class Request:
    def __init__(
        self,
        ledger: Ledger,
        driver: Driver,
        declaration: Declaration,
        use: Use,
        call: Call | None,
        send: Callable[[], Any],
    ) -> None:
        if use.scope is None and call is None:
            raise EffectError(
                f"{declaration.action} was not sent: there is no current call, so a repeat could not be recognised. "
                "Use it inside call() or join(), or give @effect a scope= that is not empty"
            )
        self._ledger, self._driver, self._declaration, self._use, self._send = ledger, driver, declaration, use, send
        self._call_id = call.id if call else ""
        self._scope = self._call_id if use.scope is None else ledger.key.digest("scope", use.scope)
        self._intent = ledger.key.digest("intent", self._scope, declaration.tool, use.key)
        self._arguments = ledger.key.digest("arguments", use.everything)
        self._witness = Witness.of(call) if call else None
        self._lookup = Lookup(ledger, driver, self._witness)
        self._turn = active_turn.get()
        self._deadline = time.monotonic() + ledger.wait
        self._pause = 0.002
        self._in_place: str | None = None  # an operation that this request waited for, or found at the destination
        self._undone: int | None = None  # the version of a done entry that this request proved absent
        self._resent_stale = False  # then the destination may have answered from its memory of an undone effect
        self._attempt: Attempt | None = None
        self._delivering: Entry | None = None  # whose result counts as delivered only if this request's caller gets it
        self.sending = self._abandoned = False
        if self._witness:
            self._witness.requests.add(self)  # now, so that a call which closes before `run` starts still waits

    async def run(self) -> Any:
        try:
            step = await self._first_step()
            while isinstance(step, Attempt):
                result = await self._run_attempt(step)
                if self._abandoned or not (self._resent_stale and step.entry.state == "done"):
                    return result
                step = await self._check_answer(step.entry)
            return step.result
        finally:
            self.leave()

    def leave(self) -> None:
        if self._witness:
            self._witness.requests.discard(self)

    async def _first_step(self) -> Attempt | Replay:
        try:
            return await self._driver.ledger(self._claim_if_alone) or await self._next_step()
        except LedgerError as error:
            action = self._declaration.action
            raise LedgerError(f"{action} was not sent, because the ledger cannot be used: {error}") from None

    async def _check_answer(self, resent: Entry) -> Attempt | Replay:
        """After a stale resend, go on as a repeat of the operation that is now done."""
        self._attempt, self.sending = None, False
        message = _OLD_ANSWER.format(action=resent.action)
        try:
            return await self._next_step()
        except AlreadyApplied as error:
            refusal: EffectError = AlreadyApplied(message, error.operation_id, error.result)
        except EffectError:
            refusal = EffectUnknown(message, resent.operation_id)
        refusal.sent = True
        raise refusal

    async def _next_step(self) -> Attempt | Replay:
        while (step := await self._decide(await self._driver.ledger(self._read))) is None:
            pass
        return step

    async def _decide(self, view: View) -> Attempt | Replay | None:
        """The first row that fits. None means that something has changed, so the ledger must be read again."""
        own, declaration = view.own, self._declaration
        for entry in filter(None, (own, *view.rivals)):
            live = self._ledger.live.get(entry.operation_id)
            if live and entry.call == self._call_id and live.declaration.nature != declaration.nature:
                raise EffectError(_SHARED_NAME.format(action=entry.action))
        if own and self._ledger.is_running(own):
            self._in_place = own.operation_id
            await self._wait_for(own)
            return None
        if own and own.unsettled:
            if not declaration.dedupes:
                await self._reconcile(own)
                return None
            new_here = own.call != self._call_id  # then it waits for this call's unknowns, as a new request would
            if new_here and await self._settle([r for r in view.rivals if r.unsettled and r.call == self._call_id]):
                return None
            self._resent_stale, self._in_place = view.stale, None
            return await self._claim(own, view)
        if own and own.state == "done":
            meant_again = declaration.repeatable and own.delivered and not self._resent_stale
            if not meant_again and own.version != self._undone:
                return await self._repeat(own, view)
        if await self._settle(view.rivals):
            return None
        self._resent_stale = False
        if own and (own.state == "done" or own.unreferenced or view.stale):  # the old id may have been applied once
            own = own.renewed_as(self._operation_id(own.generation + 1))
        return await self._claim(own or self._first_entry(), view)

    async def _settle(self, rivals: list[Entry]) -> bool:
        """Deal with the first rival that stands in the way. False if none does."""
        for rival in rivals:
            if self._ledger.is_running(rival):
                if rival.delivered and not rival.doubt:
                    continue  # its caller is still waiting, so both are meant
                await self._wait_for(rival)
            elif rival.unsettled:
                await self._reconcile(rival)
            else:
                raise await self._already(rival, _OTHER_DETAILS)
            return True
        return False

    async def _repeat(self, own: Entry, view: View) -> Replay | None:
        if own.arguments != self._arguments:
            raise await self._already(own, _OTHER_DETAILS)
        if view.stale and own.operation_id != self._in_place:
            operation = self._operation(own)
            answer = await self._lookup.ask(own, self._declaration, operation)
            if answer.finding == "absent":
                self._undone = own.version
                return None
            if answer.finding != "in_place":
                raise await self._already(own, _MAYBE_UNDONE)
            if not own.confirmed:
                await self._lookup.record(own, answer, self._declaration, operation)
            if answer.result is not NO_RESULT:
                await self._deliver(own)
                return Replay(answer.result)
        if (result := self._result_of(own)) is NO_RESULT:
            raise await self._already(own, _NO_DETAILS)
        await self._deliver(own)
        return Replay(result)

    async def _wait_for(self, entry: Entry) -> None:
        if time.monotonic() >= self._deadline:
            raise self._unknown(entry)
        await self._driver.pause(self._pause)
        self._pause = min(self._pause * 1.5, 0.1)

    async def _reconcile(self, entry: Entry) -> None:
        operation = self._operation(entry)
        answer = await self._lookup.ask(entry, self._declaration, operation)
        if answer.finding not in ("in_place", "absent"):
            raise self._unknown(entry)
        await self._lookup.record(entry, answer, self._declaration, operation)
        if answer.finding == "in_place" and entry.intent == self._intent:
            self._in_place = entry.operation_id

    async def _run_attempt(self, attempt: Attempt) -> Any:
        self.sending = True
        try:
            with assigned(active_operation, attempt.entry.operation_id):
                result = await self._driver.finish(self._send())
        except BaseException as error:
            outcome = Outcome("rejected") if isinstance(error, NeverRan) else self._declaration.outcome(None, error)
            await self._end(partial(attempt.end, outcome, error_type=type(error).__qualname__), error)
            raise
        await self._end(partial(attempt.end, self._declaration.outcome(result, None), result), None)
        return result

    async def _end(self, job: Callable[[], None], error: BaseException | None) -> None:
        """The tool has run, so its caller gets its own result or exception whatever happens to the ledger."""
        if error is None or isinstance(error, Exception):
            try:
                return await self._driver.ledger(job)
            except LedgerError:
                pass
        self._ledger.defer(job)  # also when cancelled or exiting, where there is no time to wait
        return None

    def abandon(self) -> None:
        """The caller was cancelled, and will not see the result."""
        self._abandoned = True
        self._ledger.defer(self._take_back)

    def _take_back(self) -> None:
        if self._attempt and not self.sending:
            self._attempt.end(Outcome("rejected"))
        elif self._delivering:
            self._set_delivered(self._delivering, False)

    # Reading and writing the ledger.

    def _claim_if_alone(self) -> Attempt | None:
        """The usual request, in one statement: nothing is known of it, and nothing at its destination is open."""
        if self._witness and self._witness.unsettled:
            return None
        return self._claim_now(self._first_entry(), self._now_ns(), unrivalled=True)

    async def _claim(self, entry: Entry, view: View) -> Attempt | None:
        return await self._driver.ledger(partial(self._claim_now, entry, view.read_ns))

    def _claim_now(self, entry: Entry, read_ns: int, *, unrivalled: bool = False) -> Attempt | None:
        operation = Operation(entry.operation_id, entry.action, self._use.arguments, self._use.instance)
        self._attempt = Attempt.claim(
            self._ledger, self._witness, entry, self._declaration, operation, self._arguments, read_ns, self._turn,
            unrivalled=unrivalled,
        )  # fmt: skip
        self._delivering = self._attempt.entry if self._attempt else None
        return self._attempt

    def _read(self) -> View:
        ledger, store, read_ns = self._ledger, self._ledger.store, self._now_ns()
        expiry = ledger.now() - ledger.retention

        def kept(entry: Entry | None) -> bool:
            return entry is not None and (
                entry.unsettled or entry.ended >= expiry or not store.expire(expiry, entry.intent)
            )

        own = store.get(self._intent)
        own = own if kept(own) else None
        near = store.neighbours(self._declaration.destination, self._scope, self._call_id, ledger.order())
        ledger.order(max((entry.touched for entry in near), default=0))  # another process's clock may be ahead
        found = (e for e in near if e.tool == self._declaration.tool and e.blocks and e.intent != self._intent)
        rivals = sorted(filter(kept, found), key=lambda entry: entry.sent)
        if witness := self._witness:
            others = witness.unsettled - {self._intent, *(entry.intent for entry in near)}
            for entry in filter(None, (own, *near, *map(store.get, others))):
                witness.read(entry)
        stale = False
        if own and own.state == "done":
            stale = not own.call or own.call != self._call_id or store.touched_since(own)
        elif own and self._declaration.dedupes:
            stale = store.touched_since(own, by_another_tool=True)
        return View(own, rivals, stale, read_ns)

    async def _deliver(self, entry: Entry) -> None:
        def job() -> None:
            self._delivering = entry
            self._set_delivered(entry, True)

        if not entry.delivered:
            await self._driver.ledger(job)
        if self._witness:
            self._witness.replayed(entry)

    def _set_delivered(self, entry: Entry, delivered: bool) -> None:
        """Unless the intent has since moved on to another operation."""
        same = entry.operation_id
        self._ledger.update(entry, lambda now: now.but(delivered=delivered) if now.operation_id == same else now)

    # Naming things.

    def _now_ns(self) -> int:
        return self._witness.call.next_ns() if self._witness else 0

    def _first_entry(self) -> Entry:
        # Generations start from the current retention period, so an id is never used again after its entry expires.
        period = int(self._ledger.now() // self._ledger.retention * self._ledger.retention)
        generation, tool = period * 1_000_000, self._declaration
        identity = self._intent, self._scope, tool.tool, tool.action, tool.destination
        return Entry(*identity, generation, self._operation_id(generation))

    def _operation_id(self, generation: int) -> str:
        return "op_" + self._ledger.key.digest("operation", self._intent, generation)

    def _operation(self, entry: Entry) -> Operation:
        live = self._ledger.live.get(entry.operation_id)
        if live and live.operation.arguments is not None:
            return live.operation
        arguments = None
        if entry.intent == self._intent and entry.arguments == self._arguments:
            arguments = self._use.arguments
        elif entry.intent == self._intent and self._declaration.key_names:
            arguments = {name: self._use.arguments.get(name) for name in self._declaration.key_names}
        return Operation(entry.operation_id, entry.action, arguments, self._use.instance)

    def _result_of(self, entry: Entry) -> Any:
        live = self._ledger.live.get(entry.operation_id)
        return live.result if live and live.result is not NO_RESULT else self._declaration.restore(entry.result)

    def _unknown(self, entry: Entry) -> EffectUnknown:
        if self._witness and entry.call != self._call_id:
            self._witness.inherited.add(entry.intent)
        return EffectUnknown(_UNKNOWN.format(action=entry.action), entry.operation_id)

    async def _already(self, entry: Entry, message: str) -> AlreadyApplied:
        result = self._result_of(entry)
        await self._deliver(entry)
        return AlreadyApplied(
            message.format(action=entry.action), entry.operation_id, None if result is NO_RESULT else result
        )
