"""Real components on loopback, for tests and benchmarks."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """A private PostgreSQL server, for a `with` block."""

    @staticmethod
    def programs():
        found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True), shutil.which("initdb")]
        return Path(found[0]).resolve().parent if found[0] else None

    def __enter__(self):
        self.port, self._folder = free_port(), tempfile.mkdtemp(prefix="callreceipt-postgres-")
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [self.programs() / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._folder}"
        self._run("pg_ctl", "--log=log", "--options", options, "--wait", "start")

    def stop(self):
        self._run("pg_ctl", "--mode=immediate", "--wait", "stop")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        import psycopg

        name = "test_" + uuid.uuid4().hex
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
