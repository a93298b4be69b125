"""The pytest plugin. Installing the package is enough to load it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ..core.errors import InputError
from ..core.evaluate import judge
from ..core.policy import Policy
from ..core.settings import load_settings
from ..core.stream import Stream, read_streams, unmet
from .harness import Harness, explain

FOLDER = "callreceipt_cases"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(FOLDER, f"Folders of regression cases, besides any that is named {FOLDER}", type="paths")


@pytest.fixture
def callreceipt() -> Iterator[Harness]:
    """Configures otel-callreceipt with a fake clock and a memory ledger, and keeps the test's calls and receipts."""
    harness = Harness()
    yield harness
    harness.close()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() in (".json", ".jsonl"):
        folders = [folder.resolve() for folder in parent.config.getini(FOLDER)]
        if any(folder.name == FOLDER or folder in folders for folder in file_path.resolve().parents):
            return CaseFile.from_parent(parent, path=file_path)
    return None


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            settings = load_settings()
            for stream in read_streams(str(self.path), settings):
                yield Case.from_parent(self, name=stream.call_id, stream=stream, policy=stream.policy_under(settings))
        except InputError as error:
            raise self.CollectError(str(error)) from None


class Case(pytest.Item):
    """One recorded call. With no `expect`, it must be healthy."""

    def __init__(self, *, stream: Stream, policy: Policy, **details: Any) -> None:
        super().__init__(**details)
        self._stream, self._policy = stream, policy

    def runtest(self) -> None:
        receipt = judge(self._stream.events, self._policy)
        actual = {"call_id": self._stream.call_id, **receipt.to_dict()}
        if problems := unmet(self._stream.expect or {"verdict": "healthy"}, actual):
            pytest.fail("\n".join([*problems, f"the call is {explain(receipt)}"]), pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, f"call {self.name}"
