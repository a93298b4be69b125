"""Judging recorded calls of any kind, and writing them out as spans or as regression cases."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import ConfigError, InputError
from ..core.evaluate import judge
from ..core.files import replacing
from ..core.receipt import Receipt
from ..core.settings import Settings
from ..core.stream import Stream, as_case, read_streams, unmet
from ..runtime import read_key
from ..tracing.destinations import Destinations
from ..tracing.recorder import Recorder
from ..tracing.replay import export_stream


class Judged(NamedTuple):
    stream: Stream
    receipt: Receipt

    def to_dict(self) -> dict[str, Any]:
        return {"call_id": self.stream.call_id, **self.receipt.to_dict()}

    @property
    def unmet(self) -> list[str]:
        return unmet(self.stream.expect, self.to_dict()) if self.stream.expect else []


def judge_streams(streams: Iterable[Stream], settings: Settings) -> Iterator[Judged]:
    for stream in streams:
        yield Judged(stream, judge(stream.events, stream.policy_under(settings)))


def read_recorded(
    files: Sequence[str], kind: str, settings: Settings, *, keep_policy: bool, **extras: Any
) -> Iterator[Stream]:
    """`keep_policy`: judge exported calls by the policy that they were recorded with. See `hosted.Extras`."""
    if kind == "events":
        for path in files:
            yield from read_streams(path, settings)
    elif kind != "otlp":
        from .hosted import Extras, read_audio, read_provider

        given = Extras(**extras)
        yield from read_audio(files, given, settings) if kind == "audio" else read_provider(files, kind, given)
    else:
        from .sources import read_streams as read_exported

        found = False
        for stream in read_exported(files):
            stream.policy, found = stream.policy if keep_policy else None, True
            yield stream
        if not found:
            raise InputError(f"{', '.join(files)}: holds no calls")


def choose(calls: Iterable[Judged], ids: Sequence[str], verdicts: Sequence[str]) -> Iterator[Judged]:
    """The calls with any of these verdicts and ids. An id is a raw one, a pseudonym, or a pseudonym's start."""
    key = None
    unmatched = set(ids)
    for call in calls:
        call_id = call.stream.call_id
        matches = {each for each in ids if each == call_id}
        if ids and call.stream.pseudonymous:
            key = key or read_key()
            matches |= {e for e in ids if (len(e) >= 6 and call_id.startswith(e)) or key.pseudonym(e) == call_id}
        unmatched -= matches
        if (matches or not ids) and (call.receipt.verdict in verdicts or not verdicts):
            yield call
    if unmatched:
        raise InputError(f"no call has the id {sorted(unmatched)[0][:80]!r}")


def write_spans(calls: Sequence[Judged], path: str) -> None:
    """Replace `path` with the calls' traces as OTLP JSON lines."""
    key = read_key()
    with replacing(path) as draft:
        recorder = Recorder(Destinations(file=draft, environment=False))
        try:
            for stream, receipt in calls:
                exported = export_stream(stream, receipt.policy, key, recorder)
                recorder.relieve()
        finally:
            recorder.close(timeout=0)
        if any(outlet.dropped_spans for outlet in recorder.outlets):
            raise ConfigError(f"{path}: could not be written in full")
        if calls and exported.result() is None:
            raise ConfigError("no spans can be written while OTEL_SDK_DISABLED is set")


def write_cases(calls: Sequence[Judged], path: str) -> None:
    """Add the calls to `path` as content-free event streams. A case with the same id is replaced."""
    key = None
    lines: dict[str, str] = {}
    if os.path.exists(path) and os.path.getsize(path):
        kept = list(read_streams(path, Settings()))
        with open(path, encoding="utf-8-sig") as file:
            texts = [line.rstrip() for line in file if line.strip()]
        if len(texts) != len(kept):
            raise InputError(f"{path}: exists, and is not one stream a line; choose another file")
        for number, (stream, text) in enumerate(zip(kept, texts, strict=True)):
            lines[stream.call_id + (f"#{number}" if stream.call_id in lines else "")] = text
    fresh: set[str] = set()
    for number, (stream, receipt) in enumerate(calls):
        name = stream.call_id if stream.pseudonymous else (key := key or read_key()).pseudonym(stream.call_id)
        name += f"-{number}" if name in fresh else ""
        fresh.add(name)
        lines[name] = json.dumps(as_case(stream, name, receipt))
    with replacing(path) as draft, open(draft, "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines.values())
