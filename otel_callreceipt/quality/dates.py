"""Dates as people and spreadsheets write them. One with no time zone is in UTC."""

import calendar
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from ..core.errors import needs_extra

_NUMERIC = re.compile(r"(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(?:\d{4}|\d\d)(?!\d)")
_NUMBER = re.compile(r"(\d{5}|\d{10}|\d{13})([.,]\d+)?")
_EXCEL_DAY_0 = datetime(1899, 12, 30, tzinfo=UTC)


def months_before(day: date, months: int) -> date:
    """The same day of an earlier month, or that month's last day."""
    year, month = divmod(day.year * 12 + day.month - 1 - months, 12)
    return date(year, month + 1, min(day.day, calendar.monthrange(year, month + 1)[1]))


def order_of(values: Iterable[object]) -> str | None:
    """`dmy` or `mdy`, if a column's dates such as 25/03/2026 show one order and not the other."""
    orders = set()
    for value in values:
        if isinstance(value, str) and (match := _NUMERIC.match(value)):
            if int(match[1]) > 12 or match[2] == ".":
                orders.add("dmy")
            if int(match[3]) > 12:
                orders.add("mdy")
    return orders.pop() if len(orders) == 1 else None


def parse_moment(value: object, order: str | None = None) -> datetime:
    """Raises ValueError, with the fix, for what is not a date or could be either of two."""
    text = str(value).strip()
    try:
        moment = _parse(text, order)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        if 1990 < moment.year < 2200:
            return moment
    except _Ambiguous:
        raise ValueError(
            f"{text[:40]!r} could be day first or month first; write it as YYYY-MM-DD, "
            'or set date_order = "dmy" or "mdy" in [quality]'
        ) from None
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text[:40]!r} is not a date that can be read; write it as 2026-03-25 or 2026-03-25T14:30:00Z")


class _Ambiguous(Exception):
    pass


def _parse(text: str, order: str | None) -> datetime:
    if match := _NUMBER.fullmatch(text):  # a spreadsheet's day number, or seconds or milliseconds since 1970
        number, digits = float(text.replace(",", ".")), len(match[1])
        if digits == 5:
            return _EXCEL_DAY_0 + timedelta(seconds=round(number * 86_400))
        return datetime.fromtimestamp(number / 1000 if digits == 13 else number, UTC)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if len(text) > 80 or re.search(r"(?:UTC|GMT) ?[+-]", text):  # dateutil reverses the sign of GMT+2
        raise ValueError
    day_first = False
    if match := _NUMERIC.match(text):
        order = order or order_of([text])
        if order is None and int(match[1]) != int(match[3]):
            raise _Ambiguous
        day_first = order == "dmy"
    with needs_extra("quality", "Transcript quality"):
        from dateutil.parser import parse
    # The parser takes what is absent from `default`, so two defaults give two answers for a part of a date.
    one, other = (
        parse(text, default=default, dayfirst=day_first, tzinfos=_zone)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    if one != other or (match and one.day != int(match[1 if day_first else 3])):
        raise ValueError
    return one


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:  # CST and IST each name several zones
        raise ValueError
    return offset
