"""The server in this process, on a clock that the tests move, with its worker's steps run by hand."""

import gzip
import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from starlette.testclient import TestClient

import otel_callreceipt as cr
from otel_callreceipt.release.sources import read_streams
from otel_callreceipt.server.app import make_app
from otel_callreceipt.server.config import Config
from otel_callreceipt.server.service import Service
from tests.providers import payloads as p
from tests.server.replica import BEARER, SECRETS, TOKEN, receipts_in, spans_in


class Server:
    def __init__(self, ledger, **options):
        Path("callreceipt.toml").write_text('[policy]\nadvisory = ["interruption"]')
        self.now, self.ledger = time.time(), ledger
        config = Config(TOKEN, SECRETS, ledger=ledger, file="out.jsonl", **options)
        self.service = Service(config, clock=lambda: self.now)
        self.http = TestClient(make_app(self.service))

    def __enter__(self):
        self.http.__enter__()
        return self

    def __exit__(self, *details):
        self.http.__exit__(*details)
        self.service.close()

    def webhook(self, provider, payload, query=""):
        body, headers = p.signed(provider, payload, SECRETS[provider], f"http://testserver/webhooks/{provider}{query}")
        assert self.http.post(f"/webhooks/{provider}{query}", content=body, headers=headers).status_code == 200

    def outcome(self, word="verified", call="call-1"):
        body = {"call_id": call, "events": [{"type": f"outcome.{word}", "name": "booked"}]}
        return self.http.post("/v1/events", json=body, headers=BEARER).json()

    def deliver(self, keep=lambda line: True):
        """Send what tools and agents have written to tools.jsonl."""
        for line in filter(keep, Path("tools.jsonl").read_bytes().splitlines()):
            headers = BEARER | {"Content-Encoding": "gzip"}
            assert self.http.post("/v1/traces", content=gzip.compress(line), headers=headers).status_code == 200

    def after(self, seconds=6):
        self.service.watch()
        self.now += seconds
        self.service.judge()
        self.service.export()
        return next(iter(receipts_in(self.lines()).values()), None)

    def lines(self, **window):
        return self.http.get("/v1/spans", headers=BEARER, params=window).content.splitlines()

    def exported(self):
        spans = spans_in(Path("out.jsonl").read_bytes().splitlines())
        return [span.attributes["callreceipt.revision"] for span in spans if span.name == "call_receipt"]

    def rows(self):
        tables = ("callreceipt_evidence", "callreceipt_calls")
        return [row for table in tables for row in self.service.store._read(f"SELECT * FROM {table}")]


@pytest.fixture(params=["sqlite", "postgres"])
def server(request):
    with Server("ledger.sqlite3" if request.param == "sqlite" else request.getfixturevalue("postgres_url")) as made:
        yield made


@cr.effect("calendar", rejects=(), receipt=lambda made: made)
def book_slot(patient):
    return "booking-SECRET"


@cr.tool
def free_slots():
    return ["SECRET"]


def use_tools(server, *tools):
    cr.configure(ledger=server.ledger, file="tools.jsonl")
    with cr.join("call-1"):
        for tool in tools:
            tool()
    cr.shutdown()


def test_late_evidence_gives_a_higher_revision_even_where_it_only_replaces_a_gap(server):
    server.webhook("vapi", p.vapi_report(tools=["free_slots"]), "?callreceipt_workflow=booking&callreceipt_tag_eu=1")
    assert server.after(1) is None
    first = server.after()
    assert (first["gate.tool_effect.status"], first["workflow"], first["tag.eu"]) == ("unknown", "booking", "1")
    use_tools(server, free_slots)
    server.deliver()
    assert server.after()["verdict"] == "false_complete"
    assert server.outcome()["known"]
    assert server.after(600)["verdict"] == "healthy"
    server.webhook("vapi", p.vapi_report(tools=["free_slots"]))  # a repeat
    server.after()
    revisions = server.exported()
    assert len(revisions) == 3 and revisions == sorted(set(revisions))
    for sources in (["out.jsonl"], ["tools.jsonl", "out.jsonl"]):
        (stream,) = read_streams(sources)
        again = cr.evaluate(stream.events, stream.policy)
        assert (again.verdict, again.revision) == ("healthy", revisions[-1])


