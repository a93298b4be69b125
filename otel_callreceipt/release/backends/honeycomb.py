"""Honeycomb's Query Data API. It returns groups and not events, so we group by every column that a receipt needs."""

import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from ...core.errors import InputError
from ...tracing import attributes as attr
from ...tracing import codec
from ..formats import Batch, OnGap, UnavailableError, downloads
from ..selection import Selection
from ..summary import ATTRIBUTES
from .client import Client, RefusedError, rfc3339

_ORIGINS = ("https://api.honeycomb.io", "https://api.eu1.honeycomb.io")
_ENVIRONMENT = "__all__"  # in place of a dataset
_MAX_COLUMNS = 100
_POLL_SECONDS = 60
_MINUTE, _HALF_HOUR, _SIX_HOURS, _WEEK = 60, 1800, 6 * 3600, 7 * 86_400
_COMMON = ("name", "trace.trace_id", "service.name", attr.CONVERSATION_ID, attr.SOURCE)
_JOINED = (attr.EVENT, attr.SEQUENCE, attr.END_EVENT, attr.END_SEQUENCE, *attr.FIELDS.values())
_ADVICE = {
    401: "; HONEYCOMB_API_KEY was not accepted. Is it a configuration key, and of this region?",
    403: "; the Query Data API needs the Enterprise plan, and a key that may run queries and manage queries and "
    "columns. On other plans, gate on a file or a download",
    404: "; is the dataset's name right?",
}


class _Column(msgspec.Struct):
    key_name: str


class _Rows(msgspec.Struct):
    results: list[dict[str, Any]] | None


class _Result(msgspec.Struct):
    id: str
    complete: bool = False
    data: _Rows | None = None
    error: str | None = None


def _origin(url: str) -> str:
    return "{0.scheme}://{0.netloc}".format(urlsplit(url.strip())).lower()


def serves(url: str) -> bool:
    """Whether the key is meant for this URL: Honeycomb's own API, or the one in `HONEYCOMB_API_ENDPOINT`."""
    if _origin(url) in (*_ORIGINS, _origin(os.environ.get("HONEYCOMB_API_ENDPOINT", ""))):
        return True
    if f".{urlsplit(url).hostname}".endswith(".honeycomb.io"):
        raise InputError(f"give Honeycomb as {_ORIGINS[0]}/DATASET or {_ORIGINS[1]}/DATASET")
    return False


def connect(url: str) -> tuple[Client, str]:
    """A client with the key, and the dataset as part of a path. No dataset means the whole environment."""
    if not serves(url):
        raise InputError("not Honeycomb's API; for a private one, set HONEYCOMB_API_ENDPOINT")
    if not (key := os.environ.get("HONEYCOMB_API_KEY", "").strip()):
        raise InputError("set HONEYCOMB_API_KEY to a configuration key")
    dataset = quote(unquote(urlsplit(url).path.strip("/")), safe="") or _ENVIRONMENT
    return Client(_origin(url), {"X-Honeycomb-Team": key}), dataset


