"""Real processes: replicas on PostgreSQL, the example's tool endpoints, the Collector and the release gate."""

import http.client
import json
import random
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from starlette.testclient import TestClient

import otel_callreceipt as cr
from examples import vapi_tools
from otel_callreceipt.integrations import hosted
from otel_callreceipt.tracing.keys import Key
from otel_callreceipt.tracing.receipt_span import receipt_attributes
from tests.backends.programs import Collector, eventually
from tests.providers import payloads as p
from tests.server.replica import SECRETS, TOKEN, Replica, receipts_in
from tests.support import free_port

CALLS = 1000
HISTORY = ("revision", "source", "evidence")  # these say how often a call was judged on the way


def deliver(webhooks, choose, senders, progress=lambda: None):
    """Each is sent until it is acknowledged, and never after."""
    local = threading.local()

    def send(webhook):
        provider, payload = webhook
        while True:
            replica, path = choose(), f"/webhooks/{provider}"
            connection = vars(local).setdefault(replica.url, http.client.HTTPConnection("127.0.0.1", replica.port))
            try:
                connection.request("POST", path, *p.signed(provider, payload, SECRETS[provider], replica.url + path))
                (response := connection.getresponse()).read()
            except (OSError, http.client.HTTPException):
                connection.close()
                continue
            assert response.status == 200
            return progress()

    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send, webhooks))


def comparable(receipts):
    return {call: {k: v for k, v in receipt.items() if k not in HISTORY} for call, receipt in receipts.items()}


