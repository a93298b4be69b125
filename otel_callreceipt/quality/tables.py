"""Rows of CSV, xlsx and JSON files, however a person or a spreadsheet saved them."""

import csv
import io
import json
import os
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from ..core.errors import InputError, needs_extra
from ..core.files import read_text

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Row = tuple[str, dict[str, Any]]  # where it is, for messages; and its values by folded column name

LIMIT_MIB = 512
HEADER_WITHIN = 50  # rows
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_NO_HEADER = f"no call_id column in its first {HEADER_WITHIN} rows"


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """A name without its spelling: `Call ID`, `callId` and `call_id` fold alike."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def as_paths(paths: Paths) -> list[Path]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def is_workbook(path: Path) -> bool:
    return os.fspath(path).lower().endswith((".xlsx", ".xlsm"))


def read_rows(path: Path) -> Iterator[Row]:
    if is_workbook(path):
        return _workbook(path)
    text = read_text(path, LIMIT_MIB)
    if not text or text.isspace():
        return iter(())
    return _objects(text, path) if _JSON.match(text) else _separated(text, path)


def json_objects(text: str, path: Path) -> Iterator[Row]:
    """The objects of JSON lines, of an array, or of one document."""
    decode = json.JSONDecoder().raw_decode
    position, counted, line = 0, 0, 1
    while match := _NOT_SPACE.search(text, position):
        start = match.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}: line {line}: nested too deeply, or a number is too long") from None
        for number, item in enumerate(value, 1) if isinstance(value, list) else ((0, value),):
            where = f"{path}: line {line}, item {number}" if number else f"{path}: line {line}"
            if not isinstance(item, dict):
                raise InputError(f"{where}: expected a JSON object")
            yield where, item


def _objects(text: str, path: Path) -> Iterator[Row]:
    for where, item in json_objects(text, path):
        yield where, dict(zip(_columns(tuple(item)), item.values(), strict=True))


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> list[str]:
    return [folded(name) for name in names]


def _is_header(cells: Sequence[object]) -> bool:
    names = [folded(cell) for cell in cells if isinstance(cell, str) and cell.strip()]
    return "callid" in names and len(names) > 1


def _separated(text: str, path: Path) -> Iterator[Row]:
    file = io.StringIO(text, newline="")
    skipped, separator, header = _find_header(file, path)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from _under(header, ((f"{path}: line {skipped + reader.line_num}", cells) for cells in reader), path)
    except csv.Error as error:
        raise InputError(f"{path}: line {skipped + reader.line_num}: not valid CSV: {error}") from None


def _find_header(lines: Iterable[str], path: Path) -> tuple[int, str, list[str]]:
    """Each line is tried alone, so that a quote in a title cannot swallow the header."""
    for number, line in enumerate(islice(lines, HEADER_WITHIN), 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            if _is_header(cells):
                return number, separator, cells
    raise InputError(f"{path}: not JSON lines, and {_NO_HEADER}")


def _workbook(path: Path) -> Iterator[Row]:
    found = False
    for title, cells in _worksheets(path).items():
        start = next((index for index, row in enumerate(cells[:HEADER_WITHIN]) if _is_header(row)), None)
        if start is not None:
            found = True
            rows = enumerate(cells[start + 1 :], start + 2)
            yield from _under(cells[start], ((f"{path} [{title}]: row {n}", row) for n, row in rows), path)
    if not found:
        raise InputError(f"{path}: {_NO_HEADER}")


def _worksheets(path: Path) -> dict[str, list[Sequence[object]]]:
    with needs_extra("quality", "Transcript quality"):
        import openpyxl
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it does not keep
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > 64 << 20:
                raise InputError(f"{path}: larger than the limit of 64 MiB when unpacked; save it as CSV")
            sheets: list[Any] = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs record the wrong size
            return {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in sheets}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or 'not an xlsx workbook'}") from None
    except InputError:
        raise
    except Exception:  # openpyxl has no error class of its own for a damaged file
        raise InputError(f"{path}: not an xlsx workbook, or damaged, or protected by a password") from None


def _under(header: Sequence[object], rows: Iterable[tuple[str, Sequence[object]]], path: Path) -> Iterator[Row]:
    columns = [folded(str(cell or "")) for cell in header]
    if twice := next((name for index, name in enumerate(columns) if name and name in columns[:index]), None):
        raise InputError(f"{path}: two columns are named {twice[:60]!r}")
    blanks = dict.fromkeys(columns)
    for where, row in rows:
        cells = [(cell.strip() or None) if isinstance(cell, str) else cell for cell in row]
        if cells.count(None) == len(cells) or (row[:1] == header[:1] and _is_header(row)):
            continue
        if isinstance(row, list) and any(cells[len(columns) :]):
            raise InputError(f"{where}: more values than columns; put a value that holds the separator in quotes")
        yield where, blanks | dict(zip(columns, cells, strict=False))
