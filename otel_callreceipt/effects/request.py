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
from .intent import Intent, View
from .ledger import NO_RESULT, Ledger, Live
from .lookup import Answer, Lookup, active_operation
from .witness import Witness

_UNKNOWN = (
    "An earlier {action} request may or may not have gone through, so nothing was sent this time. Do not say that it "
    "worked or that it failed. Tell the caller that it is being confirmed, and try again shortly with the same details."
)
_OTHER_DETAILS = (
    "An earlier {action} request with different details has already gone through, so nothing was sent this time. "
    "Unless it was undone, it stands: tell the caller what is in place before you change or add anything."
)
_MAYBE_UNDONE = (
    "This {action} request has already gone through once, so nothing was sent this time. It may since have been "
    "undone: check what is in place now before you tell the caller."
)
_NO_DETAILS = (
    "This {action} request has already gone through, so nothing was sent this time. Its details are not available."
)
_OLD_ANSWER = (
    "This {action} request was accepted, but that may only be the answer to an earlier one, which had other details "
    "or has since been undone: check what is in place now before you tell the caller."
)
_SHARED_NAME = "Nothing was sent: two different functions are both called {action}. Give each @effect its own name="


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
        self._witness = Witness.of(call) if call else None
        self._intent = Intent(ledger, declaration, use, self._witness)
        self._lookup = Lookup(ledger, driver, self._witness)
        self._turn = active_turn.get()
        self._deadline = time.monotonic() + ledger.wait
        self._pause = 0.002
        self._in_place: str | None = None  # an operation that this request waited for, or found at the destination
        self._undone: int | None = None  # the version of a done entry that this request proved absent
        self._resent_in_doubt = False  # the destination may answer for an undone effect, or for other arguments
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
                if self._abandoned or not (self._resent_in_doubt and step.entry.state == "done"):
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
            self.abandon()  # the ledger may only be late
            action = self._declaration.action
            raise LedgerError(f"{action} was not sent, because the ledger cannot be used: {error}") from None

    async def _check_answer(self, resent: Entry) -> Attempt | Replay:
        """After a resend in doubt, go on as a repeat of the operation that is now done."""
        self._attempt, self.sending = None, False
        message = _OLD_ANSWER.format(action=resent.action)
        try:
            return await self._next_step()
        except AlreadyApplied as error:
            refusal: EffectError = AlreadyApplied(message, error.operation_id, error.result)
        except EffectError:
            self.abandon()
            refusal = EffectUnknown(message, resent.operation_id)
        refusal.sent = True
        raise refusal

    async def _next_step(self) -> Attempt | Replay:
        while (step := await self._decide(await self._driver.ledger(self._intent.read))) is None:
            pass
        return step

    async def _decide(self, view: View) -> Attempt | Replay | None:
        """The first row that fits. None means that something has changed, so the ledger must be read again."""
        own, declaration = view.own, self._declaration
        for entry in filter(None, (own, *view.rivals)):
            live = self._ledger.live.get(entry.operation_id)
            if live and entry.call == self._intent.call and live.declaration.nature != declaration.nature:
                raise EffectError(_SHARED_NAME.format(action=entry.action))
        if own and self._ledger.is_running(own):
            self._in_place = None if own.suspect else own.operation_id
            await self._wait_for(own)
            return None
        if own and own.unsettled:
            if not declaration.dedupes:
                await self._reconcile(own)
                return None
            return await self._resend(own, view)
        if own and own.state == "done":
            meant_again = declaration.repeatable and own.delivered and not self._resent_in_doubt
            if not meant_again and own.version != self._undone:
                return await self._repeat(own, view)
        if await self._settle(view.rivals):
            return None
        self._resent_in_doubt = False
        if own and (own.state == "done" or own.unreferenced or view.stale):  # the old id may have been applied once
            own = own.renewed_as(self._intent.operation_id(own.generation + 1))
        return await self._claim(own or self._intent.first_entry(), view)

    async def _resend(self, own: Entry, view: View) -> Attempt | None:
        """Under the same id, to a destination that dedupes."""
        call = self._intent.call  # one that is new to this call waits for its unknowns, as a new request would
        if own.call != call and await self._settle([r for r in view.rivals if r.unsettled and r.call == call]):
            return None
        self._resent_in_doubt, self._in_place = view.stale or own.arguments != self._intent.arguments, None
        return await self._claim(own.but(suspect=view.stale), view)

    async def _settle(self, rivals: list[Entry]) -> bool:
        """Deal with the first rival that stands in the way. False if none does."""
        for rival in rivals:
            if self._ledger.is_running(rival):
                # Only this process's own are vouched for: another's owner may have died.
                ours = self._ledger.holds(rival) or self._result_of(rival) is not NO_RESULT
                if ours and rival.delivered and not rival.doubt:
                    continue  # its caller is still waiting, so both are meant
                await self._wait_for(rival)
            elif rival.unsettled:
                await self._reconcile(rival)
            elif await self._is_undone(rival):
                await self._driver.ledger(partial(self._set_delivered, rival, True))  # nobody needs to hear of it
            else:
                raise await self._already(rival, _OTHER_DETAILS)
            return True
        return False

    async def _is_undone(self, entry: Entry) -> bool:
        stale = await self._driver.ledger(partial(self._intent.is_stale, entry))
        return stale and (await self._ask(entry)).finding == "absent"

    async def _repeat(self, own: Entry, view: View) -> Replay | None:
        answer = await self._ask(own) if view.stale and own.operation_id != self._in_place else None
        if answer and answer.finding == "absent":
            self._undone = own.version
            return None
        if own.arguments != self._intent.arguments:
            raise await self._already(own, _OTHER_DETAILS)
        if answer and answer.finding != "in_place":
            raise await self._already(own, _MAYBE_UNDONE)
        if answer and not own.confirmed:
            await self._record(own, answer)
        result = answer.result if answer and answer.result is not NO_RESULT else self._result_of(own)
        if result is NO_RESULT:
            raise await self._already(own, _NO_DETAILS)
        await self._deliver(own)
        return Replay(result)

    async def _ask(self, entry: Entry) -> Answer:
        return await self._lookup.ask(entry, self._declaration, self._intent.operation(entry))

    async def _record(self, entry: Entry, answer: Answer) -> None:
        await self._lookup.record(entry, answer, self._declaration, self._intent.operation(entry))

    async def _wait_for(self, entry: Entry) -> None:
        if time.monotonic() >= self._deadline:
            raise self._unknown(entry)
        await self._driver.pause(self._pause)
        self._pause = min(self._pause * 1.5, 0.1)

    async def _reconcile(self, entry: Entry) -> None:
        answer = await self._ask(entry)
        if answer.finding not in ("in_place", "absent"):
            raise self._unknown(entry)
        await self._record(entry, answer)
        if answer.finding == "in_place" and entry.intent == self._intent.id:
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
        """The caller was cancelled or refused, and will not see a result."""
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
        self._ledger.write_backlog()
        if self._witness and self._witness.unsettled:
            return None
        return self._claim_now(self._intent.first_entry(), self._intent.now_ns(), unrivalled=True)

    async def _claim(self, entry: Entry, view: View) -> Attempt | None:
        return await self._driver.ledger(partial(self._claim_now, entry, view.read_ns))

    def _claim_now(self, entry: Entry, read_ns: int, *, unrivalled: bool = False) -> Attempt | None:
        if self._abandoned:
            return None
        operation = Operation(entry.operation_id, entry.action, self._use.arguments, self._use.instance)
        self._attempt = Attempt.claim(
            self._ledger, self._witness, entry, Live(self._declaration, operation), self._intent.arguments, read_ns,
            self._turn, self._driver.loop, unrivalled=unrivalled,
        )  # fmt: skip
        self._delivering = self._attempt.entry if self._attempt else None
        return self._attempt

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

    def _result_of(self, entry: Entry) -> Any:
        live = self._ledger.live.get(entry.operation_id)
        return live.result if live and live.result is not NO_RESULT else self._declaration.restore(entry.result)

    def _unknown(self, entry: Entry) -> EffectUnknown:
        if self._witness and entry.call != self._intent.call:
            self._witness.inherited.add(entry.intent)
        return EffectUnknown(_UNKNOWN.format(action=entry.action), entry.operation_id)

    async def _already(self, entry: Entry, message: str) -> AlreadyApplied:
        result = self._result_of(entry)
        await self._deliver(entry)
        return AlreadyApplied(
            message.format(action=entry.action), entry.operation_id, None if result is NO_RESULT else result
        )