def test_two_replicas_with_one_killed_end_as_an_orderly_run_does(tmp_path, postgres_url):
    chance, secret = random.Random(6), {"CALLRECEIPT_SECRET": "one key for both runs"}
    calls = [p.mixed_call(number, chance) for number in range(CALLS)]
    orderly = [webhook for call in calls for webhook in call]
    with Replica(tmp_path, "--grace", "0.5", **secret) as alone:
        deliver(orderly, lambda: alone, 1)
        expected = comparable(alone.receipts())
    for call in calls:  # and the orderly run gives what the translators alone do
        (stream,) = hosted.load(call[0][0]).translate(*(payload for _, payload in call))
        receipt = expected[Key(secret["CALLRECEIPT_SECRET"]).pseudonym(stream.call_id)]
        for name, value in receipt_attributes(cr.evaluate(stream.events)).items():
            assert name.endswith("revision") or receipt[name.removeprefix("callreceipt.")] == value
    assert len(expected) == CALLS and len({receipt["verdict"] for receipt in expected.values()}) >= 3

    shuffled = orderly + chance.choices(orderly, k=len(orderly) // 3)
    chance.shuffle(shuffled)
    options, variables = ("--grace", "0.5", "--out", "out.jsonl"), {"CALLRECEIPT_LEDGER": postgres_url, **secret}
    with Replica(tmp_path, *options, **variables) as first, Replica(tmp_path, *options, **variables) as second:
        count = iter(range(len(shuffled)))

        def kill_midway():
            if next(count) == len(shuffled) // 2:
                for process in (*(parent := psutil.Process(first.process.pid)).children(), parent):
                    process.kill()

        deliver(shuffled, lambda: random.choice((first, second)), 8, kill_midway)
        assert first.process.wait() == -9
        assert comparable(second.receipts(120)) == expected
        eventually(lambda: not any(second.backlog().values()))
    whole = [line for line in Path("out.jsonl").read_bytes().splitlines() if line.endswith(b"}]}]}]}")]
    assert comparable(receipts_in(whole)) == expected

    import psycopg

    query = "SELECT call, digest FROM callreceipt_evidence"
    with psycopg.connect(postgres_url) as fleet, sqlite3.connect("ledger.server.sqlite3") as reference:
        assert set(fleet.execute(query)) == set(reference.execute(query))


def test_the_worker_is_restarted_and_does_not_outlive_its_server(tmp_path):
    with Replica(tmp_path, "--grace", "0") as replica:
        parent = psutil.Process(replica.process.pid)
        assert {each.laddr.ip for each in parent.net_connections()} == {"127.0.0.1"}

        def workers():
            return [child for child in parent.children() if "spawn_main" in " ".join(child.cmdline())]

        eventually(workers)[0].kill()
        assert replica.webhook("retell", p.retell()).status_code == 200
        assert len(replica.receipts()) == 1
        (worker,) = workers()
        parent.kill()
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_endless_headers_and_oversized_bodies_are_cut_short(tmp_path):
    with Replica(tmp_path) as replica:
        for request, status in (
            (b"POST /webhooks/vapi HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n", b"413"),
            (b"POST /webhooks/vapi HTTP/1.1\r\nHost: a\r\nX: " + b"x" * 20_000, b"4"),
        ):
            with socket.create_connection(("127.0.0.1", replica.port), timeout=30) as connection:
                connection.sendall(request)
                assert connection.recv(100).startswith(b"HTTP/1.1 " + status)
        assert replica.backlog() == {"unjudged": 0, "unexported": 0}


def test_it_does_not_start_without_a_token(cli):
    result = cli("serve", "--port", "0")
    assert result.returncode == 2 and "CALLRECEIPT_TOKEN" in result.stderr


@pytest.fixture
def environment(tmp_path, monkeypatch):
    variables = {"LEDGER": str(tmp_path / "ledger.sqlite3"), "TOKEN": TOKEN, "VAPI_SECRET": SECRETS["vapi"]}
    for name, value in variables.items():
        monkeypatch.setenv("CALLRECEIPT_" + name, value)


def ask(http, name, request_id, call="call-1", **arguments):
    message = p.vapi("tool-calls", call, toolCallList=[p.vapi_request(name, request_id, **arguments)])
    body, headers = p.signed("vapi", message, SECRETS["vapi"])
    response = http.post("/tools", content=body, headers=headers)
    (answer,) = response.json()["results"]
    assert (response.status_code, answer.pop("toolCallId"), answer.pop("name")) == (200, request_id, name)
    return answer


def test_the_example_books_once_however_often_the_model_asks(environment):
    """After a barge-in, or when a caller repeats themselves, a model sends the same request under a new id."""
    with TestClient(vapi_tools.app) as http:
        assert http.post("/tools", json=p.vapi("tool-calls")).status_code == 401
        with ThreadPoolExecutor(10) as pool:
            answers = list(pool.map(lambda n: ask(http, "book_slot", f"r{n}", slot="tue-10", patient="A"), range(10)))
        assert answers == [{"result": '{"booking":1,"slot":"tue-10"}'}] * 10
        assert ask(http, "free_slots", "r") == {"result": '["tue-11","wed-09"]'}
        assert "SlotNotFree" in ask(http, "book_slot", "r", "call-2", slot="tue-10", patient="B")["error"]
        assert "do not fit" in ask(http, "book_slot", "r", day="tue")["error"]
        assert "no such tool" in ask(http, "calendar", "r", sql="DELETE FROM bookings")["error"]
    assert len(vapi_tools.calendar("SELECT * FROM bookings")) == 1


def test_from_the_tools_through_the_collector_to_the_gate(tmp_path, environment, monkeypatch, cli):
    Path("callreceipt.toml").write_text('[policy]\nadvisory = ["interruption"]')
    backend, port = Collector("ci.yaml"), free_port()
    routes = {"BACKEND_OTLP_HTTP": backend.http, "CALLRECEIPT_SERVER": f"http://127.0.0.1:{port}"}
    fleet = Collector("fleet.yaml", CALLRECEIPT_TOKEN=TOKEN, **routes)
    with (
        backend,
        fleet,
        Replica(tmp_path, "--grace", "0.2", port=port, OTEL_EXPORTER_OTLP_ENDPOINT=fleet.http) as replica,
    ):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", fleet.grpc)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")

        def reaches(**wanted):
            def backend_has_it():
                lines = Path("calls.jsonl").read_bytes().split(b"\n")[:-1]
                return any(each.items() >= wanted.items() for each in receipts_in(lines).values())

            eventually(backend_has_it)

        with TestClient(vapi_tools.app) as http:
            ask(http, "free_slots", "request-1")
            ask(http, "book_slot", "request-2", slot="tue-10", patient="SECRET")
        replica.webhook("vapi", p.vapi_report(tools=["free_slots", "book_slot"]))
        reaches(**{"gate.tool_effect.status": "pass", "gate.outcome.reason": "pending"})
        assert cli("gate", replica.url).returncode == 3

        vapi_tools.crm_synced("call-1", found=True)
        cr.shutdown()
        reaches(verdict="healthy")
        assert cli("gate", replica.url).returncode == cli("gate", "calls.jsonl").returncode == 0

        result = cli("outcome", "call-1", "booked", "--refuted", "--server", replica.url)
        assert (result.returncode, result.stderr) == (0, "")
        reaches(verdict="false_complete")
        assert cli("gate", replica.url).returncode == cli("gate", "calls.jsonl").returncode == 1
        assert "not heard" in cli("outcome", "typo", "booked", "--refuted", "--server", replica.url).stderr
        monkeypatch.setenv("CALLRECEIPT_TOKEN", "wrong")
        assert "401" in cli("outcome", "call-1", "booked", "--verified", "--server", replica.url).stderr
    assert "SECRET" not in Path("calls.jsonl").read_text()


def test_a_recording_proves_the_interruption_gate(tmp_path, environment, cli):
    soundfile, numpy = pytest.importorskip("soundfile"), pytest.importorskip("numpy")
    from tests.audio.voices import PHRASES, REPLY, say, track

    caller = track(30, 8000, [(23, say(PHRASES[2]))])
    agent = track(30, 8000, [(21, say(REPLY)[: 8000 * 3]), (26.5, say(REPLY))])  # stops a second too late
    soundfile.write("call.wav", numpy.stack([agent, caller], axis=1), 8000)
    Path("call.json").write_text(json.dumps(p.vapi_report()))
    with Replica(tmp_path, "--grace", "0") as replica:
        replica.webhook("vapi", p.vapi_report())
        record = ("--record", "call.json", "--record-from", "vapi", "--server", replica.url)
        result = cli("replay", "call.wav", "--from", "audio", "--agent-channel", "0", *record, "--json")
        local, (served,) = json.loads(result.stdout), replica.receipts().values()
    assert (local["call_id"], local["gates"]["interruption"]["reason"]) == ("call-1", "slow_stop")
    assert local["interrupt_stop_ms"] == served["interruption.values_ms"] == [pytest.approx(1000, abs=150)]
    assert served["timing.basis"] == "audio"
