"""`callreceipt serve`, which streams OTLP JSON lines and marks the end of them."""

import os
from collections.abc import Iterator

import msgspec

from ...core.errors import InputError
from ..formats import Batch, OnGap, UnavailableError, otlp
from .client import Client, RefusedError, rfc3339


class _Line(otlp.Request):
    complete: bool = False


def fetch(url: str, since_ns: int | None, gap: OnGap) -> Iterator[Batch]:
    token = os.environ.get("CALLRECEIPT_TOKEN", "").strip()
    client = Client(url, {"Authorization": f"Bearer {token}"} if token else None)
    decode, complete = msgspec.json.Decoder(_Line, strict=False).decode, False
    try:
        for text in client.lines("/v1/spans", None if since_ns is None else {"since": rfc3339(since_ns)}):
            line = decode(text)
            complete = line.complete
            yield otlp.from_json(line)
    except RefusedError as error:
        advice = "; set CALLRECEIPT_TOKEN to the server's token" if error.status in (401, 403) else ""
        raise InputError(f"{error}{advice}") from None
    except (msgspec.MsgspecError, UnavailableError):
        complete = False
    if not complete:
        gap("the reply was cut short")
