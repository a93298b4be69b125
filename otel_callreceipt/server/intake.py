"""The limits on what comes in, and the group commit that makes it durable before it is acknowledged."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from .pieces import Piece

BODY_SECONDS = 30
MAX_WAITING = 5000  # requests that wait for the store
MAX_HELD = 32  # bodies of the largest size, in bytes, that may be arriving at once
LINGER = 0.008  # seconds
RETRY = {"Retry-After": "1"}


class Rate:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_second: int) -> None:
        self._rate, self._left, self._at = per_second, float(per_second), time.monotonic()

    def take(self) -> None:
        now = time.monotonic()
        self._left, self._at = min(self._left + (now - self._at) * self._rate, self._rate), now
        if self._left < 1:
            raise HTTPException(429, f"more than {self._rate} requests a second; see --max-rate", RETRY)
        self._left -= 1


class Bodies:
    def __init__(self, limit_mib: int) -> None:
        self._limit, self._held = limit_mib << 20, 0
        self._too_large = f"the body is larger than {limit_mib} MiB; see --max-body"

    async def read(self, request: Request) -> bytes:
        length = request.headers.get("content-length", "")
        if length.isdecimal() and int(length) > self._limit:
            raise HTTPException(413, self._too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    if len(body) > self._limit:
                        raise HTTPException(413, self._too_large)
                    if self._held > MAX_HELD * self._limit:
                        raise HTTPException(503, "too many large requests at once", RETRY)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "the body did not arrive in time") from None
        finally:
            self._held -= len(body)
        return bytes(body)

    def inflate(self, body: bytes, encoding: str) -> bytes:
        if encoding in ("", "identity"):
            return body
        if encoding not in ("gzip", "deflate"):
            raise HTTPException(415, "the only content encodings are gzip and deflate")
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            body = inflater.decompress(body, self._limit + 1)
        except zlib.error:
            raise HTTPException(400, "the body is not valid gzip") from None
        if len(body) > self._limit:
            raise HTTPException(413, self._too_large)
        if not inflater.eof or inflater.unused_data:
            raise HTTPException(400, "the body is not one whole gzip stream")
        return body


class Commits:
    """Requests that arrive while one commit is under way share the next."""

    def __init__(self, add: Callable[[Sequence[Piece]], dict[str, int]]) -> None:
        self._add, self._thread = add, ThreadPoolExecutor(1, "callreceipt-commit")
        self._waiting: list[tuple[Sequence[Piece], asyncio.Future[dict[str, int]]]] = []
        self._task: asyncio.Task[None] | None = None

    async def store(self, pieces: Sequence[Piece]) -> dict[str, int]:
        if not pieces:
            return {}
        if len(self._waiting) >= MAX_WAITING:
            raise HTTPException(503, "the store is not keeping up", RETRY)
        stored: asyncio.Future[dict[str, int]] = asyncio.get_running_loop().create_future()
        self._waiting.append((pieces, stored))
        self._task = self._task or asyncio.create_task(self._run())
        return await asyncio.shield(stored)

    async def _run(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            pieces = [piece for each, _ in batch for piece in each]
            try:
                versions = await asyncio.get_running_loop().run_in_executor(self._thread, self._add, pieces)
            except Exception as error:
                for _, stored in batch:
                    stored.set_exception(error)
            else:
                for _, stored in batch:
                    stored.set_result(versions)
            if len(batch) > 1:  # busy: fewer, larger commits cost less, and leave the worker a turn at SQLite's lock
                await asyncio.sleep(LINGER)
        self._task = None
