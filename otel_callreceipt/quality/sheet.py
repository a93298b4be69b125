"""A random sample of scored calls, as a sheet for people to label."""

import csv
import io
import random
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Any
from urllib.parse import quote

from ..core.errors import InputError, needs_extra
from .figures import as_day, choose_metrics, in_range, scores_of
from .metrics import Metric
from .pairing import pair
from .records import draw_mark
from .settings import AnySettings, quality_settings
from .tables import Path, Paths, is_workbook

_LEADING = ("call_id", "link", "labeller")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
# What a spreadsheet would run, or would turn into a number, a date, a time or a truth value.
_CONVERTED = re.compile(rf"['=+@#-].*|true|false|([\d\W_e]|{_MONTH}|[ap]m|(?<=\d)[tz])++", re.IGNORECASE)


def sample(
    scores: Paths,
    out: Path,
    *,
    size: int = 100,
    settings: AnySettings = None,
    as_of: date | str | None = None,
    since: date | str | None = None,
    metrics: Sequence[str] = (),
    link: str | None = None,
    seed: int | None = None,
) -> list[str]:
    """Write a new xlsx or CSV sheet, and return the ids in it. The judge's scores are left out, to sway no one.

    `link` is a URL in which `{call_id}` stands for the call's id.
    """
    if not (is_workbook(out) or str(out).lower().endswith(".csv")):
        raise InputError(f"{out}: the sheet's name must end in .xlsx or .csv")
    if link and not (link.lower().startswith(("http://", "https://")) and link.isprintable() and "{call_id}" in link):
        raise InputError("the link must be an http or https URL that holds {call_id}")
    if size < 1:
        raise InputError("the size must be at least 1")
    chosen = quality_settings(settings)
    paired = pair(scores_of(scores, chosen), (), chosen, as_day(as_of, "as_of") or datetime.now(UTC).date())
    first = as_day(since, "since") or paired.window_start
    names = choose_metrics(metrics, paired.calls if metrics else paired.judges, chosen)
    days = {call.call_id: day for name in names for day, call in in_range(paired, name, first) if call.score}
    if not days:
        raise InputError(f"no call was scored from {first} to {paired.as_of}")
    drawn, last_day = random.Random(seed).sample(sorted(days), min(size, len(days))), max(days.values())

    columns = [chosen.metric(name) for name in names]
    columns = [each._replace(scale=paired.judges.get(each.name, ("", each.scale))[1]) for each in columns]
    rows = [[*_LEADING, *(f"{each.name} (1 to {each.scale})" for each in columns), "notes", "sample"]]
    for call_id in drawn:
        address = link.replace("{call_id}", quote(call_id, safe="")) if link else ""
        rows.append([call_id, address, "", *[""] * len(columns), "", draw_mark(call_id, last_day)])
    content = _workbook(rows, columns) if is_workbook(out) else _csv(rows)
    try:
        with open(out, "xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{out}: exists, and may hold labels; choose another name") from None
    return drawn


def _csv(rows: list[list[str]]) -> bytes:
    """CSV cannot mark a cell as text, so an apostrophe does, which the reader takes off again."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if _CONVERTED.fullmatch(cell) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _workbook(rows: list[list[str]], metrics: list[Metric]) -> bytes:
    with needs_extra("quality", "Transcript quality"):
        from openpyxl import Workbook
        from openpyxl.styles import Alignment, Font
        from openpyxl.utils import get_column_letter
        from openpyxl.worksheet.datavalidation import DataValidation

    def fill(sheet: Any, rows: list[list[str]], widths: Sequence[int]) -> None:
        for number, row in enumerate(rows, 1):
            for column, text in enumerate(row, 1):
                if text:
                    cell = sheet.cell(number, column, f"'{text}" if column == 1 and text[0] == "'" else text)
                    cell.data_type, cell.number_format = "s", "@"
        for column, width in enumerate(widths, 1):
            sheet.column_dimensions[get_column_letter(column)].width = width
            sheet.cell(1, column).font = Font(bold=True)

    book = Workbook()
    labels: Any = book.active
    labels.title, labels.freeze_panes = "Labels", "B2"
    fill(labels, rows, [40, *(max(len(heading) + 2, 14) for heading in rows[0][1:])])
    for number, row in enumerate(rows[1:], 2):
        labels.cell(number, 2).hyperlink = row[1] or None
    for letter, metric in zip(map(get_column_letter, range(len(_LEADING) + 1, 999)), metrics, strict=False):
        allowed = DataValidation("whole", formula1="1", formula2=str(metric.scale), allow_blank=True)
        allowed.showErrorMessage, allowed.error = True, f"Give a whole number from 1 to {metric.scale}."
        allowed.add(f"{letter}2:{letter}{len(rows)}")
        labels.add_data_validation(allowed)
    rubrics = book.create_sheet("Rubrics")
    texts = [[metric.name, re.sub(r"[\x00-\x08\x0b-\x1f]", " ", metric.rubric)] for metric in metrics]
    fill(rubrics, [["metric", "rubric"], *texts], [24, 120])
    for cell in rubrics["B"]:
        cell.alignment = Alignment(wrap_text=True)
    book.save(content := io.BytesIO())
    return content.getvalue()
