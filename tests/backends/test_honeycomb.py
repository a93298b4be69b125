import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from otel_callreceipt.release.backends import client, honeycomb
from otel_callreceipt.release.formats import downloads
from otel_callreceipt.release.sources import read_spans
from tests.backends.honeycomb import KEY, Honeycomb
from tests.backends.programs import CONFIGS
from tests.release.spans import Agent, as_csv, as_events, figures, gate, receipt, receipts, write


@pytest.fixture
def pauses(monkeypatch):
    """The client's sleeps, noted and not taken."""
    taken = []
    for module in (client, honeycomb):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": taken.append}))
    return taken


@pytest.fixture
def api(isolated, monkeypatch, pauses):
    with Honeycomb() as server:
        monkeypatch.setenv("HONEYCOMB_API_ENDPOINT", server.url)
        monkeypatch.setenv("HONEYCOMB_API_KEY", KEY)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "agent")
        server.load = lambda path: server.store(read_spans([str(path)]))
        yield server


@pytest.mark.parametrize("dataset", ["", "/agent"])
def test_honeycomb_gives_the_files_answer(api, mixed, dataset):
    api.load(mixed)
    api.load(mixed)
    assert figures(gate(api.url + dataset, "--by", "carrier")) == figures(gate(mixed, "--by", "carrier"))


def test_the_newest_call_counts_though_honeycomb_rounds_time_down(api):
    api.load(write("calls.jsonl", [receipt("old", ago=3 * 86_400), receipt("new", ago=0, outcome="fail")]))
    for options, calls in (([], 2), (["--since", "1m"], 1), (["--since", "7h"], 1), (["--since", "71h"], 1)):
        decision = gate(api.url, *options)
        assert (decision["exit_code"], decision["calls"]) == (1, calls)
    assert "only 7 days" in gate(api.url, "--since", "8d")["error"]


def test_a_full_result_is_split_and_one_that_cannot_be_never_ships(api, monkeypatch):
    monkeypatch.setattr(downloads, "FULL_PAGES", (10,))
    api.load(write("calls.jsonl", [receipt(f"call-{n}", ago=n * n * 97) for n in range(70)]))
    assert (gate(api.url)["exit_code"], gate(api.url)["calls"]) == (0, 70)
    api.load(write("calls.jsonl", receipts(25, "burst")))
    assert gate(api.url)["problems"] == {"sources": "open"}


def test_a_run_is_chosen_by_the_query(api):
    api.load(
        write("c.jsonl", receipts(3, extra={"run.id": "7"}) + receipts(2, "x", outcome="fail", extra={"run.id": "8"}))
    )
    assert [gate(api.url, "--run", run)["exit_code"] for run in (7, 8, 9)] == [0, 1, 3]


def test_a_call_without_a_receipt_or_with_later_evidence_never_ships(api):
    assert gate(api.url)["exit_code"] == 3
    with Agent("calls.jsonl") as agent:
        agent.call("a")
        agent.settle("a", "outcome.refuted")
    api.load("calls.jsonl")
    assert gate(api.url)["problems"]["min_pass_rate.outcome"] == "broken"
    api.events = [event for event in api.events if event["name"] != "call_receipt"]
    assert gate(api.url)["problems"]["receipts"] == "open"


def test_an_outcome_that_another_service_refuted_fails_in_a_dataset_and_in_a_download(api, healthy, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "back-office")
    with Agent(healthy) as agent:
        agent.settle("two", "outcome.refuted")
    api.load(healthy)
    assert gate(api.url + "/agent")["problems"]["min_pass_rate.outcome"] == "broken"

    rows = [
        row
        for row in as_events(healthy)
        if row["name"] in ("call_receipt", "call.started") or row["callreceipt.source"].startswith("join-")
    ]
    Path("download.csv").write_text(as_csv(rows))
    assert gate("download.csv")["problems"]["min_pass_rate.outcome"] == "broken"


def test_a_rate_limit_is_waited_out_but_not_for_ever(api, healthy, pauses):
    api.load(healthy)
    api.rate_limited = 2
    assert gate(api.url)["exit_code"] == 0
    assert len([pause for pause in pauses if 20 < pause <= 30]) == 2
    api.rate_limited = 100
    assert "answered 429" in gate(api.url)["error"]


def test_each_refusal_names_its_fix_and_never_the_key(api, healthy, monkeypatch):
    api.load(healthy)
    assert "dataset's name" in gate(api.url + "/nobody")["error"]
    api.failure = "the query timed out"
    assert "the query timed out" in gate(api.url)["error"]
    api.enterprise = False
    assert "Enterprise plan" in gate(api.url)["error"]
    for key in ("wrong-key", "wrong\nkey", ""):
        monkeypatch.setenv("HONEYCOMB_API_KEY", key)
        error = gate(api.url)["error"]
        assert "key" in error and "wrong" not in error


def test_a_query_that_never_completes_is_an_error(api, healthy, monkeypatch):
    api.load(healthy)
    monkeypatch.setattr(honeycomb, "_POLL_SECONDS", -1)
    assert "did not complete" in gate(api.url)["error"]


def test_which_addresses_are_honeycombs():
    assert honeycomb.serves("https://API.eu1.honeycomb.io/agent")
    assert not honeycomb.serves("https://api.honeycomb.io.example.test")
    for url in ("http://api.honeycomb.io", "https://ui.honeycomb.io/team/datasets/agent"):
        with pytest.raises(ValueError, match="DATASET"):
            honeycomb.serves(url)


def test_the_board_and_the_trigger_install_once_and_count_each_call_once(api, mixed):
    api.load(mixed)
    api.load(mixed)
    for _ in range(2):
        subprocess.run([sys.executable, CONFIGS / "honeycomb/install.py", api.url + "/agent"], check=True, timeout=60)
    (board,), (trigger,) = api.made["boards"], api.made["triggers"]
    verdicts, unhealthy, started, slowest = (
        api.run(api.made["queries"][int(panel["query_panel"]["query_id"])]) for panel in board["panels"]
    )
    assert {row["callreceipt.verdict"]: row["COUNT_DISTINCT"] for row in verdicts} == gate(mixed)["verdicts"]
    assert [row["COUNT_DISTINCT"] for row in unhealthy + started] == [1, 1, 5, 5]
    assert slowest == [{"MAX": 2000}]
    assert api.run(trigger["query"]) == [{"COUNT_DISTINCT": 2}]
    assert trigger == json.loads((CONFIGS / "honeycomb/trigger.json").read_text())
    assert trigger["frequency"] % 60 == 0 and trigger["query"]["time_range"] <= 4 * trigger["frequency"]
