import base64
import gzip
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_callreceipt.core.errors import InputError
from otel_callreceipt.release.formats import files
from otel_callreceipt.release.sources import Sources, read_spans, read_streams
from tests.release.spans import as_csv, as_events, as_protobuf, figures, gate, load, receipts, request, write


def framed(spans):
    return b"".join(len(message).to_bytes(4) + message for message in (as_protobuf([span]) for span in spans))


def jaeger_download(path):
    traces = {}
    for span in read_spans([str(path)]):
        tags = [{"key": k, "value": v if isinstance(v, str) else json.dumps(v)} for k, v in span.attributes.items()]
        times = {"startTime": span.start_ns // 1000, "duration": (span.end_ns - span.start_ns) // 1000}
        traces.setdefault(span.trace_id, []).append({"operationName": span.name, "tags": tags, **times})
    return {"data": [{"traceID": trace_id, "spans": spans} for trace_id, spans in traces.items()], "errors": None}


def groups(path):
    """A query's result: one row a receipt, with no time and no span name."""
    rows = [row for row in as_events(path) if row["name"] == "call_receipt"]
    return [{k: v for k, v in row.items() if k.startswith(("callreceipt.", "trace."))} | {"COUNT": 1} for row in rows]


FORMS = {
    "one request": lambda path: json.dumps(request(load(path))),
    "indented": lambda path: json.dumps(request(load(path)), indent=2),
    "indented, several": lambda path: "\n".join(json.dumps(request([span]), indent="\t") for span in load(path)),
    "an array of requests": lambda path: json.dumps([request([span]) for span in load(path)]),
    "BOM, CRLF and blank lines": lambda path: "\ufeff\r\n" + path.read_text().replace("\n", "\r\n\r\n"),
    "a blank line first": lambda path: "\n" + path.read_text(),
    "no last newline": lambda path: path.read_text().strip(),
    "with metrics": lambda path: '{"resourceMetrics":[]}\n' + path.read_text(),
    "base64 ids": lambda path: re.sub(
        '(?<="traceId":")[0-9a-f]{32}', lambda m: base64.b64encode(bytes.fromhex(m[0])).decode(), path.read_text()
    ),
    "protobuf": lambda path: as_protobuf(load(path)),
    "framed protobuf": lambda path: framed(load(path)),
    "Jaeger's API": lambda path: json.dumps({"result": request(load(path))}),
    "Jaeger's UI": lambda path: json.dumps(jaeger_download(path), indent=4),
    "Honeycomb events": lambda path: json.dumps(as_events(path)),
    "Honeycomb groups": lambda path: json.dumps({"data": {"results": [{"data": row} for row in groups(path)]}}),
    "Honeycomb CSV": lambda path: as_csv(as_events(path)),
    "Honeycomb CSV of groups": lambda path: as_csv(groups(path)),
    "CSV with CR": lambda path: as_csv(groups(path), lineterminator="\r"),
    "spans renamed on the way": lambda path: path.read_text().replace('"call_receipt"', '"voice.call_receipt"'),
    "CSV from a spreadsheet": lambda path: "\ufeffReceipts\r\n\r\n" + as_csv(groups(path), delimiter=";") + ";;;\r\n",
}


def encoded(form, path):
    data = FORMS[form](path)
    return data if isinstance(data, bytes) else data.encode()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_decision(mixed, form):
    expected = figures(gate(mixed, "--by", "carrier"))
    assert expected["verdicts"] == {"healthy": 3, "slow_response": 1, "false_complete": 1}
    for pack in (bytes, gzip.compress):
        Path("download").write_bytes(pack(encoded(form, mixed)))
        assert figures(gate("download", "--by", "carrier")) == expected


@pytest.mark.parametrize("form", ["protobuf", "Jaeger's UI", "Honeycomb events", "Honeycomb CSV"])
def test_events_survive_every_form(mixed, form):
    Path("download").write_bytes(encoded(form, mixed))
    expected = {stream.call_id: stream for stream in read_streams([str(mixed)])}
    assert len(expected) == 5
    assert {stream.call_id: stream for stream in read_streams(["download"])} == expected


def test_folders_globs_and_pipes(mixed, cli):
    spans = load(mixed)
    Path("runs/deep").mkdir(parents=True)
    write("runs/a.jsonl", spans[::2])
    write("runs/deep/b.jsonl.1", spans[1::2])
    Path("runs/notes.txt").write_text("not spans")
    expected = figures(gate(mixed))
    assert figures(gate("runs")) == figures(gate("runs/**/*.jsonl*")) == expected
    assert "notes.txt: not read" in gate("runs")["notes"][0]
    for pipe in ("-", "/dev/stdin"):
        assert json.loads(cli("gate", pipe, "--json", input=mixed.read_text()).stdout)["gates"] == expected["gates"]


@pytest.mark.parametrize("content", [b"", b"\n\n", b"[]", b"{}", b'{"resourceSpans":[]}', gzip.compress(b"")])
def test_an_empty_source_never_ships_even_beside_a_good_one(healthy, content):
    Path("empty.jsonl").write_bytes(content)
    assert gate("empty.jsonl")["exit_code"] == gate(healthy, "empty.jsonl")["exit_code"] == 3
    with pytest.raises(InputError, match="holds no spans"):
        list(read_spans(["empty.jsonl"]))


def test_a_missing_source_or_an_empty_folder_never_ships(healthy):
    Path("none").mkdir()
    assert [gate(healthy, source)["exit_code"] for source in ("none", "absent", "absent*")] == [3, 2, 2]


@pytest.mark.parametrize("form", [*(form for form in FORMS if "CSV" not in form), "gzip"])
def test_a_source_cut_anywhere_within_a_record_never_ships(healthy, form):
    whole = gzip.compress(healthy.read_bytes()) if form == "gzip" else encoded(form, healthy).rstrip(b"\r\n")
    between = {found.end() + n for found in re.finditer(rb"}]}]}]}|\n}|\[]}", whole) for n in range(5)}
    if "framed" in form:
        between = set(itertools.accumulate(len(framed([span])) for span in load(healthy)))
    for size in {*range(1, len(whole), len(whole) // 40), *range(len(whole) - 5, len(whole))} - between:
        Path("cut").write_bytes(whole[:size])
        assert gate("cut")["exit_code"] in (2, 3), size


def test_a_csv_cut_within_a_row_never_ships(healthy):
    whole = as_csv(as_events(healthy)).encode()
    start = whole.rindex(b"call_receipt")
    for size in range(start, whole.rindex(b",", 0, whole.index(b"\r\n", start)), 17):
        Path("cut").write_bytes(whole[:size])
        assert gate("cut")["exit_code"] in (2, 3), size


def test_a_torn_line_leaves_the_rest_readable(mixed, healthy):
    torn = healthy.read_bytes()[:300] + b"\n"
    for path, code in ((healthy, 3), (mixed, 1)):
        Path("torn.jsonl").write_bytes(torn + path.read_bytes())
        decision = gate("torn.jsonl")
        assert decision["exit_code"] == code
        assert decision["rules"][0]["message"] == "torn.jsonl: line 1 is cut short"


def test_duplicates_count_once(healthy):
    Path("twice.jsonl").write_bytes(healthy.read_bytes() * 2)
    assert figures(gate("twice.jsonl", healthy)) == figures(gate(healthy))
    assert gate("twice.jsonl", "--expect-calls", 4)["exit_code"] == 3


@pytest.mark.parametrize(("rows", "code"), [(999, 0), (1000, 3)])
def test_a_download_of_one_full_page_may_have_more(rows, code):
    events = as_events(write("calls.jsonl", receipts(rows)))
    Path("a.csv").write_text(as_csv(events))
    Path("a.json").write_text(json.dumps(events))
    assert gate("a.csv")["exit_code"] == gate("a.json")["exit_code"] == code


def test_since_is_refused_where_there_are_no_times(healthy):
    Path("groups.csv").write_text(as_csv(groups(healthy)))
    assert "--since cannot be applied" in gate("groups.csv", "--since", "2h")["error"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"hello", "not OTLP"),
        (b'{"resourceSpans":[]}\nhello\n', "line 2: not OTLP"),
        (b'{"resourceSpans":[]}\n\x00\x00\x00\x00\n', "line 2: not OTLP"),
        (b'{"resourceSpans": 7}', "line 1: not OTLP"),
        (b'{"error":{"httpCode":500}}', "line 1: not OTLP"),
        (b'{"call_id":"a","events":[]}', "replay --out"),
        ('{"resourceSpans":[]}'.encode("utf-16"), "save it as UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\x1f\x8bnot gzip at all", "gzip"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_what_is_not_spans_is_refused_by_name(content, message):
    Path("bad").write_bytes(content)
    assert re.match(f"bad: .*{message}", gate("bad")["error"])


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT", 1 << 20)
    Path("bomb.gz").write_bytes(gzip.compress(b"{" + b" " * (8 << 20)))
    assert "over the limit of 1 MiB" in gate("bomb.gz")["error"]


def test_damaged_bytes_never_crash(mixed):
    samples = [encoded(form, mixed) for form in ("one request", "framed protobuf", "Jaeger's UI", "Honeycomb CSV")]

    @settings(max_examples=150)
    @given(st.sampled_from(range(len(samples))), st.randoms(), st.binary(min_size=1, max_size=3))
    def check(form, rng, junk):
        at = rng.randrange(len(samples[form]))
        Path("damaged").write_bytes(samples[form][:at] + junk + samples[form][at + len(junk) :])
        assert gate("damaged")["exit_code"] in (1, 2, 3)

    check()


def test_a_second_pass_sees_what_the_first_saw(healthy):
    sources = Sources([str(healthy)])
    first = list(sources.read())
    healthy.write_bytes(healthy.read_bytes() * 2)
    assert list(sources.again()) == first
    healthy.write_bytes(b"")
    with pytest.raises(InputError, match="changed while"):
        list(sources.again())


def test_an_agent_killed_during_a_call_never_ships(healthy):
    agent = """
import os, signal, time, otel_callreceipt as cr
cr.configure(file="healthy.jsonl")
before = os.path.getsize("healthy.jsonl")
with cr.call("killed") as call:
    call.connected()
    while os.path.getsize("healthy.jsonl") == before:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert gate(healthy)["exit_code"] == 0
    assert subprocess.run([sys.executable, "-c", agent], timeout=60).returncode == -9
    decision = gate(healthy)
    assert (decision["exit_code"], decision["problems"]) == (3, {"receipts": "open"})


@pytest.mark.parametrize("name", ["traces", "collector.log", "spans.txt"])
def test_a_folders_spans_are_read_whatever_their_file_is_called(healthy, mixed, name):
    Path("runs").mkdir()
    healthy.rename("runs/healthy.jsonl")
    mixed.rename(f"runs/{name}")
    assert gate("runs")["exit_code"] == 1


def test_a_broken_link_or_an_archive_in_a_folder_never_ships(healthy):
    Path("runs").mkdir()
    healthy.rename("runs/healthy.jsonl")
    Path("runs/shard.jsonl").symlink_to("nowhere")
    assert "runs/shard.jsonl: No such file" in gate("runs")["error"]
    Path("runs/shard.jsonl").unlink()
    Path("runs/shard.zip").write_bytes(b"PK\x03\x04")
    assert gate("runs")["problems"] == {"sources": "open"}


def test_a_torn_line_that_a_later_writer_added_to_is_a_gap(healthy, mixed):
    Path("calls.jsonl").write_bytes(healthy.read_bytes()[:-200] + healthy.read_bytes())
    assert gate("calls.jsonl")["problems"]["sources"] == "open"
    assert gate("calls.jsonl")["exit_code"] == 3
    assert gate("calls.jsonl", mixed)["exit_code"] == 1
