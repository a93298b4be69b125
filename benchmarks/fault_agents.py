"""The same booking tool under each kind of protection, for benchmarks/faults.py."""

import asyncio
import json
import os
import urllib.request

import otel_callreceipt as cr
from benchmarks.common import launch_dbos

SETTLE = 2  # the destination drops a request that it cannot commit this soon after it was sent
GIVEN = {
    "callreceipt": f"a lookup by operation id, settle={SETTLE}, a 3 s lease; no idempotency key at the destination",
    "naive": "nothing: the agent asks again",
    "powertools": "Redis, keyed on the call and the arguments, default expiry; no lookup",
    "dbos": "PostgreSQL, a workflow id from the call and the arguments, step retries on; no lookup",
}


def post(url, timeout, **body):
    request = urllib.request.Request(url, json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout) as reply:
        return json.load(reply)


def callreceipt(send, find, store, name):
    cr.configure(ledger=cr.Ledger(store, lease=3), file=os.devnull)

    @cr.effect(
        "calendar", rejects=(), receipt=lambda booking: booking["id"], reconcile=lambda op: find(op.id), settle=SETTLE
    )
    async def book(caller, slot) -> dict:
        return await asyncio.to_thread(send, caller, slot, cr.operation_id())

    async def ask(caller, slot):
        async with cr.join(caller):
            try:
                return await book(caller, slot)
            except cr.AlreadyApplied as earlier:
                return earlier.result

    return ask


def naive(send, find, store, name):
    return lambda caller, slot: asyncio.to_thread(send, caller, slot, "")


def powertools(send, find, store, name):
    import warnings

    from aws_lambda_powertools.utilities.idempotency import idempotent_function
    from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

    warnings.simplefilter("ignore")  # that this is no Lambda

    @idempotent_function(
        data_keyword_argument="request",
        persistence_store=CachePersistenceLayer(host="127.0.0.1", port=int(store), ssl=False),
    )
    def book(request):
        return send(*request, "")

    return lambda caller, slot: asyncio.to_thread(book, request=[caller, slot])


def dbos(send, find, store, name):
    from dbos import DBOS, SetWorkflowID

    @DBOS.step(retries_allowed=True, interval_seconds=0.05)
    async def step(caller, slot):
        return await asyncio.to_thread(send, caller, slot, "")

    @DBOS.workflow()
    async def book(caller, slot):
        return await step(caller, slot)

    launch_dbos(store, name)

    async def ask(caller, slot):
        with SetWorkflowID(f"{caller}/{slot}"):
            handle = await DBOS.start_workflow_async(book, caller, slot)
        return await handle.get_result()

    return ask
