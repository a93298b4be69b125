"""Stores that fail, processes that die, and the person who clears up."""

import asyncio
import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

import otel_callreceipt as cr
from otel_callreceipt import runtime
from otel_callreceipt.effects import database, drivers
from otel_callreceipt.testing import FakeClock
from tests.effects.clinic import Booking, Clinic, fails
from tests.support import Postgres


def restart(location, clock=None):
    cr.configure(ledger=location, clock=clock, file="spans.jsonl", close_timeout=5)


def connection():
    return runtime.current().ledger.store.database


def fill_disk(path):
    connection().query("PRAGMA max_page_count = 1")
    with pytest.raises(cr.LedgerError):
        while True:
            connection().change("INSERT INTO callreceipt_ledger SELECT max(id) + 1, 1, '', '' FROM callreceipt_ledger")


def lock(path):
    (holder := sqlite3.connect(path, isolation_level=None, check_same_thread=False)).execute("BEGIN EXCLUSIVE")
    return holder


def damage(path):
    connection().close()
    Path(path).write_bytes(b"not a ledger" * 1000)


def replace(path):
    cr.Ledger("other.db").close()
    for suffix in ("-wal", "-shm"):
        Path(path + suffix).unlink()
    os.replace("other.db", path)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (fill_disk, "disk is full"),
        (lock, "locked"),
        (lambda path: connection().query("PRAGMA query_only = ON"), "readonly"),
        (damage, "not a database"),
        (os.remove, "No such file"),
        (replace, "replaced"),
    ],
)
async def test_a_ledger_that_cannot_be_written_sends_nothing_and_says_why(kind, fault, why, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 0.05)
    restart("ledger.db")
    book = (clinic := Clinic()).tool(kind, scope="patient")
    held = fault("ledger.db")
    with pytest.raises(cr.LedgerError, match=f"book was not sent.*{why}"):
        for number in range(20):  # a full disk may still have room within a page
            await book(str(number))
    assert len(clinic.sent) == number and (number == 0 or fault is fill_disk)
    del held


async def test_a_lost_database_connection_sends_nothing_and_recovers(postgres_server):
    with Postgres() as server:
        restart(server.url())
        book = (clinic := Clinic()).tool()
        async with cr.call("a") as call:
            await book("tue")
            server.stop()
            with pytest.raises(cr.LedgerError, match=r"not sent.*PostgreSQL.*connection"):
                await book("wed")
            server.start()
            await book("wed")
            server.stop()
            server.start()
            await book("thu")  # a connection that only went stale is replaced
        cr.shutdown()
    assert clinic.slots == ["tue", "wed", "thu"] and call.receipt.gates["tool_effect"].status == "pass"


async def test_the_event_loop_runs_on_while_a_claim_waits_for_a_lock_in_postgresql(postgres_url):
    import psycopg

    restart(postgres_url)
    book = (clinic := Clinic()).tool(scope="patient")
    with psycopg.connect(postgres_url) as holder:
        for slot in ("tue", "wed"):  # first as the statement is prepared, then as it is run
            holder.execute("LOCK TABLE callreceipt_operations")
            request = asyncio.create_task(book(slot))
            while not holder.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall():
                assert not request.done()
                await asyncio.sleep(0.001)
            holder.commit()
            await request
    assert clinic.slots == ["tue", "wed"]


async def test_a_read_only_postgresql_sends_nothing_and_says_why(postgres_url):
    restart(postgres_url)
    connection().query("SET default_transaction_read_only = on")
    with pytest.raises(cr.LedgerError, match=r"book was not sent.*read-only transaction"):
        await (clinic := Clinic()).tool(scope="patient")("tue")
    assert clinic.sent == []
    await clinic.tool(scope="patient")("tue")  # on a new connection, as after a failover


async def test_a_claim_whose_reply_was_lost_is_recognised(postgres_url, monkeypatch):
    restart(postgres_url)
    change, faults = connection()._change, ["SELECT pg_terminate_backend(pg_backend_pid())"]

    def commit_then_lose_the_connection(sql, values):
        changed = change(sql, values)
        if faults:
            connection()._query(faults.pop(), ())
        return changed

    monkeypatch.setattr(connection(), "_change", commit_then_lose_the_connection)
    await (clinic := Clinic()).tool(scope="patient", reconcile=None)("tue")
    assert clinic.slots == ["tue"]


