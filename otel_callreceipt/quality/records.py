"""Score and label files."""

import difflib
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..core.errors import InputError, suggest
from .dates import order_of, parse_moment
from .settings import QualitySettings
from .tables import Path, Paths, Row, as_paths, folded, read_rows

VERSION = 1
UNDATED = datetime.min.replace(tzinfo=UTC)
_NO_SCORE = ("na", "null", "none")
_ALIASES = {"labeller": "labeler", "labelledat": "labeledat"}
_HEADING = re.compile(r"(.+?)(?:1(?:to)?([35]))?")  # folded, as in `coherence (1 to 5)`
_MARK = re.compile(r"random-(\d{4}-\d\d-\d\d)-\w+")


class Score(NamedTuple):
    """A judge's answer for one call and metric, on the metric's own scale."""

    call_id: str
    metric: str
    score: float | None
    evaluated_at: datetime
    scale: int = 5
    judge: str = ""
    called_at: datetime | None = None
    missing: str | None = None  # why there is no score
    transcript: str | None = None  # a digest, by which a changed transcript is noticed


class Label(NamedTuple):
    """A person's answer. `score` is None for a cell of the sheet that was left empty."""

    call_id: str
    metric: str
    score: float | None
    labeller: str = ""
    labelled_at: datetime = UNDATED
    scale: int | None = None  # None: that of the call's score
    judge: str | None = None  # if given, the only judge that it may adjust
    drawn: date | None = None  # the last day of the calls that `sample` drew it from
    where: str = "a label"


def draw_mark(call_id: str, last_day: date | str) -> str:
    """Shows that `sample` chose this call. A mark copied down to a row added by hand does not match."""
    return f"random-{last_day}-{hashlib.sha256(f'{last_day} {call_id}'.encode()).hexdigest()[:6]}"


def parse_id(value: object) -> str:
    text = str(value).strip() if type(value) in (str, int) else ""
    if not (0 < len(text) <= 512 and text.isprintable()):
        raise ValueError("call_id: expected the call's id, as up to 512 printable characters")
    return text


class Names:
    """Gives a metric one spelling: the known one, or else the first that was seen."""

    def __init__(self, known: Iterable[str]) -> None:
        self._spellings = {folded(name): name for name in known}

    def known(self, name: object) -> str:
        if found := self._spellings.get(folded(str(name or ""))):
            return found
        if not name:
            raise ValueError("metric is empty")
        raise ValueError(f"unknown metric {str(name)[:64]!r}; {suggest(str(name), self._spellings.values())}")

    def resembles(self, name: str) -> bool:
        return bool(difflib.get_close_matches(folded(name)[:80], self._spellings, n=1, cutoff=0.85))

    def add(self, name: object) -> str:
        if not (isinstance(name, str) and len(name) <= 64 and name.isprintable() and folded(name)):
            raise ValueError("metric: expected a name of up to 64 printable characters")
        return self._spellings.setdefault(folded(name), unicodedata.normalize("NFC", name.strip()))


def read_scores(paths: Paths, settings: QualitySettings) -> list[Score]:
    names = Names(settings.names)

    def parse(where: str, row: dict[str, Any], moment: _Moments) -> Iterator[Score]:
        _require(row, "call_id", "metric", "score", "evaluated_at")
        metric = names.add(row["metric"])
        scale = _scale(row.get("scale")) or settings.scale_of(metric)
        if (evaluated_at := moment(row, "evaluated_at")) is None:
            raise ValueError("evaluated_at is empty")
        yield Score(
            parse_id(row["callid"]),
            metric,
            _score(row["score"], scale, "score"),
            evaluated_at,
            scale,
            _word(row.get("judge")) or "",
            moment(row, "called_at"),
            _word(row.get("missing")),
            _word(row.get("transcript")),
        )

    return [score for path in as_paths(paths) for score in _parsed(path, parse, settings)]


