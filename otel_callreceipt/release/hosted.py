"""Calls that a provider ran, from files: its payloads, its tools' spans, and a recording."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.errors import InputError
from ..core.settings import Settings
from ..core.stream import Stream, read_streams
from ..integrations import hosted
from ..integrations.hosted.story import Known, tell
from ..runtime import read_key


@dataclass(frozen=True)
class Extras:
    """What `replay` can be told beside a provider's file or a recording."""

    spans: Sequence[str] = ()
    read_only: Sequence[str] = ()
    record: Sequence[str] = ()
    record_from: str | None = None
    caller_channel: int | None = None
    agent_channel: int | None = None
    offset_ms: float | None = None


def read_provider(files: Sequence[str], name: str, extras: Extras) -> Iterator[Stream]:
    calls = hosted.load(name).read_files(files)
    known = {call_id: Known(read_only=extras.read_only) for call_id in calls}
    if extras.spans:
        from .sources import read_streams as read_exported

        key, matched = read_key(), False
        by_pseudonym = {key.pseudonym(call_id): each for call_id, each in known.items()}
        for stream in read_exported(extras.spans):
            if each := by_pseudonym.get(stream.call_id):
                each.events += stream.events
                each.owned, matched = each.owned or stream.policy is not None, True
        if not matched:
            raise InputError(
                "--spans holds none of these calls; use the tools' CALLRECEIPT_LEDGER or CALLRECEIPT_SECRET"
            )
    return (tell(call_id, facts, known[call_id]) for call_id, facts in calls.items())


def read_audio(files: Sequence[str], extras: Extras, settings: Settings) -> Iterator[Stream]:
    from ..integrations.audio.recording import read_recording

    records: list[Stream] = []
    if extras.record_from == "events":
        records = [stream for path in extras.record for stream in read_streams(path, settings)]
    elif extras.record_from:
        records = list(read_provider(extras.record, extras.record_from, extras))
    caller = extras.caller_channel if extras.caller_channel is not None else int(extras.agent_channel == 0)
    for path in files:
        yield read_recording(
            path,
            caller_channel=caller,
            agent_channel=extras.agent_channel,
            record=_record_of(path, records, alone=len(files) == 1) if records else None,
            offset_ms=extras.offset_ms,
        )


def _record_of(path: str, records: list[Stream], *, alone: bool) -> Stream:
    found = records if alone and len(records) == 1 else [each for each in records if each.call_id in path]
    if len(found) != 1:
        raise InputError(f"{path}: among several calls, a recording's path must hold the id of exactly one in --record")
    return found[0]