async def test_a_ledger_that_does_not_answer_holds_up_no_async_caller(monkeypatch):
    monkeypatch.setattr(drivers, "PATIENCE", 0.2)
    restart("ledger.db")
    ledger, gate, thawed = runtime.current().ledger, threading.Event(), threading.Event()
    book = (clinic := Clinic()).tool("async", gate)
    async with cr.call("a") as call:
        sent = asyncio.create_task(book("tue"))
        await clinic.reached()
        ledger.defer(thawed.wait)
        gate.set()
        assert (await sent).slot == "tue"
        assert "no answer" in str(await fails(cr.LedgerError, book("wed")))
        thawed.set()
        monkeypatch.setattr(drivers, "PATIENCE", 60)
    assert clinic.slots == ["tue"] and call.receipt.operations == (1, 1, 0, 0)


async def test_a_ledger_that_is_only_busy_refuses_nothing(monkeypatch):
    monkeypatch.setattr(drivers, "PATIENCE", 1)
    restart(":memory:")
    for _ in range(150):
        runtime.current().ledger.defer(lambda: time.sleep(0.01))
    assert (await Clinic().tool(scope="patient")("tue")).slot == "tue"


async def test_a_timeout_that_could_not_be_written_yet_holds_up_a_reworded_request(kind, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 0.05)
    restart("ledger.db")
    clinic, holders = Clinic(), []

    def create(slot):
        holders.append(lock("ledger.db"))
        raise TimeoutError

    clinic.create = create
    book = clinic.tool(kind, scope="patient")
    await fails(TimeoutError, book("tue"))
    holders[0].close()
    await fails(cr.EffectUnknown, book("Tuesday"))
    assert len(holders) == 1


def test_any_name_and_result_survive_the_store(shared_location):
    name, result = "réserver '$1' ? %s {0}", "naïve \x00 \\ 電話"
    answers = iter([result, "sent again"])
    for _ in range(2):
        restart(shared_location)
        with cr.call("a"):
            assert cr.effect(name, rejects=(), name=name)(lambda: next(answers))() == result


def test_a_result_that_could_not_be_written_is_returned_and_written_later(monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 0.05)
    restart("ledger.db")
    holders = []

    @cr.effect("crm", rejects=(), receipt=str, scope="customer")
    def add(customer) -> str:
        holders.append(lock("ledger.db"))
        return "c1"

    assert add("ann") == "c1"
    holders[0].close()
    cr.shutdown()
    assert [(entry.state, entry.result) for entry in cr.Ledger("ledger.db").entries(settled_too=True)] == [
        ("done", '"c1"')
    ]


def test_a_lazy_write_leaves_the_next_claim_durable(shared_location):
    restart(shared_location)
    cr.effect("crm", rejects=(), scope="name")(lambda name: None)("ann")
    sql, durable = ("SHOW synchronous_commit", "on") if "://" in shared_location else ("PRAGMA synchronous", 2)
    assert runtime.current().ledger.run(lambda: connection().query(sql)) == [(durable,)]


def test_a_repeat_after_shutdown_still_meets_the_ledger_that_was_configured(location):
    restart(location)
    sent = []
    book = cr.effect("calendar", rejects=())(lambda slot: sent.append(slot))
    with cr.call("a"):
        book("tue")
        cr.shutdown()
        book("tue")
    assert sent == ["tue"]


def test_a_damaged_ledger_fails_configure_and_is_left_as_it_was():
    Path("ledger.db").write_bytes(content := b"not a ledger" * 1000)
    with pytest.raises(cr.ConfigError, match="not a database"):
        restart("ledger.db")
    assert Path("ledger.db").read_bytes() == content


def test_a_newer_format_is_refused():
    cr.Ledger("ledger.db").close()
    with closing(sqlite3.connect("ledger.db")) as raw, raw:
        raw.execute("UPDATE callreceipt_ledger SET version = 2")
    with pytest.raises(cr.ConfigError, match="format 2; upgrade"):
        restart("ledger.db")


@pytest.mark.parametrize(("first", "second"), [(None, "two"), ("one", None), ("one", "two")])
def test_another_key_fails_configure(shared_location, monkeypatch, first, second):
    monkeypatch.setenv("CALLRECEIPT_SECRET", first or "")
    restart(shared_location)
    restart(shared_location)
    monkeypatch.setenv("CALLRECEIPT_SECRET", second or "")
    with pytest.raises(cr.ConfigError, match="another key"):
        restart(shared_location)


def test_the_default_ledger_is_private_and_holds_no_arguments_ids_or_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_SECRET", "canary-secret")
    with cr.call("canary-call"):
        cr.effect("crm", rejects=(), scope="name")(lambda name: 1)("canary-name")
    files = list((tmp_path / "state/callreceipt").iterdir())
    assert files and all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)
    assert b"canary" not in b"".join(file.read_bytes() for file in files)


