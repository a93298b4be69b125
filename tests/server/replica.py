"""The real `callreceipt serve` in a process of its own, on loopback."""

import os
import subprocess
import sys

import httpx

from otel_callreceipt.release.formats import otlp
from tests.backends.programs import eventually
from tests.providers.payloads import signed
from tests.support import free_port

TOKEN = "a-token-that-is-long-enough"
SECRETS = {name: f"the-secret-of-{name}" for name in ("vapi", "twilio", "retell", "elevenlabs")}
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def spans_in(lines):
    return [span for line in lines for span in otlp.from_json(otlp.decode(line))]


def receipts_in(lines):
    """By pseudonym: the attributes of each call's highest revision, without their prefix."""
    receipts = [span.attributes for span in spans_in(lines) if span.name == "call_receipt"]
    receipts.sort(key=lambda each: each["callreceipt.revision"])
    return {
        each["callreceipt.call.id"]: {name.removeprefix("callreceipt."): value for name, value in each.items()}
        for each in receipts
    }


class Replica:
    def __init__(self, folder, *options, port=None, **variables):
        self.port = port or free_port()
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / f"server-{self.port}.log"
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "CALLRECEIPT_"))
        }
        environment |= {f"CALLRECEIPT_{name.upper()}_SECRET": secret for name, secret in SECRETS.items()}
        environment |= {"CALLRECEIPT_TOKEN": TOKEN, "CALLRECEIPT_LEDGER": str(folder / "ledger.sqlite3"), **variables}
        command = [sys.executable, "-m", "otel_callreceipt", "serve", "--port", str(self.port), *map(str, options)]
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self):
        try:
            eventually(self._is_up)
        except BaseException:
            self.process.kill()
            raise
        return self

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/healthz").json()["service"] == "callreceipt"
        except httpx.TransportError:
            return False

    def __exit__(self, *details):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        log = self.log.read_text()
        assert "Traceback" not in log and "SECRET-" not in log, log

    def webhook(self, provider, payload, query=""):
        path = f"/webhooks/{provider}{query}"
        body, headers = signed(provider, payload, SECRETS[provider], self.url + path)
        return self.http.post(path, content=body, headers=headers)

    def backlog(self):
        return self.http.get("/v1/status", headers=BEARER).json()

    def lines(self):
        lines = self.http.get("/v1/spans", headers=BEARER).content.splitlines()
        assert lines[-1] == b'{"resourceSpans":[],"complete":true}'
        return lines

    def receipts(self, seconds=60):
        """Once every call is judged."""
        eventually(lambda: not self.backlog()["unjudged"], seconds)
        return receipts_in(self.lines())
