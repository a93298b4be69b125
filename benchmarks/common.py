"""What the benchmarks that run peers share."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parent.parent
QUIET = {
    "TRACELOOP_TELEMETRY": "false",
    "TRACELOOP_METRICS_ENABLED": "false",
    "TRACELOOP_TRACE_CONTENT": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def environment(home, **more):
    """Nothing of the user's reaches a peer: no key, no endpoint, no settings file."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT), **QUIET, **more}


class Worker:
    """A benchmark's module, run again in a process of its own, that answers one JSON line with another."""

    def __init__(self, module, home, *arguments):
        command = [sys.executable, "-m", f"benchmarks.{module}", "--worker", *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=environment(home), cwd=home, **pipes)

    def send(self, message):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive(self):
        while not (line := self.process.stdout.readline()).startswith("answer "):  # peers print banners
            if not line:
                raise RuntimeError(f"{self.process.args[2:]} ended; are the peers installed? See docs/figures.md")
        return json.loads(line.removeprefix("answer "))

    def ask(self, message):
        self.send(message)
        return self.receive()

    def kill(self):
        self.process.kill()
        self.process.wait()


def serve(handle):
    """The worker's side."""
    for line in sys.stdin:
        print("answer", json.dumps(handle(json.loads(line))), flush=True)


@contextmanager
def http_server(respond):
    """A loopback server. `respond(path, body)` gives a status and the reply's bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = respond(self.path, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *details):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 2048

        def handle_error(self, *details):
            if not isinstance(sys.exception(), ConnectionError):  # a client that gave up is expected
                super().handle_error(*details)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def span_names(body):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    groups = ExportTraceServiceRequest.FromString(body).resource_spans
    return [span.name for group in groups for scope in group.scope_spans for span in scope.spans]


def show(rows, as_json):
    """Rows of equal keys, as JSON or as a Markdown table."""
    if as_json:
        print(json.dumps(rows))
        return
    table = [list(rows[0]), ["---"] * len(rows[0])]
    table += [[f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
    print("\n".join("| " + " | ".join(cells) + " |" for cells in table))


def launch_dbos(url, executor="local"):
    """Call after the decorators."""
    from dbos import DBOS

    config = {"name": "benchmark", "system_database_url": url, "application_version": "1", "executor_id": executor}
    DBOS(config=config | {"enable_otlp": False, "log_level": "CRITICAL"})
    DBOS.launch()