def test_a_revision_with_fewer_events_still_wins(server):
    server.webhook("vapi", p.vapi("status-update", status="ended", endedReason="customer-ended-call"))
    assert server.after(30) is None  # its report is still to come
    first = server.after(31)
    server.webhook("vapi", p.vapi_report(turns=[800]))
    second = server.after()
    assert (first["gate.turn_timing.status"], second["gate.turn_timing.status"]) == ("unknown", "pass")
    assert second["revision"] > first["revision"]
    (stream,) = read_streams(["out.jsonl"])
    assert cr.evaluate(stream.events).response_ms == [800]


def test_a_healthy_receipt_is_not_shown_once_more_evidence_is_acknowledged(server):
    server.webhook("vapi", p.vapi_report(), "?callreceipt_run=42")
    server.outcome()
    assert server.after()["healthy"]
    server.now += 1
    server.outcome("refuted")
    assert [(span.name, span.attributes["callreceipt.run.id"]) for span in spans_in(server.lines())] == [
        ("call.started", "42")
    ]
    assert server.after()["gate.outcome.reason"] == "refuted"


def test_evidence_that_comes_while_a_call_is_being_judged_is_not_lost(server, monkeypatch):
    server.webhook("vapi", p.vapi_report())
    save = server.service.store.save
    with monkeypatch.context() as patch:
        patch.setattr(server.service.store, "save", lambda *rows: (server.outcome(), save(*rows)))
        assert server.after() is None
    assert server.after()["healthy"]


def test_a_dead_replicas_claim_comes_due_again_and_its_late_save_is_ignored(server):
    server.webhook("vapi", p.vapi_report())
    server.now += 6
    (claimed,) = server.service.store.claim_to_judge(5)
    assert server.after(1) is None
    receipt = server.after(15)
    server.service.store.save([claimed._replace(revision=99, snapshot="{}")], 5)
    assert server.after() == receipt is not None


def test_calls_that_never_end_are_closed(server):
    """Calls have stayed at `initiated`, and gone five days without a terminal webhook."""
    server.webhook("twilio", p.twilio("initiated", "CA1"))
    server.webhook("twilio", p.twilio("in-progress", "CA2"))
    assert server.after(3500) is None
    server.after(101)
    verdicts = {each["verdict"] for each in receipts_in(server.lines()).values()}
    assert verdicts == {"unreachable", "insufficient_evidence"}
    server.webhook("twilio", p.twilio("completed", "CA2", 30))
    server.after()
    assert receipts_in(server.lines())[server.service.key.pseudonym("CA2")]["terminal_status"] == "completed"


class Flaky(SpanExporter):
    answers = iter(())

    def export(self, spans):
        answer = next(self.answers, SpanExportResult.SUCCESS)
        if isinstance(answer, Exception):
            raise answer
        return answer


def test_a_receipt_is_owed_until_its_export_succeeds(server):
    Flaky.answers = iter([SpanExportResult.FAILURE, OSError("SECRET")])
    server.service.exporters.by_name = {"flaky": Flaky(), **server.service.exporters.by_name}
    server.webhook("vapi", p.vapi_report())
    for _ in range(2):
        server.after(8 * 86400)
        server.service.expire()
        assert server.service.store.backlog() == {"unjudged": 0, "unexported": 1}
    server.after(16)
    assert len(server.exported()) == 1 and not server.service.store.backlog()["unexported"]
    server.webhook("vapi", p.vapi_report("recent"))
    server.service.expire()
    assert {row[0] for row in server.rows()} == {server.service.key.pseudonym("recent")}


DIES = """
import os, sys, otel_callreceipt as cr
cr.configure(ledger=cr.Ledger(sys.argv[1], lease=0.001))
@cr.effect("calendar", rejects=())
def send_letter():
    os._exit(9)
with cr.join("call-1"):
    send_letter()
"""


