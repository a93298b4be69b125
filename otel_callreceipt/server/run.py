"""Starting a replica."""

import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..core.errors import ConfigError, needs_extra
from ..tracing.processor import SCOPE
from .config import Config
from .service import Service
from .worker import LOG_FORMAT, working

log = logging.getLogger(SCOPE)


def serve(config: Config, host: str, port: int) -> None:
    """Runs until SIGINT or SIGTERM."""
    with needs_extra("server", "The server"):
        import uvicorn

        from .app import make_app
    if not host.strip():  # the system would take it for every interface
        raise ConfigError("--host is empty; give an address, such as 127.0.0.1")
    service = Service(config)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    logging.basicConfig(format=LOG_FORMAT)
    log.setLevel(logging.INFO)
    log.info("Listening on %s, port %d. Evidence is kept in %s", host, listener.getsockname()[1], service.store.name)
    log.info("Webhooks: %s", ", ".join(f"/webhooks/{name}" for name in config.secrets) or "none, as no secret is set")
    log.info("Receipts go to %s", " and ".join([*service.exporters.by_name, "/v1/spans"]))

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        with working(config, service.settings):
            yield
        service.close()

    # The access log would hold ids from the query. Connections outlast a load balancer's usual idle time.
    # Of uvicorn's two parsers, only h11 limits the size of headers.
    settings = uvicorn.Config(
        make_app(service, lifespan), log_config=None, access_log=False, proxy_headers=False, server_header=False,
        http="h11", ws="none", lifespan="on", timeout_keep_alive=75, timeout_graceful_shutdown=10,
    )  # fmt: skip
    sys.setswitchinterval(0.0005)  # or each step of a request would wait 5 ms behind a reader of receipts
    gc.freeze()  # a full collection of what was imported would stall every request
    uvicorn.Server(settings).run([listener])
