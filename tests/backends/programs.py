"""The real Collector and Jaeger, run from the shipped configurations on loopback ports."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import ROOT, free_port

BIN = Path(os.environ.get("CALLRECEIPT_TEST_BIN") or Path.home() / ".cache/otel-callreceipt/bin")
CONFIGS = ROOT / "collector"


def program(name):
    if not (BIN / name).exists():
        pytest.skip(f"{name} is not built; run `make backends`")
    return BIN / name


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def address():
    return f"127.0.0.1:{free_port()}"


class Server:
    """For a `with` block. It can be stopped and started again on the same ports and data."""

    def __init__(self, command, ports, variables):
        self._command, self._ports = command, ports
        self._variables = variables | ports | {"OTEL_TRACES_SAMPLER": "always_off"}
        self._log = Path(f"{command[0].name}.log").absolute()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *details):
        self.kill()

    def start(self):
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(self._command, env=self._variables, stdout=log, stderr=log)
        try:
            eventually(lambda: all(map(self._listens, self._ports.values())))
        except BaseException:
            self.kill()
            raise

    def _listens(self, where):
        assert self._process.poll() is None, self._log.read_text()[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(where.split(":")[1]))) == 0

    def stop(self):
        self._process.terminate()
        self._process.wait(60)

    def kill(self):
        self._process.kill()
        self._process.wait()


class Jaeger(Server):
    def __init__(self, *, memory=False):
        ports = {f"JAEGER_LISTEN_{name}": address() for name in ("OTLP", "HTTP", "GRPC")}
        self.url, self.otlp = (f"http://{ports[f'JAEGER_LISTEN_{name}']}" for name in ("HTTP", "OTLP"))
        command = [program("jaeger"), "--config", CONFIGS / "jaeger.yaml"]
        if memory:
            command += ["--set", "extensions.jaeger_storage.backends.ram.memory.max_traces=100000"]
            command += ["--set", "extensions.jaeger_query.storage.traces=ram"]
            command += ["--set", "exporters.jaeger_storage_exporter.trace_storage=ram"]
        super().__init__(command, ports, {})


class Collector(Server):
    def __init__(self, *configs, **variables):
        ports = {"COLLECTOR_GRPC": address(), "COLLECTOR_HTTP": address()}
        self.grpc, self.http = (f"http://{where}" for where in ports.values())
        command = [program("otelcol"), "--set", "service.telemetry.metrics.level=none"]
        for config in configs:
            command += ["--config", config if config.startswith("yaml:") else CONFIGS / config]
        super().__init__(command, ports, variables)
