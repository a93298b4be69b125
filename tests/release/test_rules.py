import json
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from otel_callreceipt.release.gate import Question, run_gate
from tests.release.spans import Agent, gate, load, receipt, receipts, rule, run, write


def test_a_broken_rule_names_its_call_reason_measurement_limit_and_trace(cli):
    with Agent("calls.jsonl") as agent:
        agent.call("good")
        slow = agent.call("slow", reply=2)
    result = cli("gate", "calls.jsonl")
    assert result.returncode == 1
    expected = f"call {slow.id}: the reply came late: 2000 ms, limit 1200 ms (turn 1); trace {slow.trace.trace_id:032x}"
    assert expected in result.stdout
    assert result.stdout.endswith("BLOCKED: 2 calls, 1 rule broken\n")


def test_healthy_calls_ship(healthy):
    decision = gate(healthy)
    assert (decision["result"], decision["calls"], decision["problems"]) == ("ship", 3, {})


@pytest.mark.parametrize(
    ("passes", "failures", "unknowns", "code"),
    [(9, 1, 0, 0), (9, 0, 1, 0), (8, 0, 2, 3), (8, 1, 1, 3), (8, 2, 0, 1), (7, 2, 1, 1)],
)
def test_unknowns_leave_a_rule_open_only_if_they_could_save_it(passes, failures, unknowns, code):
    spans = receipts(passes) + receipts(failures, "f", outcome="fail") + receipts(unknowns, "u", outcome="unknown")
    spans += receipts(50, "s", outcome="skipped")
    assert gate(write("calls.jsonl", spans), release="min_pass_rate = { outcome = 0.9 }")["exit_code"] == code


def test_a_broken_rule_outranks_missing_evidence():
    path = write("calls.jsonl", [receipt("a", outcome="fail"), receipt("b", tool_effect="unknown")])
    assert gate(path, "--expect-calls", 5)["exit_code"] == 1


@pytest.mark.parametrize(("calls", "code", "more"), [(20, 3, 53), (72, 3, 1), (73, 0, None)])
def test_confidence_says_how_many_more_calls_would_settle_it(calls, code, more):
    decision = gate(write("c.jsonl", receipts(calls)), release="confidence = 0.95\nmin_pass_rate = { outcome = 0.95 }")
    assert (decision["exit_code"], rule(decision, "min_pass_rate.outcome")["more_calls"]) == (code, more)


def test_advisory_gates_block_only_when_a_rate_is_asked_for():
    Path("agent.toml").write_text('[policy]\nadvisory = ["turn_timing"]')
    with Agent("calls.jsonl") as agent:
        agent.call("slow", reply=2, policy="agent.toml")
    assert gate("calls.jsonl")["exit_code"] == 0
    assert gate("calls.jsonl", release="min_pass_rate = { turn_timing = 0.5 }")["exit_code"] == 1
    with Agent("calls.jsonl") as agent:
        agent.call("strict", reply=2)
    assert rule(gate("calls.jsonl", release=""), "min_pass_rate.turn_timing")["call_count"] == 1


@pytest.mark.parametrize(
    ("extra", "problems"),
    [
        ({"verdict": "call_failed", "terminal_status": "failed"}, {"min_pass_rate.terminal": "broken"}),
        ({"verdict": "insufficient_evidence", "terminal_status": None}, {"min_pass_rate.terminal": "open"}),
        ({"verdict": "insufficient_evidence"}, {"min_pass_rate.terminal": "open"}),
        ({"gate.outcome.status": None}, {"min_pass_rate.outcome": "open"}),
        ({"gate.outcome.status": "fail"}, {"min_pass_rate.outcome": "broken"}),
        ({"verdict": "false_complete", "gate.outcome.status": None}, {"min_pass_rate.outcome": "broken"}),
        ({"final": False}, {"pending": "open"}),
        ({"gate.turn_timing.status": "skipped"}, {"exercised.turn_timing": "open"}),
    ],
)
def test_no_doubtful_receipt_ships(extra, problems):
    assert gate(write("calls.jsonl", [receipt("a", extra=extra)]))["problems"] == problems


@pytest.mark.parametrize(
    "extra",
    [
        {"schema_version": 2},
        {"schema_version": None},
        {"verdict": "fine"},
        {"verdict": "false_complete"},
        {"gate.outcome.status": "ok"},
        {"call.id": None},
        {"revision": "many"},
        {"response.values_ms": "[500, 6"},
        {"response.values_ms": ["NaN"]},
        {"policy": '{"advisory": ['},
        {"workflow": ["a", "b"]},
    ],
)
def test_a_damaged_receipt_is_refused(extra):
    decision = gate(write("calls.jsonl", [receipt("good"), receipt("a", extra=extra)]))
    assert decision["exit_code"] == 2 and decision["error"].startswith("calls.jsonl: ")


