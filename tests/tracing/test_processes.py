"""How processes start, split and end."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.tracing.receivers import receiver

PRELUDE = f"""
import asyncio, multiprocessing, os, signal, sys, threading, time
sys.path.insert(0, {str(ROOT)!r})
import otel_callreceipt as cr
from tests.tracing.agents import converse
"""


def run(script, code=0):
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=100)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout


def judged(cli):
    result = cli("replay", "--from", "otlp", "--json", "spans.jsonl")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def backend(monkeypatch):
    with receiver("http/protobuf") as received:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", received.endpoint)
        yield received


def verdicts(backend):
    return sorted(receipt["callreceipt.verdict"] for receipt in backend.spans("call_receipt"))


def test_importing_starts_nothing_and_loads_no_extra(tmp_path):
    output = run("print(threading.active_count(), *{name.split('.')[0] for name in sys.modules})").split()
    assert output[0] == "1" and not list(tmp_path.iterdir())
    assert not {"click", "rich", "msgspec", "numpy", "psycopg", "grpc", "pytest", "openai"} & set(output)


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 0), ("sys.exit(3)", 3), ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM)],
)
def test_a_call_left_open_at_exit_gets_a_truthful_receipt(backend, ending, code):
    script = """
with cr.call("done") as call:
    converse(call)
converse(call := cr.call("open"))
call.expect("booked", verify=threading.Event().wait)
"""
    run(script + ending, code)
    done, left_open = sorted(backend.spans("call_receipt"), key=lambda receipt: receipt["callreceipt.verdict"])
    assert (done["callreceipt.verdict"], left_open["callreceipt.verdict"]) == ("healthy", "insufficient_evidence")
    assert left_open["callreceipt.gate.outcome.reason"] == "check_failed"
    assert "callreceipt.terminal_status" not in left_open


def test_the_applications_own_sigterm_handler_is_left_alone():
    script = "signal.signal(signal.SIGTERM, print); cr.configure(); print(signal.getsignal(signal.SIGTERM) is print)"
    assert run(script) == "True\n"


def test_a_killed_agent_leaves_a_trace_that_is_not_healthy(cli):
    script = """
cr.configure(file="spans.jsonl")
converse(call := cr.call("a"))
call.status("completed")
call.hub.recorder.flushed().result()
os.kill(os.getpid(), signal.SIGKILL)
"""
    run(script, -signal.SIGKILL)
    assert [call["verdict"] for call in judged(cli)] == ["insufficient_evidence"]


def test_a_call_that_spans_a_fork_gets_one_receipt_and_the_child_gets_its_own(backend):
    output = run("""
book = cr.effect("calendar", rejects=(), receipt=str)(lambda slot: print("sent", slot, flush=True) or slot)
with cr.call("parent") as call:
    converse(call)
    child = os.fork()
    if child:
        assert os.waitpid(child, 0)[1] == 0
    book(1)
    call.expect("booked", verify=lambda: True)
if not child:
    with cr.call("child") as call:
        converse(call, 2000)
""")
    assert output == "sent 1\n"
    assert verdicts(backend) == ["healthy", "slow_response"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_flush_and_share_one_file(backend, cli, tmp_path, monkeypatch, method):
    monkeypatch.setenv("CALLRECEIPT_FILE", "spans.jsonl")
    (tmp_path / "agent.py").write_text(f"""{PRELUDE}
def work(worker):
    for number in range(25):
        with cr.call(f"{{worker}}-{{number}}") as call:
            converse(call)

if __name__ == "__main__":
    cr.configure()
    workers = [multiprocessing.get_context({method!r}).Process(target=work, args=(n,)) for n in range(4)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
""")
    subprocess.run([sys.executable, "agent.py"], check=True, timeout=100)
    assert verdicts(backend) == [call["verdict"] for call in judged(cli)] == ["healthy"] * 100


def test_a_global_provider_set_after_configure_is_used():
    output = run("""
cr.configure()
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider(resource=Resource({"service.name": "late"}))
show = lambda span: f"{span.name} {span.resource.attributes['service.name']}\\n"
provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter(formatter=show)))
trace.set_tracer_provider(provider)
converse(cr.call("left-open"))
""")
    assert "call_receipt late" in output


def test_evidence_from_a_joined_process_meets_in_the_file(cli, monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_FILE", "spans.jsonl")
    monkeypatch.setenv("CALLRECEIPT_LEDGER", "ledger.db")
    run("with cr.call('a') as call:\n converse(call); call.expect('booked', later=True)")
    assert judged(cli)[0]["gates"]["outcome"]["reason"] == "pending"
    run("with cr.join('a') as call:\n call.expect('booked', verify=lambda: False, within=0)")
    [call] = judged(cli)
    assert (call["verdict"], call["call_id"]) == ("false_complete", cli("id", "a").stdout.strip())