def test_a_password_is_never_in_an_error():
    pytest.importorskip("psycopg")
    with pytest.raises(cr.ConfigError) as caught:
        restart("postgresql://user:hunter2%zz@127.0.0.1:1/name")
    assert "hunter2" not in str(caught.value)


class Opaque:
    pass


@pytest.mark.parametrize(
    ("annotation", "result", "restored"),
    [
        (Booking, Booking(1, "tue"), True),
        (dict, {"id": [1]}, True),
        (object, Booking(1, "tue"), False),
        (Opaque, Opaque(), False),
    ],
)
def test_elsewhere_a_result_comes_from_json_or_is_never_resent(shared_location, annotation, result, restored):
    sent = []

    @cr.effect("calendar", rejects=(), receipt=bool)
    def book() -> annotation:
        sent.append(1)
        return result

    restart(shared_location)
    with cr.join("a"):
        book()
    restart(shared_location)
    with cr.join("a"):
        if restored:
            assert book() == result
        else:
            with pytest.raises(cr.AlreadyApplied, match="not available"):
                book()
    assert sent == [1]


KILLED = """
import os, sys, otel_callreceipt as cr
cr.configure(ledger=sys.argv[1], file="spans.jsonl")

@cr.effect("calendar", rejects=(), name="book")
def book(slot, note="", patient="p1"):
    print(cr.operation_id(), flush=True)
    os.kill(os.getpid(), 9)

with cr.join("a"):
    book("tue")
"""


def killed_after_sending(location):
    result = subprocess.run([sys.executable, "-c", KILLED, location], capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return result.stdout.strip()


def later(seconds):
    (clock := FakeClock()).advance(seconds)
    return clock


async def test_a_claim_whose_owner_died_is_unknown_never_free(shared_location):
    sent = killed_after_sending(shared_location)
    restart(shared_location, clock := later(12))
    connection().skew = 0
    book = (clinic := Clinic()).tool()
    async with cr.call("a") as call:
        with pytest.raises(cr.EffectUnknown):
            await book("tue")  # the lease has run out, but settle has not passed since
        clock.advance(10)
        await book("tue")
    assert clinic.sent == [sent] and call.receipt.gates["tool_effect"].status == "pass"


@pytest.mark.parametrize("scope", [None, lambda: "ann"])
async def test_a_cancellation_by_a_process_whose_clock_is_behind_still_ends_replay(shared_location, scope):
    book = (clinic := Clinic()).tool(scope=scope)
    restart(shared_location, later(5))
    with cr.join("a"):
        await book("tue")
    restart(shared_location)
    with cr.join("a"):
        cr.effect("calendar", rejects=(), receipt=str, scope=scope)(clinic.remove)("tue")
        with pytest.raises(cr.AlreadyApplied, match="undone"):
            await book("tue")


async def test_a_dead_owner_is_not_taken_for_a_caller_who_still_waits(shared_location):
    killed_after_sending(shared_location)
    cr.configure(ledger=cr.Ledger(shared_location, wait=0), file="spans.jsonl")
    with cr.join("a"):
        await fails(cr.EffectUnknown, (clinic := Clinic()).tool()("Tuesday"))
    assert clinic.sent == []


def test_a_claim_is_not_renewed_once_the_loop_that_ran_it_is_closed():
    restart("ledger.db", clock := FakeClock())
    clinic, loop, ledger = Clinic(), asyncio.new_event_loop(), runtime.current().ledger
    request = loop.create_task(clinic.tool("async", threading.Event(), scope="patient")("tue"))
    loop.run_until_complete(clinic.reached())
    request.cancel()
    loop.run_until_complete(asyncio.wait([request]))
    loop.close()
    clock.advance(11)
    ledger.run(ledger._keep_up)
    assert [entry.state for entry in ledger.entries()] == ["unknown"]


def test_a_step_in_this_machines_clock_does_not_end_a_lease_in_postgresql(postgres_url, monkeypatch):
    killed_after_sending(postgres_url)
    ledger, real = cr.Ledger(postgres_url), time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3600)
    assert [entry.state for entry in ledger.entries()] == ["running"]
    ledger.close()


def test_the_owners_receipt_shows_an_effect_that_another_process_left_unknown(shared_location):
    killed_after_sending(shared_location)
    restart(shared_location, later(12))
    connection().skew = 0
    assert cr.call("a").close().gates["tool_effect"][:2] == ("fail", "unreconciled")


