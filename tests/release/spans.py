"""Calls recorded by the real SDK, receipts made by hand, and the same spans in every form that `gate` reads."""

import csv
import io
import json
import time
from datetime import UTC, datetime
from pathlib import Path

from click.testing import CliRunner
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import otel_callreceipt as cr
from otel_callreceipt.cli import main
from otel_callreceipt.core.events import GATES
from otel_callreceipt.release.sources import read_spans
from otel_callreceipt.tracing.clock import FakeClock
from otel_callreceipt.tracing.otlp_file import _attributes

VERDICTS = ("unreachable", "slow_response", "barge_in_failed", "uncertain_tool_effect", "false_complete")


def run(*arguments):
    return CliRunner().invoke(main, ["gate", *map(str, arguments)], catch_exceptions=False)


def gate(*arguments, release=None):
    """What `--json` prints, with `problems`: the state of each rule that does not hold."""
    if release is not None:
        Path("callreceipt.toml").write_text(f"[release]\n{release}\n")
    result = run(*arguments, "--json")
    decision = json.loads(result.stdout)
    assert decision["exit_code"] == result.exit_code
    rules = [rule for rule in decision.get("rules", ()) if rule["state"] != "holds"]
    decision["problems"] = {" ".join(filter(None, (rule["rule"], rule["group"]))): rule["state"] for rule in rules}
    return decision


def rule(decision, name):
    return next(each for each in decision["rules"] if each["rule"] == name)


def figures(decision):
    """All that must be the same, whatever form the spans came in."""
    rules = [each | {"calls": sorted(each["calls"], key=str)} for each in decision["rules"]]
    return decision | {"notes": None, "rules": rules}


class Agent:
    """The SDK on a fake clock that starts an hour ago."""

    def __init__(self, file=None):
        self.clock = FakeClock()
        self.clock.advance(-3600)
        cr.configure(file=file, ledger="ledger.db", clock=self.clock)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        cr.shutdown(60)

    def call(self, call_id, reply=0.5, booked=True, **options):
        """`booked=None` leaves the outcome pending."""
        with cr.call(call_id, **options) as call:
            call.connected(answered_by="human")
            with call.user_speech():
                self.clock.advance(1)
            self.clock.advance(reply)
            with call.playback():
                self.clock.advance(1)
            call.expect("booked", **({"later": True} if booked is None else {"verify": lambda: booked, "within": 0}))
        self.clock.advance(0.5)
        return call

    def settle(self, call_id, event):
        with cr.join(call_id) as call:
            call.record(event, name="booked")
        self.clock.advance(0.5)

    def mixed(self):
        """Five calls: one is slow and one has no booking."""
        tags = {"carrier": "Acme, Inc."}
        self.call("one", workflow="booking", tags=tags)
        self.call("two", reply=0.6125, workflow="booking")
        self.call("slow", reply=2, workflow="support", tags=tags)
        self.call("lost", booked=False, workflow="booking")
        self.call("five", reply=0.7, workflow="support")


def receipt(call_id, *, response=(500,), stops=(), extra=None, ago=60, **statuses):
    """A receipt with only the documented attributes, as a backend or another program might leave it."""
    gates = dict.fromkeys(GATES, "pass") | {"interruption": "pass" if stops else "skipped"} | statuses
    bad = next(
        ((status, v) for status, v in zip(gates.values(), VERDICTS, strict=True) if status in ("fail", "unknown")), None
    )
    verdict = "healthy" if not bad else bad[1] if bad[0] == "fail" else "insufficient_evidence"
    values = {"schema_version": 1, "revision": 8, "final": True, "call.id": call_id, "verdict": verdict}
    values |= {"terminal_status": "completed", "policy.hash": "aaaa", "response.count": len(response)}
    values |= {"response.values_ms": [float(ms) for ms in response], "interruption.values_ms": list(map(float, stops))}
    values |= {f"gate.{name}.status": status for name, status in gates.items()} | (extra or {})
    attributes = {f"callreceipt.{name}": value for name, value in values.items() if value is not None}
    ns = str((int(time.time()) - ago) * 10**9)
    span = {"traceId": call_id.encode().hex().zfill(32)[-32:], "spanId": "1" * 16, "name": "call_receipt"}
    return span | {"startTimeUnixNano": ns, "endTimeUnixNano": ns, "attributes": _attributes(attributes)}


def receipts(count, prefix="call", **options):
    return [receipt(f"{prefix}-{number}", **options) for number in range(count)]


def request(spans, service="agent"):
    resource = {"attributes": _attributes({"service.name": service})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def write(path, spans, service="agent"):
    """One span a line."""
    Path(path).write_text("".join(json.dumps(request([span], service)) + "\n" for span in spans))
    return path


def load(path):
    groups = [group for line in Path(path).read_text().splitlines() for group in json.loads(line)["resourceSpans"]]
    return [span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]]


def as_protobuf(spans):
    message = ParseDict(
        request({k: v for k, v in span.items() if not k.endswith("Id")} for span in spans), TracesData()
    )
    for built, span in zip(message.resource_spans[0].scope_spans[0].spans, spans, strict=True):
        built.trace_id = bytes.fromhex(span["traceId"])
    return message.SerializeToString()


def as_events(path):
    """As Honeycomb stores spans: flat, with arrays as JSON text."""
    return [
        {
            "Timestamp": datetime.fromtimestamp(span.start_ns // 10**9, UTC)
            .replace(microsecond=span.start_ns // 1000 % 10**6)
            .isoformat(),
            "name": span.name,
            "trace.trace_id": span.trace_id,
            "service.name": span.service,
            "duration_ms": (span.end_ns - span.start_ns) / 1e6,
        }
        | {name: json.dumps(value) if isinstance(value, list) else value for name, value in span.attributes.items()}
        for span in read_spans([str(path)])
    ]


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