def test_a_limit_on_p95_is_over_all_turns_and_passes_at_equality():
    path = write("calls.jsonl", [receipt("a", response=[100] * 18), receipt("b", response=[900.5, 5000])])
    assert gate(path, release="max_response_p95_ms = 900.5")["exit_code"] == 0
    broken = rule(gate(path, release="max_response_p95_ms = 900"), "max_response_p95_ms")
    assert (broken["state"], [(c["call_id"], c["measured_ms"]) for c in broken["calls"]]) == ("broken", [("b", 5000)])


@pytest.mark.parametrize(
    "release",
    [
        "max_interrupt_stop_p95_ms = 800",
        'exercised = ["interruption"]',
        "min_pass_rate = { interruption = 0.9 }",
        "min_calls = 4",
    ],
)
def test_a_rule_with_nothing_to_measure_is_open(healthy, release):
    assert gate(healthy, release=release)["exit_code"] == 3


def test_a_list_of_times_that_was_trimmed_proves_no_percentile():
    path = write("calls.jsonl", [receipt("a", extra={"response.count": 9})])
    assert gate(path, release="max_response_p95_ms = 900")["problems"] == {"max_response_p95_ms": "open"}


@pytest.mark.parametrize(
    ("release", "message"),
    [
        ("min_call = 3", "did you mean 'min_calls'"),
        ("min_calls = 0", "min_calls"),
        ("min_pass_rate = { outcom = 0.9 }", "did you mean 'outcome'"),
        ("min_pass_rate = { outcome = 90 }", "less than or equal to 1"),
        ("min_pass_rate = { outcome = nan }", "min_pass_rate.outcome"),
        ("confidence = 95", "confidence"),
    ],
)
def test_a_mistake_in_the_rules_is_named(healthy, release, message):
    assert message in gate(healthy, release=release)["error"]


def test_groups_expose_what_the_total_hides():
    spans = receipts(18, extra={"tag.carrier": "big"}) + receipts(
        2, "s", outcome="fail", extra={"tag.carrier": "small"}
    )
    path = write("calls.jsonl", spans)
    assert gate(path, release="min_pass_rate = { outcome = 0.9 }")["exit_code"] == 0
    assert gate(path, "--by", "carrier")["problems"] == {"min_pass_rate.outcome carrier=small": "broken"}
    assert gate(path, "--by", "carier")["problems"] == {"by": "open"}


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        (["--workflow", "Booking"], 3),
        (["--tag", "carrier=Acme, Inc."], 2),
        (["--workflow", "support", "--tag", "carrier=Acme, Inc."], 1),
        (["--since", "2h"], 5),
        (["--since", "30m"], 0),
        (["--since", "2020-01-31T09:00:00Z"], 5),
        (["--service", "other"], 0),
        (["--run", "7"], 0),
    ],
)
def test_selection(mixed, options, calls):
    decision = gate(mixed, *options)
    assert decision["calls"] == calls and (calls or decision["exit_code"] == 3)


@pytest.mark.parametrize(
    "options", [["--run", ""], ["--since", "01/02/2027"], ["--tag", "x"], ["--wait", "soon"], ["--baseline-run", "1"]]
)
def test_bad_options_exit_2(healthy, options):
    assert run(healthy, *options).exit_code == 2


@pytest.mark.parametrize(
    "text", ["one\ntwo\n", '\ufeffCall ID\r\n one \r\n\r\n# note\r\n"two",,\r\none', "id;\none;\ntwo;"]
)
def test_with_a_manifest_only_its_calls_count(mixed, monkeypatch, text):
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.db")
    Path("ids.txt").write_bytes(text.encode())
    decision = gate(mixed, "--calls", "ids.txt")
    assert (decision["exit_code"], decision["calls"]) == (0, 2)


def test_each_listed_call_needs_a_receipt(healthy, monkeypatch):
    Path("ids.txt").write_text("one\nnever-placed\n")
    assert "the one that the agent used" in rule(gate(healthy, "--calls", "ids.txt"), "calls")["message"]
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.db")
    decision = gate(healthy, "--calls", "ids.txt")
    assert (decision["exit_code"], rule(decision, "calls")["call_count"]) == (3, 1)
    assert "never-placed" not in json.dumps(decision)


def test_waiting_reads_on_until_the_file_exists_and_the_calls_are_in():
    spans = [receipt("bad", outcome="fail"), *receipts(9)]

    def deliver():
        for count in (1, 10):  # the first alone would break the rule
            time.sleep(0.4)
            Path(write("part", spans[:count])).replace("calls.jsonl")

    (thread := threading.Thread(target=deliver)).start()
    decision = gate("calls.jsonl", "--expect-calls", 10, "--wait", "1m", release="min_pass_rate = { outcome = 0.9 }")
    thread.join()
    assert (decision["exit_code"], decision["calls"]) == (0, 10)


def test_waiting_ends_at_its_deadline(healthy):
    assert gate(healthy, "--expect-calls", 4, "--wait", "300ms")["exit_code"] == 3
    assert gate("absent.jsonl", "--wait", "300ms")["exit_code"] == 2
    assert gate("-", "--wait", "1s")["exit_code"] == 2