async def test_evidence_that_two_processes_both_export_counts_once(shared_location, cli):
    restart(shared_location)
    book, clinic = (clinic := Clinic()).tool(), clinic
    clinic.faults = ["timeout"]
    with cr.join("a"), pytest.raises(TimeoutError):
        await book("tue")
    restart(shared_location)
    async with cr.call("a") as call:
        await book("tue")
    cr.shutdown()
    merged = json.loads(cli("replay", "--from", "otlp", "--json", "spans.jsonl").stdout)
    assert merged["gates"]["tool_effect"]["status"] == call.receipt.gates["tool_effect"].status == "pass"


def test_a_lease_is_renewed_while_its_attempt_runs(shared_location):
    cr.configure(ledger=cr.Ledger(shared_location, lease=0.04), file="spans.jsonl")
    other = cr.Ledger(shared_location)

    @cr.effect("crm", rejects=(), scope="customer")
    def slow(customer):
        first = other.entries()[0].ended
        while other.entries()[0].ended == first:
            pass
        return other.entries()[0].ended - first

    assert slow("ann") > 0


async def test_a_late_success_is_recorded_after_the_claim_was_given_up(shared_location):
    restart(shared_location)

    @cr.effect("crm", rejects=(), receipt=str, scope="customer")
    def stalled(customer) -> str:
        other = cr.Ledger(shared_location, clock=later(60))
        other.resolve(cr.operation_id(), applied=False)
        return "c1"

    stalled("ann")
    with pytest.raises(cr.AlreadyApplied) as caught:
        stalled("ann")
    assert caught.value.result == "c1"


@pytest.mark.parametrize(("answer", "sends"), [("--applied", 1), ("--absent", 2)])
async def test_a_person_lists_and_resolves_an_unknown_effect(shared_location, cli, answer, sends):
    restart(shared_location)
    book = (clinic := Clinic()).tool(reconcile=None)
    clinic.faults = ["lost"]
    async with cr.call("a") as call:
        with pytest.raises(TimeoutError):
            await book("tue")
        [row] = map(
            json.loads, cli("ledger", "list", "--json", "--call", "a", "--ledger", shared_location).stdout.splitlines()
        )
        assert (row["operation_id"], row["state"], row["action"], row["call"]) == (
            clinic.sent[0],
            "unknown",
            "book",
            call.id,
        )
        for chosen, listed in (([], True), (["--call", call.id[:6]], True), (["--call", "b"], False)):
            assert (clinic.sent[0] in cli("ledger", "list", *chosen, "--ledger", shared_location).stdout) == listed
        assert "six digits" in cli("ledger", "resolve", "op_", answer, "--ledger", shared_location).stderr
        assert cli("ledger", "resolve", clinic.sent[0], "--ledger", shared_location).returncode == 2
        assert cli("ledger", "resolve", clinic.sent[0][:12], answer, "--ledger", shared_location).returncode == 0
        again = cli("ledger", "resolve", clinic.sent[0], answer, "--ledger", shared_location)
        assert again.returncode == 2 and "settled already" in again.stderr
        if answer == "--applied":
            with pytest.raises(cr.AlreadyApplied):
                await book("tue")
        else:
            await book("tue")
    assert len(clinic.sent) == sends and call.receipt.gates["tool_effect"].status == "pass"


def test_listing_a_ledger_that_is_not_there_makes_none(cli):
    result = cli("ledger", "list", "--ledger", "typo.db")
    assert (result.returncode, os.path.exists("typo.db")) == (2, False) and "typo.db" in result.stderr


def test_no_routine_statement_does_more_work_in_a_larger_ledger():
    restart(":memory:", FakeClock())
    ledger, steps = runtime.current().ledger, []
    connection()._connection.set_progress_handler(lambda: steps.append(1), 1)
    add = cr.effect("crm", rejects=(), receipt=str, scope=lambda: "ann")(lambda name: name)

    def work(name):
        steps.clear()
        add(name), add(name)
        ledger.run(lambda: ledger.store.expire(ledger.now() - ledger.retention))
        ledger.entries(), ledger.entries(settled_too=True, call="abcdef")
        return len(steps)

    with cr.call("a"):
        small = work("first")
        for number in range(1000):
            add(str(number))
        assert work("last") < 2 * small


def test_only_settled_entries_are_removed_when_they_expire(location):
    restart(location, clock := FakeClock())
    add = cr.effect("crm", rejects=(), scope="customer")(lambda customer: 1 / customer)
    add(1)
    with pytest.raises(ZeroDivisionError):
        add(0)
    ledger = runtime.current().ledger
    clock.advance(25 * 3600)
    ledger.run(lambda: ledger.store.expire(ledger.now() - ledger.retention))
    assert [entry.state for entry in ledger.entries(settled_too=True)] == ["unknown"]