def fetch(url: str, selection: Selection, since_ns: int, gap: OnGap) -> Iterator[Batch]:
    client, dataset = connect(url)
    try:
        yield from _fetch(client, dataset, selection, since_ns, gap)
    except RefusedError as error:
        raise InputError(f"{error}{_ADVICE.get(error.status, '')}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"a reply is not what Honeycomb's API describes ({error})") from None


def _fetch(client: Client, dataset: str, selection: Selection, since_ns: int, gap: OnGap) -> Iterator[Batch]:
    windows = _windows(since_ns // 10**9, int(time.time()))
    existing = _columns(client, dataset)
    if attr.CALL_ID not in existing:
        return
    tags = sorted(name for name in existing if name.startswith(attr.TAG))
    marks: list[dict[str, Any]] = [{"column": "name", "op": "in", "value": [codec.RECEIPT, codec.STARTED]}]
    if selection.run and attr.RUN_ID in existing:
        marks.append({"column": attr.RUN_ID, "op": "=", "value": selection.run})
    joined = [{"column": attr.SOURCE, "op": "starts-with", "value": "join-"}]

    def spans(where: str, known: set[str], columns: tuple[str, ...], filters: list[dict[str, Any]]) -> Iterator[Batch]:
        breakdowns = [name for name in dict.fromkeys(_COMMON + columns) if name in known]
        if len(breakdowns) > _MAX_COLUMNS:
            raise InputError(f"{len(tags)} tags are too many for the {_MAX_COLUMNS} columns of a query")
        query = {"calculations": [{"op": "COUNT"}], "breakdowns": breakdowns, "filters": filters}
        for end, rows in _search(client, where, query, windows, gap):
            ns = max(min(end * 10**9, time.time_ns()), since_ns)  # a group has no time of its own
            yield [downloads.from_row(row)._replace(start_ns=ns, end_ns=ns) for row in rows]

    calls: set[object] = set()
    for batch in spans(dataset, existing, (*ATTRIBUTES, *tags), marks):
        calls.update(span.attributes.get(attr.CONVERSATION_ID) for span in batch)
        yield batch
    if calls and attr.SOURCE in existing:  # a service that settles an outcome writes to a dataset of its own
        for batch in spans(_ENVIRONMENT, _columns(client, _ENVIRONMENT), _JOINED, joined):
            yield [span for span in batch if span.attributes.get(attr.CONVERSATION_ID) in calls]


def _columns(client: Client, dataset: str) -> set[str]:
    """A query may name only columns that exist, and a reason or a tag has none until a receipt has had it."""
    return {column.key_name for column in msgspec.convert(client.json(f"/1/columns/{dataset}"), list[_Column])}


def _windows(since: int, now: int) -> list[tuple[int, int]]:
    """Honeycomb rounds both ends down, by up to half an hour for a long range. These ends it leaves alone."""
    start, end = since - since % _MINUTE, now - now % _MINUTE + 5 * _MINUTE
    if start < now - _WEEK:
        raise InputError("Honeycomb's API reaches back only 7 days; give a later --since")
    if end - start <= _SIX_HOURS:
        return [(start, end)] if start < end else []
    aligned = start - start % _HALF_HOUR + 2 * _HALF_HOUR
    return [(start, aligned), (aligned, end + -end % _HALF_HOUR)]


def _search(
    client: Client, dataset: str, query: dict[str, Any], windows: list[tuple[int, int]], gap: OnGap
) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    windows = list(windows)
    while windows:
        start, end = windows.pop()
        rows = _run(client, dataset, query | {"start_time": start, "end_time": end})
        if len(rows) in downloads.FULL_PAGES and end - start > _MINUTE:
            middle = (start + end) // 2
            middle -= middle % (_HALF_HOUR if end - start > _SIX_HOURS else _MINUTE)
            windows += [(start, middle), (middle, end)]
            continue
        if len(rows) in downloads.FULL_PAGES:
            gap(f"the minute from {rfc3339(start * 10**9)[:16]}Z holds more than one result can")
        yield end, rows


def _run(client: Client, dataset: str, query: dict[str, Any]) -> list[dict[str, Any]]:
    limit = {"limit": max(downloads.FULL_PAGES)}
    query_id = msgspec.convert(client.json(f"/1/queries/{dataset}", query | limit), _Result).id
    path = f"/1/query_results/{dataset}"
    result = msgspec.convert(client.json(path, {"query_id": query_id, "disable_series": True, **limit}), _Result)
    deadline, pause = time.monotonic() + _POLL_SECONDS, 0.1
    while not result.error and not (result.complete and result.data):
        if time.monotonic() > deadline:
            raise UnavailableError(f"a query did not complete in {_POLL_SECONDS} s")
        time.sleep(pause)
        pause = min(pause * 2, 2)
        result = msgspec.convert(client.json(f"{path}/{quote(result.id, safe='')}"), _Result)
    if result.error or result.data is None:
        raise UnavailableError(f"a query failed ({str(result.error)[:200]}); a later --since makes it smaller")
    return result.data.results or []
