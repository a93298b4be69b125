"""HTTP to one backend. Redirects are refused, so a key goes only to the host that was named."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from importlib.metadata import version
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from ...core.errors import InputError
from ..formats import UnavailableError
from ..formats.files import MAX_DOCUMENT, within_limit

TIMEOUT_SECONDS = 60
_ATTEMPTS = 5
_LONGEST_PAUSE = 90
_BUSY = (429, 502, 503, 504)


class RefusedError(InputError):
    """An answer that is no success, or is not JSON."""

    status = 0
    reply: Any = None


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *details: Any) -> None:
        return None


class Client:
    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        parts = urlsplit(url)
        self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._headers = {"User-Agent": f"otel-callreceipt/{version('otel-callreceipt')}"}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        self._headers |= headers or {}
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise InputError("the key or token holds a character that no header may")
        self._opener = build_opener(_NoRedirects)

    def lines(self, path: str, query: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        """The body, as far as it arrives. Raises UnavailableError if the connection breaks."""
        with self._open(path, query, None, _ATTEMPTS) as reply:
            try:
                while line := within_limit(reply.readline(MAX_DOCUMENT + 1)):
                    yield line
            except (OSError, HTTPException) as error:
                raise UnavailableError(f"the reply broke off ({type(error).__name__})") from None
            if reply.length:
                raise UnavailableError("the reply broke off")

    def json(self, path: str, body: object = None, *, retry: bool = True) -> Any:
        """GET, or POST if there is a body."""
        with self._open(path, None, body, _ATTEMPTS if retry else 0) as reply:
            try:
                return msgspec.json.decode(within_limit(reply.read(MAX_DOCUMENT + 1)))
            except (OSError, HTTPException) as error:
                raise UnavailableError(f"the reply broke off ({type(error).__name__})") from None
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                raise RefusedError(f"{path} did not answer with JSON") from None

    def _open(self, path: str, query: Mapping[str, Any] | None, body: object, attempts: int) -> HTTPResponse:
        url = self._base + path + (f"?{urlencode(query)}" if query else "")
        data = None if body is None else msgspec.json.encode(body)
        headers = self._headers | ({"Content-Type": "application/json"} if data else {})
        attempt = 0
        while True:
            attempt += 1
            try:
                reply: HTTPResponse = self._opener.open(Request(url, data, headers), timeout=TIMEOUT_SECONDS)
                return reply
            except HTTPError as error:
                with error:
                    refusal = _refusal(path, error)
                if error.code not in _BUSY or not attempts:
                    raise refusal from None
                pause = _pause(error.headers, default=0.25 * 2**attempt)
                if attempt == attempts or pause > _LONGEST_PAUSE:
                    raise UnavailableError(str(refusal)) from None
                time.sleep(pause)
            except (OSError, HTTPException, ValueError) as error:
                raise UnavailableError(
                    f"cannot be reached ({getattr(error, 'reason', type(error).__name__)})"
                ) from None


def _refusal(path: str, error: HTTPError) -> RefusedError:
    reply = None
    with suppress(OSError, HTTPException, ValueError, RecursionError, msgspec.MsgspecError):
        reply = msgspec.json.decode(error.read(1 << 16))
    cause = reply.get("error") if isinstance(reply, dict) else None
    cause = cause.get("message") if isinstance(cause, dict) else cause
    if 300 <= error.code < 400:
        cause = "redirects are not followed, so give the final address"
    refusal = RefusedError(f"{path} answered {error.code}" + (f" ({str(cause)[:200]})" if cause else ""))
    refusal.status, refusal.reply = error.code, reply
    return refusal


def _pause(headers: Message, default: float) -> float:
    """Seconds until the server wants to be asked again."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError):
            return max(parse(after).timestamp() - time.time(), default)
    reset = re.search(r"reset=(\d+)", headers.get("RateLimit", ""))
    return int(reset[1]) if reset else default


def rfc3339(ns: int) -> str:
    return f"{datetime.fromtimestamp(ns // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{ns % 10**9 // 1000:06d}Z"
