"""Adding evidence to a call from outside: through a server, or as the spans of a process that joined it."""

import http.client
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from ..core.errors import ConfigError
from ..core.events import Event
from ..core.stream import Stream
from ..tracing.recorder import Recorder
from ..tracing.trace import Trace, new_source
from .export import Exporters, Renderer

_AUDIO = ("turn_timing", "interruption")


def send_events(server: str, call_id: str, events: Sequence[Mapping[str, Any]], *, pseudonymous: bool = False) -> bool:
    """Returns once the server has stored them, and says whether it knew the call. No redirect is followed."""
    token = os.environ.get("CALLRECEIPT_TOKEN", "").strip()
    if not token:
        raise ConfigError("set CALLRECEIPT_TOKEN to the server's token")
    body = json.dumps({"pseudonym" if pseudonymous else "call_id": call_id, "events": events})
    try:
        url = urlsplit(server)
        kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[url.scheme]
        if not url.hostname:
            raise ValueError
        connection = kind(url.hostname, url.port or (443 if url.scheme == "https" else 80), timeout=30)
    except (ValueError, KeyError, http.client.InvalidURL):
        raise ConfigError("--server: expected a URL such as https://receipts.example.com") from None
    try:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        connection.request("POST", url.path.rstrip("/") + "/v1/events", body, headers)
        response = connection.getresponse()
        answer = json.loads(response.read(1 << 16))
        if response.status != 200:
            raise ConfigError(f"the server answered {response.status}: {str(answer['error'])[:300]!a}")
        return bool(answer["known"])
    except ConfigError:
        raise
    except (OSError, http.client.HTTPException) as error:
        raise ConfigError(f"{url.hostname}: {getattr(error, 'strerror', None) or type(error).__name__}") from None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{url.hostname} did not answer as `callreceipt serve` does") from None
    finally:
        connection.close()


def send_edges(server: str, recorded: Stream) -> None:
    """What a recording adds to its call. The server has the provider's record already."""
    edges = [e for e in recorded.events if e["type"].startswith(("user.", "assistant.")) or e.get("gate") in _AUDIO]
    if edges:
        send_events(server, recorded.call_id, edges)


def export_event(pseudonym: str, event: Event, file: str | None) -> list[str]:
    """Export an event that has just happened, and name where it went."""
    exporters, renderer = Exporters(file), Renderer()

    def record(recorder: Recorder) -> None:
        Trace(pseudonym, new_source("join"), recorder.emit).add(event, time.time_ns() // 1000 * 1000)

    try:
        if not exporters.by_name:
            raise ConfigError("give --server or --out, or set OTEL_EXPORTER_OTLP_ENDPOINT or CALLRECEIPT_FILE")
        if not (spans := renderer.spans(record)):
            raise ConfigError("nothing can be recorded while OTEL_SDK_DISABLED is set")
        if not exporters.send(spans):
            raise ConfigError("the outcome could not be exported; it is safe to run this again")
        return list(exporters.by_name)
    finally:
        renderer.close()
        exporters.close()