def read_labels(paths: Paths, settings: QualitySettings, scored: Iterable[str] = ()) -> list[Label]:
    """Files with a row for each label, or sheets with a row for each call. `scored` names further metrics."""
    names = Names([*scored, *settings.names])

    unnamed: dict[tuple[str, str, str], float] = {}  # scores with no labeller, by file, call and metric

    @lru_cache(maxsize=64)
    def headings(columns: tuple[str, ...]) -> list[tuple[str, str, int | None]]:
        """Other columns are ignored, unless one looks like a misspelt metric."""
        matches = filter(None, map(_HEADING.fullmatch, columns))
        return [(m[0], names.known(m[1]), _scale(m[2])) for m in matches if "1to" in m[0] or names.resembles(m[1])]

    def cells(row: dict[str, Any]) -> list[tuple[str, object, int | None]]:
        if "metric" in row or "score" in row:
            _require(row, "metric", "score")
            return [(names.known(row["metric"]), row["score"], _scale(row.get("scale")))]
        found = [(metric, row[column], scale) for column, metric, scale in headings(tuple(row))]
        if not found:
            raise ValueError("expected the columns metric and score, or a column named after each metric")
        return found

    def parse(where: str, row: dict[str, Any], moment: _Moments) -> Iterator[Label]:
        _require(row, "call_id")
        for ours, theirs in _ALIASES.items():
            row.setdefault(ours, row.get(theirs))
        if "evaluatedat" in row and not row["labeller"]:
            raise ValueError("this has evaluated_at and no labeller, like a judge's score; a label needs its labeller")
        call_id = parse_id(row["callid"])
        if "sample" in row:  # our sheet, whose CSV form guards an id with an apostrophe
            call_id = call_id.removeprefix("'")
        mark = _MARK.fullmatch(str(row.get("sample")).lower())
        drawn = parse_moment(mark[1]) if mark and mark[0] == draw_mark(call_id, mark[1]) else None
        named = _word(row["labeller"])
        labeller = named.casefold() if named else where.rpartition(": ")[0]
        at, judge = moment(row, "labelled_at") or drawn or UNDATED, _word(row.get("judge"))
        for metric, value, scale in cells(row):
            score = _score(value, scale or 5, metric)
            if score and not named and unnamed.setdefault((labeller, call_id, metric), score) != score:
                raise ValueError(
                    f"a second {metric} label for this call: a correction, or another person's? Name the labeller"
                )
            yield Label(call_id, metric, score, labeller, at, scale, judge, drawn and drawn.date(), where)

    return [label for path in as_paths(paths) for label in _parsed(path, parse, settings)]


class _Moments:
    """Reads a file's dates. Whether the day or the month comes first is settled for a whole column."""

    def __init__(self, rows: list[Row], order: str | None) -> None:
        self._rows, self._given = rows, order
        self._orders: dict[str, str | None] = {}
        self._parse = lru_cache(maxsize=4096)(parse_moment)

    def __call__(self, row: dict[str, Any], name: str) -> datetime | None:
        column = folded(name)
        if (value := row.get(column)) in (None, ""):
            return None
        if column not in self._orders:
            values = (row.get(column) or row.get(_ALIASES.get(column, column)) for _, row in self._rows)
            self._orders[column] = self._given or order_of(values)
        try:
            return self._parse(str(value), self._orders[column])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def _parsed(path: Path, parse: Callable[..., Iterator[Any]], settings: QualitySettings) -> Iterator[Any]:
    rows = list(read_rows(path))
    parse = partial(parse, moment=_Moments(rows, settings.date_order))
    for where, row in rows:
        try:
            if row.get("formatversion") not in (None, VERSION, str(VERSION)):
                raise ValueError(f"format_version is not {VERSION}; a newer callreceipt wrote this file")
            yield from parse(where, row)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None


def _require(row: dict[str, Any], *names: str) -> None:
    for name in names:
        if folded(name) not in row:
            raise ValueError(f"there is no {name}")


def _word(value: object) -> str | None:
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


def _number(value: object) -> float | None:
    """A comma is always a decimal one, since no score reaches a thousand."""
    if type(value) is int or type(value) is float:
        return value
    try:
        return float(unicodedata.normalize("NFKC", str(value)).replace(",", "."))
    except ValueError:
        return None


def _scale(value: object) -> int | None:
    if value in (None, ""):
        return None
    if (scale := _number(value)) not in (3, 5):
        raise ValueError("scale: expected 3 or 5")
    return int(scale or 0)


def _score(value: object, scale: int, name: str) -> float | None:
    if (score := _number(value)) is not None and 1 <= score <= scale:
        return score
    if value in (None, "", "-") or (isinstance(value, str) and folded(value) in _NO_SCORE):
        return None
    raise ValueError(f"{name}: expected a number from 1 to {scale}, or nothing, not {str(value)[:40]!r}")