@pytest.mark.parametrize(("outcome", "code"), [("pass", 0), ("fail", 1), ("unheard of", 2), ("unknown", 3)])
def test_no_output_is_greener_than_the_exit_code(outcome, code):
    options = ["--junit", "out/gate.xml", "--markdown", "out/gate.md"]
    assert run(write("calls.jsonl", receipts(1)), *options).exit_code == 0
    assert gate(write("calls.jsonl", receipts(1, outcome=outcome)), *options)["exit_code"] == code
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (code == 1, code > 1)
    assert (len(suite.findall("*/failure")), len(suite.findall("*/error"))) == (code == 1, code > 1)
    assert Path("out/gate.md").read_text().startswith("## SHIP") == (code == 0)


def test_labels_stay_text_in_every_output():
    label = "<img src=x> [a](http://b.test) **c** | `d`\x1b[2J\n## SHIP"
    path = write("calls.jsonl", [receipt(label, outcome="fail", extra={"workflow": label})])
    result = run(path, "--by", "workflow", "--junit", "gate.xml", "--markdown", "gate.md")
    assert "\\x1b[2J" in result.stdout and "\n## SHIP" not in result.stdout
    assert any("<img src=x>" in case.get("name") for case in ElementTree.parse("gate.xml").iter("testcase"))
    html = MarkdownIt().enable("table").render(Path("gate.md").read_text())
    assert "&lt;img src=x&gt; [a](http://b.test) **c** | `d`" in html
    assert html.count("<h2>") == 1 and not any(tag in html for tag in ("<img", "<a ", "<code"))


def test_an_output_never_replaces_an_input(healthy):
    before = healthy.read_bytes()
    assert run(healthy, "--junit", healthy).exit_code == 2
    assert healthy.read_bytes() == before


def test_a_quality_score_can_block_but_never_lift(mixed, monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.db")

    def scored(score, *ids):
        rows = [f"{call_id},truthfulness,{score},{time.strftime('%Y-%m-%d')}" for call_id in ids]
        Path("scores.csv").write_text("\n".join(["call_id,metric,score,evaluated_at", *rows]))
        Path("ids.txt").write_text("\n".join({"one", *ids}))
        options = ["--calls", "ids.txt", "--scores", "scores.csv"]
        return gate(mixed, *options, release="min_quality = { truthfulness = 4 }")["problems"]

    assert scored(5, "one", "two") == {}
    assert scored(3, "one", "two") == {"min_quality.truthfulness": "broken"}
    assert scored(5, "two") == {"min_quality.truthfulness": "open"}
    assert scored(5, "one", "lost") == {"min_pass_rate.outcome": "broken"}
    assert gate(mixed, "--scores", "scores.csv", release="")["exit_code"] == 2


@pytest.mark.parametrize("mistake", [["--run", ""], ["--by", ""], ["--baseline", ""], ["--expect-calls", "x"]])
def test_a_mistake_in_the_options_leaves_no_green_report(healthy, mistake):
    reports = ["--junit", "gate.xml", "--markdown", "gate.md"]
    assert run(healthy, *reports).exit_code == 0
    result = run(healthy, *mistake, *reports)
    assert result.exit_code == 2 and mistake[0] in result.stderr
    assert ElementTree.parse("gate.xml").getroot().get("errors") == "1"
    assert Path("gate.md").read_text().startswith("## ERROR")


@pytest.mark.parametrize("source", ["healthy.jsonl", ".", "*.jsonl"])
def test_a_report_never_replaces_a_source(healthy, source):
    spans = healthy.read_bytes()
    assert run(source, "--junit", healthy).exit_code == 2
    assert healthy.read_bytes() == spans


def test_calls_of_several_runs_or_of_another_policy_are_pointed_out(healthy):
    path = write("calls.jsonl", [receipt(run_id, extra={"run.id": run_id}) for run_id in "12"])
    assert ["2 runs" in note for note in gate(path)["notes"]] == [True]
    Path("strict.toml").write_text("[policy]\nmax_first_response_ms = 100")
    assert ["replay" in note for note in gate(healthy, "--policy", "strict.toml")["notes"]] == [True]
    Path("strict.toml").write_text("[release]\nmin_calls = 2")
    assert gate(healthy, "--policy", "strict.toml")["notes"] == []


def test_waiting_goes_on_until_the_details_of_a_settled_call_arrive():
    with Agent("all.jsonl") as agent:
        agent.call("a")
        agent.settle("a", "outcome.verified")
    early = [span for span in load("all.jsonl") if span["name"] != "user_speech"]
    question = Question([write("calls.jsonl", early + receipts(1))])
    assert run_gate(question).exit_code == 3
    assert run_gate(question, wait=60, on_wait=lambda _: write("calls.jsonl", load("all.jsonl"))).exit_code == 0


def test_one_rate_for_all_gates_is_refused_with_an_example(healthy):
    assert "such as { turn_timing = 0.9 }" in gate(healthy, release="min_pass_rate = 0.9")["error"]
