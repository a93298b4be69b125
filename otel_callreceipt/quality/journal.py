"""The score file while it is being written: one JSON line an answer, so that a stopped run can go on."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..core.errors import InputError
from .records import VERSION, Score, read_scores
from .settings import QualitySettings
from .tables import Path, is_workbook

_START = b'{"format_version": '
Write = Callable[[Score, str | None], None]


@contextmanager
def journal(path: Path | None, settings: QualitySettings) -> Iterator[tuple[list[Score], Write]]:
    """The scores that `path` holds, and a function that adds one with the judge's reasoning, if that is kept."""
    if path is None:
        yield [], lambda score, reasoning: None
        return
    if path == "-" or is_workbook(path) or os.fspath(path).lower().endswith(".csv"):
        raise InputError(f"{path}: scores are kept in a file of JSON lines; choose a name such as scores.jsonl")
    with open(path, "a+b") as file:
        file.seek(0)
        held = file.read()
        last = held.rpartition(b"\n")[2]
        if last and _START.startswith(last[: len(_START)]) and not _is_json(last):  # a run was killed as it wrote
            file.truncate(len(held) - len(last))
            held, last = held[: -len(last)], b""
        if held.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] not in (b"", b"{"):
            raise InputError(f"{path}: exists, and is not scores as JSON lines; choose another file")
        earlier = read_scores(path, settings)
        if last:
            file.write(b"\n")

        def write(score: Score, reasoning: str | None) -> None:
            row = {"format_version": VERSION, **score._asdict(), "reasoning": reasoning}
            row = {key: value for key, value in row.items() if value is not None or key == "score"}
            file.write(json.dumps(row, default=lambda moment: moment.isoformat()).encode() + b"\n")
            file.flush()

        yield earlier, write


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