def test_an_effect_whose_process_died_before_any_span_reopens_its_call(server):
    server.webhook("vapi", p.vapi_report())
    server.outcome()
    assert server.after()["healthy"]
    assert subprocess.run([sys.executable, "-c", DIES, server.ledger]).returncode == 9
    assert not receipts_in(server.lines())
    receipt = server.after()
    assert (receipt["verdict"], receipt["gate.tool_effect.reason"]) == ("uncertain_tool_effect", "unreconciled")
    server.service.ledger.resolve(server.service.ledger.entries()[0].operation_id, applied=True)
    assert server.after()["healthy"]


def test_the_ledger_and_the_spans_tell_of_one_effect_and_no_content_is_stored(server):
    use_tools(server, lambda: book_slot("SECRET"))
    server.webhook("vapi", p.vapi_report(tools=["book_slot"]))
    assert server.after()["operations.confirmed"] == 1
    server.deliver()
    server.after()
    assert len(server.exported()) == 1
    server.service.ledger.store.expire(time.time() + 1)  # the ledger forgets before the outcome is known
    server.outcome()
    receipt = server.after()
    assert (receipt["healthy"], receipt["operations.count"]) == (True, 1)
    for number in range(4):
        for provider, payload in p.mixed_call(number, random.Random(1)):
            server.webhook(provider, payload)
    server.after()
    kept = repr(server.rows()) + Path("out.jsonl").read_text()
    assert not any(word in kept for word in ("SECRET", "call-1", "request-1"))


def test_an_agents_own_call_meets_its_carriers_callbacks(server):
    cr.configure(ledger=server.ledger, file="tools.jsonl")
    with cr.call("CA1", workflow="sales") as call:
        call.connected()
        with call.user_speech():
            pass
        with call.playback():
            call.no_outcome()
    cr.shutdown()
    server.webhook("twilio", p.twilio("completed", at=time.time() - p.START / 1000, CallDuration="1"))
    server.deliver(lambda line: False)
    assert server.after()["verdict"] == "insufficient_evidence"
    server.deliver()
    receipt = server.after()
    assert (receipt["verdict"], receipt["workflow"]) == ("healthy", "sales")
    server.webhook("twilio", p.twilio(AnsweredBy="machine_start"))
    assert server.after()["verdict"] == "unreachable"
    (stream,) = read_streams(["tools.jsonl", "out.jsonl"])
    assert cr.evaluate(stream.events).answered_by == "voicemail"
    for line in Path("out.jsonl").read_bytes().splitlines():  # its own receipts, should a Collector send them back
        server.http.post("/v1/traces", content=line, headers=BEARER)
    assert not server.service.store.backlog()["unjudged"]


@pytest.mark.parametrize(("old", "new"), [('"intValue":"1"', '"intValue":"7"'), ("tool.returned", "tool.unheard-of")])
def test_lost_or_damaged_spans_leave_every_gate_unknown(server, old, new):
    use_tools(server, free_slots)
    Path("tools.jsonl").write_text(Path("tools.jsonl").read_text().replace(old, new))
    server.deliver()
    server.webhook("vapi", p.vapi_report())
    server.outcome()
    assert server.after()["gate.outcome.reason"] == "not_observed"


def test_retell_is_given_time_to_analyse_the_call(server):
    server.webhook("retell", p.retell())
    assert server.after(30) is None
    server.webhook("retell", p.retell("call_analyzed", call_analysis={"in_voicemail": True}))
    assert server.after()["verdict"] == "unreachable"


def test_windows(server):
    server.webhook("vapi", p.vapi_report())
    server.after()
    assert receipts_in(server.lines(since=p.iso(p.START), until=p.iso(p.END)))
    assert not spans_in(server.lines(until=p.iso(p.START - 1)) + server.lines(since=p.iso(server.now * 1000)))
    assert server.http.get("/v1/spans?since=yesterday", headers=BEARER).status_code == 400


