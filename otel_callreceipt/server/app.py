"""The HTTP routes. Nothing is parsed or stored before its sender is known."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Lifespan

from ..core.errors import InputError
from ..effects.errors import LedgerError
from ..integrations import hosted
from ..integrations.hosted import facts, signatures
from ..integrations.hosted.provider import decode
from ..integrations.hosted.signatures import SignatureError
from ..release.formats import otlp
from ..tracing.processor import SCOPE
from . import pieces
from .config import secret_variable
from .intake import RETRY, Bodies, Commits, Rate
from .service import Service

T = TypeVar("T")
_PROTOBUF = "application/x-protobuf"
log = logging.getLogger(SCOPE)


def make_app(service: Service, lifespan: Lifespan[Starlette] | None = None) -> Starlette:
    api = _Api(service)
    routes = [
        Route("/healthz", api.health),
        Route("/webhooks/{provider}", api.webhook, methods=["POST"]),
        Route("/v1/traces", api.traces, methods=["POST"]),
        Route("/v1/events", api.events, methods=["POST"]),
        Route("/v1/spans", api.spans),
        Route("/v1/status", api.status),
    ]
    refusals = dict.fromkeys((HTTPException, SignatureError, InputError, LedgerError), api.refuse)
    app = Starlette(routes=routes, exception_handlers=refusals, lifespan=lifespan)
    app.router.redirect_slashes = False  # providers do not follow a redirect, and it would look like success
    return app


class _Api:
    def __init__(self, service: Service) -> None:
        self._service, self._config, self._key = service, service.config, service.key
        self._providers = {name: hosted.load(name) for name in self._config.secrets}
        self._bodies, self._commits = Bodies(self._config.max_body_mib), Commits(service.add)
        self._rate = Rate(self._config.max_rate)  # spent only by known senders, so that strangers cannot use it up
        self._logged: dict[int, float] = {}
        self._checking: asyncio.Task[None] | None = None

    async def refuse(self, request: Request, error: Exception) -> Response:
        status, cause, headers = 401 if isinstance(error, SignatureError) else 400, str(error), None
        if isinstance(error, HTTPException):
            status, cause, headers = error.status_code, error.detail, error.headers
        elif isinstance(error, LedgerError):
            status, headers = 503, RETRY
        if self._logged.get(status, 0) <= (now := self._service.store.now()):  # a few a minute, however many come
            self._logged[status] = now + 10
            log.warning(
                "Answered %d to %a: %s", status, request.scope["path"][:40], "bad input" if status == 400 else cause
            )
        cause = "the store is not available" if isinstance(error, LedgerError) else cause
        return JSONResponse({"service": "callreceipt", "error": cause}, status, headers)

    def _admit(self, request: Request) -> None:
        try:
            signatures.require(signatures.bearer(request.headers), self._config.token)
        except SignatureError:
            cause = "send `Authorization: Bearer` and the value of CALLRECEIPT_TOKEN"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"}) from None
        self._rate.take()

    async def health(self, request: Request) -> Response:
        if self._checking is None or self._checking.done():  # it needs no token, so concurrent checks share one query
            self._checking = asyncio.create_task(asyncio.to_thread(self._service.store.check))
        await asyncio.shield(self._checking)
        return JSONResponse({"service": "callreceipt", "status": "ok"})

    async def status(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse(await asyncio.to_thread(self._service.store.backlog))

    async def webhook(self, request: Request) -> Response:
        name = request.path_params["provider"]
        if (provider := self._providers.get(name)) is None:
            raise HTTPException(404, f"set {secret_variable(name)} to take these" if name in hosted.NAMES else None)
        body = await self._bodies.read(request)
        details = {"url": self._public_url(request)} if name == "twilio" else {}
        provider.verify(request.headers, body, self._config.secrets[name], **details)
        self._rate.take()
        query = dict(request.query_params)

        def translate() -> list[pieces.Piece]:
            payload, found = decode(body), []
            if name == "twilio" and isinstance(payload, dict):  # Twilio signs the query too
                payload = query | payload
            for call_id, known in provider.notices(payload):
                if call_id := call_id or facts.identifier(request.headers.get("x-call-id")):
                    found.append(pieces.from_facts(self._key, call_id, [*known, *facts.labels(query)]))
                elif known and "chat" not in facts.obj(payload, "message"):
                    raise InputError("the message names no call")
            return found

        await self._commits.store(await _unless_large(translate, len(body)))
        return Response("<Response/>", media_type="text/xml") if name == "twilio" else JSONResponse({})

    def _public_url(self, request: Request) -> str:
        """The URL that the sender used, which a proxy changes."""
        headers = request.headers
        scheme = headers.get("x-forwarded-proto", request.scope["scheme"]).partition(",")[0].strip()
        host = (headers.get("x-forwarded-host") or headers.get("host", "")).partition(",")[0].strip()
        base = (self._config.public_url or f"{scheme}://{host}").rstrip("/")
        query = request.scope["query_string"].decode("latin-1")
        return f"{base}{request.scope['path']}{'?' * bool(query)}{query}"

    async def _trusted_body(self, request: Request) -> bytes:
        self._admit(request)
        body = await self._bodies.read(request)
        return self._bodies.inflate(body, request.headers.get("content-encoding", "").strip().lower())

    async def traces(self, request: Request) -> Response:
        body = await self._trusted_body(request)
        binary = "protobuf" in request.headers.get("content-type", "").lower()

        def translate() -> list[pieces.Piece]:
            try:
                spans = otlp.from_protobuf(body) if binary else otlp.from_json(otlp.decode(body))
                return pieces.from_spans(self._key, spans)
            except (ValueError, RecursionError, OverflowError):
                raise InputError(f"not one OTLP request, as JSON or as {_PROTOBUF}") from None

        await self._commits.store(await _unless_large(translate, len(body)))
        return Response(media_type=_PROTOBUF) if binary else JSONResponse({})

    async def events(self, request: Request) -> Response:
        body, now = await self._trusted_body(request), self._service.store.now()
        piece = await _unless_large(lambda: pieces.from_events(self._key, decode(body), now), len(body))
        versions = await self._commits.store([piece])
        return JSONResponse({"pseudonym": piece.call, "known": versions[piece.call] > 1})

    async def spans(self, request: Request) -> Response:
        self._admit(request)
        since, until = _time(request, "since", 0), _time(request, "until", sys.float_info.max)

        def lines() -> Iterator[bytes]:
            try:
                yield from self._service.read(since, until)
            except LedgerError as error:  # the reader misses the last line, and so fails closed
                log.error("Receipts could not be read: %s", error)

        return StreamingResponse(lines(), media_type="application/x-ndjson")


async def _unless_large(work: Callable[[], T], size: int) -> T:
    """Do the work here, or on a thread if it would keep other requests waiting."""
    return work() if size < 1 << 17 else await asyncio.to_thread(work)


def _time(request: Request, name: str, default: float) -> float:
    text = request.query_params.get(name)
    if text is None:
        return float(default)
    try:
        moment = datetime.fromisoformat(text.upper().replace(" ", "+"))  # an unescaped + arrives as a space
        if moment.tzinfo:
            return moment.timestamp()
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{name}: expected a time with its zone, such as 2027-01-31T09:00:00Z")
