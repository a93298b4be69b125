"""Spans from a URL: Honeycomb, `callreceipt serve` or Jaeger."""

import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from urllib.parse import urlsplit

from ...core.errors import InputError
from ..formats import Batch, OnGap
from ..selection import Selection
from . import honeycomb, jaeger, server
from .client import Client, RefusedError, rfc3339

DEFAULT_WINDOW_NS = (7 * 24 - 2) * 3600 * 10**9  # what Honeycomb allows, less room to round both ends


def fetch(url: str, selection: Selection, gap: OnGap, note: Callable[[str], None]) -> Iterator[Batch]:
    try:
        urlsplit(url).port  # noqa: B018
    except ValueError:
        raise InputError("not a valid URL") from None
    since = selection.since_ns
    is_honeycomb = honeycomb.serves(url)
    if not is_honeycomb and _is_server(url):
        return server.fetch(url, since, gap)
    if since is None:
        since = time.time_ns() - DEFAULT_WINDOW_NS
        note(f"read from {rfc3339(since)[:16]}Z on; --since chooses another start")
    if is_honeycomb:
        return honeycomb.fetch(url, selection, since, gap)
    return jaeger.fetch(url, selection.service, since, gap)


def _is_server(url: str) -> bool:
    """Asked without the token, which only our own server may get."""
    try:
        reply = Client(url).json("/healthz", retry=False)
    except RefusedError as error:
        reply = error.reply if error.status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return isinstance(reply, dict) and reply.get("service") == "callreceipt"
