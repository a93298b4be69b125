"""Tells a file's form from its content, and reads it in batches."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any, AnyStr, cast

import msgspec

from ...core.errors import InputError
from ...tracing import attributes as attr
from . import Batch, OnGap, downloads, otlp

MAX_DOCUMENT = 256 << 20  # one line, one protobuf message, or one JSON document that spans lines
_HEAD = 1 << 16
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x19]|\A\x00")
_HEADER = re.compile(r'(?i)callreceipt\.[\w.]{1,99}"? *([,;\t|])[^{]{0,9999}?callreceipt\.')
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs"}
_FORMS = "not OTLP, a Jaeger download or a Honeycomb export"
_BAD_DATA = (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError)


def read_file(file: "io.BufferedReader[io.FileIO]", gap: OnGap) -> Iterator[Batch]:
    """Messages give the place within the file, and leave naming it to the caller."""
    stream = cast("IO[bytes]", gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    try:
        head = stream.read(_HEAD)
        stream.seek(0)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError("the file is UTF-16; save it as UTF-8")
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if head[:1] <= b"\x10" and _BINARY.search(head):
            yield from _protobuf(stream, framed=head[4:5] == b"\n" and head[:1] != b"\n", gap=gap)
        elif text.startswith((b"{", b"[")) or not text:
            yield from _json(stream, gap)
        else:
            yield from _csv(stream, gap)
    except EOFError:
        gap("the gzip data is cut short")
    except (gzip.BadGzipFile, zlib.error):
        raise InputError("the gzip data is damaged") from None


def within_limit(data: AnyStr) -> AnyStr:
    if len(data) > MAX_DOCUMENT:
        raise InputError(f"a line or document is over the limit of {MAX_DOCUMENT >> 20} MiB; use OTLP JSON lines")
    return data


def _protobuf(stream: IO[bytes], *, framed: bool, gap: OnGap) -> Iterator[Batch]:
    """One request, or the Collector's file of requests that each follow their length."""
    if not framed:
        yield otlp.from_protobuf(within_limit(stream.read(MAX_DOCUMENT + 1)))
    while prefix := stream.read(4):
        size = int.from_bytes(prefix)
        data = within_limit(stream.read(min(size, MAX_DOCUMENT + 1)))
        if len(prefix) < 4 or len(data) < size:
            gap("the last protobuf message is cut short")
            return
        yield otlp.from_protobuf(data)


def _json(stream: IO[bytes], gap: OnGap) -> Iterator[Batch]:
    number = rows = 0
    while line := within_limit(stream.readline(MAX_DOCUMENT + 1)):
        number += 1
        place = "line"
        try:
            try:
                yield otlp.from_json(otlp.decode(line))
                continue
            except msgspec.MsgspecError:
                text = line.removeprefix(codecs.BOM_UTF8).strip()
            if text in (b"{", b"[", b"[{") or (text.endswith((b"[", b"{", b",")) and _indented(stream)):
                place = "the document that begins at line"
                text = within_limit(text + b"\n" + stream.read(MAX_DOCUMENT)).strip()
            for document in msgspec.json.Decoder().decode_lines(text):
                for batch, is_row in read_document(document, gap):
                    rows += is_row
                    yield batch
        except _BAD_DATA as error:
            if "truncated" in str(error) or line.count(b'{"resourceSpans"') > 1:  # the next write joined a torn one
                gap(f"{place} {number} is cut short")
            else:
                raise InputError(f"{place} {number}: {_cause(error)}") from None
    _check_page(rows, gap)


def _indented(stream: IO[bytes]) -> bool:
    """Whether the next line goes on with the same document."""
    return cast("io.BufferedReader", stream).peek(1)[:1] in (b" ", b"\t")


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return str(error) if isinstance(error, InputError) else f"{_FORMS} ({error})"


def read_document(document: Any, gap: OnGap) -> Iterator[tuple[Batch, bool]]:
    """The spans in any JSON value, and whether each batch is one of Honeycomb's rows."""
    if isinstance(document, list):
        for item in document:
            yield from read_document(item, gap)
    elif not isinstance(document, dict):
        raise InputError(_FORMS)
    elif "resourceSpans" in document:
        yield otlp.from_object(document), False
    elif "traceID" in document:
        yield downloads.from_jaeger(document), False
    elif "events" in document and "call_id" in document:
        raise InputError("these are events, not spans; `callreceipt replay --out` turns them into spans")
    elif _is_row(document) or _is_row(document.get("data")):
        yield [downloads.from_row(document)], True
    elif wrapper := next((key for key in ("result", "results", "data") if key in document), None):
        if document.get("errors") or document.get("complete") is False:
            gap("the backend marked this result as incomplete")
        yield from read_document(document[wrapper] or [], gap)
    elif document and not document.keys() & _OTHER_SIGNALS:
        raise InputError(_FORMS)


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(
        (attr.CALL_ID, attr.CONVERSATION_ID, "trace.trace_id")
    )


def _csv(stream: IO[bytes], gap: OnGap) -> Iterator[Batch]:
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    lines = map(within_limit, iter(lambda: text.readline(MAX_DOCUMENT + 1), ""))
    try:
        for skipped, line in enumerate(lines):  # past any title
            if header := _HEADER.search(line):
                yield from _rows(chain([line], lines), header[1], skipped, gap)
                return
            if skipped == 20:
                break
    except UnicodeDecodeError:
        raise InputError(f"not UTF-8 text, and {_FORMS}") from None
    raise InputError(_FORMS)


def _rows(lines: Iterable[str], separator: str, skipped: int, gap: OnGap) -> Iterator[Batch]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    count = 0
    try:
        header = [downloads.column(name) for name in next(reader)]
        if not {attr.CALL_ID, attr.CONVERSATION_ID}.intersection(header):
            raise InputError(f"no column is named {attr.CALL_ID}")
        if twice := next((name for name in header if name and header.count(name) > 1), None):
            raise InputError(f"two columns are named {twice[:80]}")
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError("more cells than the header has columns")
            if any(cells) and len(cells) < len(header):
                gap(f"line {skipped + reader.line_num} is cut short")
            elif any(cells):
                count += 1
                yield [downloads.from_row(dict(zip(header, cells, strict=False)))]
    except UnicodeDecodeError:
        raise
    except (csv.Error, *_BAD_DATA) as error:
        raise InputError(f"line {skipped + reader.line_num}: {error}") from None
    _check_page(count, gap)


def _check_page(rows: int, gap: OnGap) -> None:
    if rows in downloads.FULL_PAGES:
        gap(f"exactly {rows:,} rows, which is where Honeycomb stops a result; download shorter time ranges")