def test_refused_requests_store_nothing():
    with Server("ledger.sqlite3", max_body_mib=1) as server:
        post, large = server.http.post, {"padding": "x" * 2**20}
        examples = {
            "vapi": p.vapi_report(),
            "twilio": p.twilio("busy"),
            "retell": p.retell(),
            "elevenlabs": p.elevenlabs(),
        }
        for name, payload in examples.items():
            url, secret = f"http://testserver/webhooks/{name}", SECRETS[name]
            requests = [
                (401, p.signed(name, payload, secret, url)[0], {}),
                (401, p.signed(name, payload, secret, url)[0], BEARER),
                (401, *p.signed(name, payload, "wrong", url)),
                (413, *p.signed(name, payload | large, secret, url)),
                (400, *p.signed(name, {"not": "theirs"}, secret, url)),
                *[(401, *p.signed(name, payload, secret, url, age=3600))] * (name != "twilio"),
            ]
            for status, body, headers in requests:
                assert post(url, content=body, headers=headers).status_code == status
                assert post(url, content=iter([body]), headers=headers).status_code == status  # with no length
        events = {"call_id": "c", "events": [{"type": "outcome.none"}]}
        for headers in ({}, {"Authorization": "Bearer " + SECRETS["vapi"]}, {"Authorization": TOKEN}):
            assert {post(path, json=events, headers=headers).status_code for path in ("/v1/events", "/v1/traces")} == {
                401
            }
            assert {server.http.get(path, headers=headers).status_code for path in ("/v1/spans", "/v1/status")} == {401}
        zipped = BEARER | {"Content-Encoding": "gzip"}
        assert post("/v1/traces", content=gzip.compress(b" " * 2**21), headers=zipped).status_code == 413
        for path in ("/v1/traces", "/v1/events"):
            for body in (b"", b"[" * 100_000, b"\xff", json.dumps({**events, "events": [{"type": "x"}]}).encode()):
                assert post(path, content=body, headers=BEARER).status_code == 400
            assert post(path, content=gzip.compress(b"{}")[:-4], headers=zipped).status_code == 400
        assert post("/webhooks/other", json={}).status_code == 404
        assert server.rows() == []


def test_only_known_senders_use_up_the_rate():
    with Server("ledger.sqlite3", max_rate=1) as server:
        assert {server.http.get("/v1/status").status_code for _ in range(5)} == {401}
        answers = [server.http.get("/v1/status", headers=BEARER).status_code for _ in range(20)]
        assert answers[0] == 200 and 429 in answers


@pytest.mark.parametrize("public", ["https://calls.example.com/receipts", None])
def test_twilio_behind_a_proxy(public):
    """The proxy ends TLS and changes the host, so the URL that Twilio signed is not the one that arrives."""
    with Server("ledger.sqlite3", public_url=public) as server:
        path = "/webhooks/twilio?ParentCallSid=CA0&x=a%20b"
        url = (public or "https://calls.example.com") + path
        body, headers = p.signed("twilio", p.twilio(AnsweredBy="human"), SECRETS["twilio"], url)
        forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "calls.example.com, inner"}
        assert server.http.post(path, content=body, headers=headers).status_code == (200 if public else 401)
        assert server.http.post(path, content=body, headers=headers | forwarded).status_code == 200
        assert {row[0] for row in server.rows()} == {server.service.key.pseudonym("CA0")}


def test_nothing_is_acknowledged_while_the_store_is_broken():
    with Server("ledger.sqlite3") as server:
        with sqlite3.connect("ledger.server.sqlite3") as other:
            other.executescript("DROP TABLE callreceipt_calls; DROP TABLE callreceipt_server")
        body, headers = p.signed("vapi", p.vapi_report(), SECRETS["vapi"])
        assert server.http.post("/webhooks/vapi", content=body, headers=headers).status_code == 503
        assert server.http.get("/healthz").status_code == 503
        assert server.lines() == []


def test_set_up_that_cannot_work_is_refused():
    good = Config(TOKEN, SECRETS, ledger="a.sqlite3", store="store.sqlite3")
    Service(good).close()
    for change, message in (
        ({"token": ""}, "unauthenticated"),
        ({"secrets": {"vapi": TOKEN}}, "also a provider's"),
        ({"ledger": "b.sqlite3"}, "another key"),
        ({"store": ":memory:"}, "durable"),
        ({"store": os.getcwd()}, "cannot be opened"),
        ({"retention": 60}, "--idle"),
    ):
        with pytest.raises(cr.ConfigError, match=message):
            Service(replace(good, **change))
