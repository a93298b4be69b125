"""The one streaming reader of spans: files, folders, globs, standard input and the URLs of backends."""

import glob
import io
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path

import msgspec

from ..core.errors import InputError
from ..core.stream import Stream
from ..tracing import attributes as attr
from ..tracing.codec import SpanData
from ..tracing.evidence import Evidence
from .formats import Batch, OnGap, UnavailableError
from .formats.files import read_file
from .selection import Selection

Progress = Callable[[str, int], None]  # given the source being read, and the number of spans so far
_Reader = Callable[[OnGap], Iterator[Batch]]
_BATCH = 64  # spans
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".otlp", ".pb", ".binpb", ".proto", ".protobuf", ".bin", ".csv", ".gz"}
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".zst", ".xz", ".bz2")


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


class Sources:
    """Reads each source once, and can give the same batches again, even from a pipe or a file that has grown.

    `selection` narrows what backends are asked for. It filters nothing.
    """

    def __init__(
        self, names: Iterable[str], selection: Selection | None = None, progress: Progress | None = None
    ) -> None:
        self._names, self._selection, self._progress = list(dict.fromkeys(names)), selection or Selection(), progress
        self._parts: list[tuple[str, _Reader, int]] = []
        self.gaps: list[str] = []
        """Evidence that is known to be missing: a torn line, an empty file, a page that was full."""
        self.notes: list[str] = []
        self.current = ""
        """The file or backend that the latest batch came from."""

    def read(self) -> Iterator[Batch]:
        total = 0
        for source in self._names:
            for name, first, again in self._open(source):
                self.current, before, gaps = name, total, len(self.gaps)
                for batch in _regrouped(_named(name, first(partial(self._gap, name)))):
                    total += len(batch)
                    if self._progress:
                        self._progress(name, total)
                    yield batch
                if total == before and len(self.gaps) == gaps:
                    self._gap(name, "holds no spans")
                self._parts.append((name, again, total - before))

    def again(self) -> Iterator[Batch]:
        for name, reader, spans in self._parts:
            self.current = name
            for batch in _regrouped(_named(name, reader(lambda _: None)), spans):
                spans -= len(batch)
                yield batch
            if spans:
                raise UnavailableError(f"{name}: changed while it was being read")

    def _gap(self, name: str, problem: str) -> None:
        self.gaps.append(f"{name}: {problem}")

    def _open(self, source: str) -> Iterator[tuple[str, _Reader, _Reader]]:
        if is_url(source):
            from .backends import fetch

            name, path = re.sub(r"(?s)(?<=//).*@|[?#].*", "", source), self._scratch()  # no password

            def download(gap: OnGap) -> Iterator[Batch]:
                with open(path, "wb") as spool:
                    for batch in fetch(source, self._selection, gap, lambda note: self.notes.append(f"{name}: {note}")):
                        spool.write(msgspec.json.encode(batch) + b"\n")
                        yield batch

            yield name, download, partial(_read_spool, path)
            return
        for name in _expand(source, self._gap, self.notes.append):
            path = name
            if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):  # a pipe can be read only once
                path = self._scratch()
                with (
                    open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as pipe,
                    open(path, "wb") as spool,
                ):
                    shutil.copyfileobj(pipe, spool)
            yield "standard input" if name == "-" else name, partial(_read_path, path), partial(_read_path, path)

    @cached_property
    def _folder(self) -> str:
        folder = tempfile.mkdtemp(prefix="callreceipt-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _scratch(self) -> str:
        return os.path.join(self._folder, str(len(self._parts)))


def files_of(sources: Iterable[str]) -> Iterator[str]:
    """The files that reading these sources would open."""
    for source in sources:
        with suppress(InputError):
            yield from () if is_url(source) else _expand(source, lambda *_: None, lambda _: None)


def _expand(source: str, gap: Callable[[str, str], None], note: Callable[[str], None]) -> Iterator[str]:
    matches = [source] if source == "-" or os.path.exists(source) else sorted(glob.glob(source, recursive=True))
    if not matches:
        raise UnavailableError(f"{source}: no such file or folder")
    for match in matches:
        if not os.path.isdir(match):
            yield match
            continue
        found = []
        for folder, folders, names in os.walk(match, onerror=_refuse):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
                if path.lower().endswith(_ARCHIVES):
                    gap(path, "is an archive, which is not read; unpack it and remove it")
                elif _holds_spans(path):
                    found.append(path)
                else:
                    note(f"{path}: not read, since it does not look like a span file")
            for link in (path for name in folders if os.path.islink(path := os.path.join(folder, name))):
                gap(link, "is a link to a folder, which is read only if it is named as a source")
        if not found:
            gap(match, "holds no span files")
        yield from sorted(found)


def _holds_spans(path: str) -> bool:
    if _SUFFIXES.intersection(Path(path.lower()).suffixes):
        return os.path.isfile(path) or not os.path.exists(path)  # a broken link is an error to report
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return b'"resourceSpans"' in file.read(64)
    return False


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")


def _read_path(path: str, gap: OnGap) -> Iterator[Batch]:
    with io.BufferedReader(io.FileIO(path), 1 << 20) as file:
        yield from read_file(file, gap)


def _read_spool(path: str, gap: OnGap) -> Iterator[Batch]:
    with open(path, "rb") as file:
        yield from map(msgspec.json.Decoder(Batch).decode, file)


def _regrouped(batches: Iterator[Batch], limit: int | None = None) -> Iterator[Batch]:
    spans = islice(chain.from_iterable(batches), limit)
    return iter(lambda: list(islice(spans, _BATCH)), [])


def _named(name: str, batches: Iterator[Batch]) -> Iterator[Batch]:
    try:
        yield from batches
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None


def read_spans(sources: Iterable[str]) -> Iterator[SpanData]:
    """Every span in the sources, duplicates included. Raises InputError if any source is empty or cut short."""
    reader = Sources(sources)
    for batch in reader.read():
        yield from batch
    if reader.gaps:
        raise InputError(reader.gaps[0])


def read_streams(sources: Iterable[str]) -> Iterator[Stream]:
    """Every call in the sources, with all of its events."""
    calls: dict[str, Evidence] = {}
    for span in read_spans(sources):
        if attr.SOURCE in span.attributes and (call_id := call_of(span)):
            (calls.get(call_id) or calls.setdefault(call_id, Evidence(call_id))).add(span)
    for call_id in list(calls):
        yield from calls.pop(call_id).streams()


def call_of(span: SpanData) -> str | None:
    """The pseudonym of the call that a span belongs to."""
    call_id = span.attributes.get(attr.CALL_ID) or span.attributes.get(attr.CONVERSATION_ID)
    return None if call_id is None else str(call_id)
