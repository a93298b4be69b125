import csv
import random
from datetime import UTC, datetime
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_callreceipt import quality
from otel_callreceipt.core.errors import InputError
from otel_callreceipt.quality.dates import parse_moment
from otel_callreceipt.quality.records import read_labels, read_scores
from otel_callreceipt.quality.settings import quality_settings
from tests.quality.support import AS_OF, scored, write

DEFAULTS = quality.QualitySettings()
SCORES = "call_id,metric,score,evaluated_at\na,smooth_flow,4.5,2026-06-14\nb,smooth_flow,2,2026-06-02\n"
LABELS = "call_id,metric,score,labeller,labelled_at\na,smooth_flow,3.5,ann,2026-06-14\nb,smooth_flow,3,bo,2026-06-02\n"
AWKWARD = ["=1+1", "+15550100", "00123", "1e5", "@a", "-x", "'q", "MAR1", "3/4", "true", "a,b", "é", "65c5b4", "#N/A"]


def dated(first, second):
    return lambda text: text.replace("2026-06-14", first).replace("2026-06-02", second)


SAVED = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "a quoted decimal comma": lambda text: text.replace("4.5", '"4,5"').replace("3.5", '"3,5"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n  \n"),
    "a title": lambda text: '"June review; each call_id\n\n' + text,
    "a separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "words for names": lambda text: text.replace("_", " ").title().replace("\nA", "\na").replace("\nB", "\nb"),
    "two files joined": lambda text: text + text,
    "day first": dated("14/06/2026", "02/06/2026"),
    "month first": dated("6/14/26 0:00", "6/2/26 12:00 AM"),
    "dots": dated("14.06.2026", "02.06.2026"),
    "month names": dated("14-Jun-26", '"June 2, 2026"'),
    "year first": dated("2026/06/14", "2026/6/2"),
    "day numbers": dated("46187", "46175"),
}


def read(scores, labels=LABELS):
    Path("s.csv").write_bytes(scores.encode())
    Path("l.csv").write_bytes(labels.encode())
    return set(read_scores("s.csv", DEFAULTS)), {label[:-1] for label in read_labels("l.csv", DEFAULTS)}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(save):
    assert read(save(SCORES), save(LABELS)) == read(SCORES)
    assert {(s.score, s.evaluated_at.day) for s in read(save(SCORES))[0]} == {(4.5, 14), (2, 2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (dated("03/06/2026", "02/06/2026")(SCORES), "line 2: evaluated_at: '03/06/2026' could be day first or month"),
        (dated("June 2026", "x")(SCORES), "line 2: evaluated_at: 'June 2026' is not a date"),
        (dated("14 June 2026 10:00 CST", "x")(SCORES), "line 2: .* is not a date"),
        (dated("", "")(SCORES), "line 2: evaluated_at is empty"),
        (SCORES.replace("4.5", "4,5"), "line 2: more values than columns"),
        (SCORES.replace("4.5", "0"), "line 2: score: expected a number from 1 to 5"),
        (SCORES.replace("4.5", "inf"), "line 2: score: expected a number"),
        (SCORES.replace("4.5", '"4.5'), "not valid CSV"),
        (SCORES.replace("score", "mark"), "line 2: there is no score"),
        (SCORES.replace("metric", "score"), "two columns are named 'score'"),
        (SCORES.replace("call_id", "who"), "no call_id column"),
        (SCORES + "Total,,6.5,\n", "line 4: metric"),
        ('{"format_version": 2}', "a newer callreceipt"),
        ('{"call_id": "a"}\n{"call_id": ', "line 2: not valid JSON"),
        ('{"a": ' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_or_damaged_file_gives_a_message(text, message):
    with pytest.raises(InputError, match="s.csv: .*" + message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("call_id,coherence\na,4\na,2", "line 3: a second coherence label .* Name the labeller"),
        ("call_id,truthfulness,Coherense\na,4,2", "did you mean 'coherence'"),
        ("call_id,coherence (1-3)\na,4", "from 1 to 3"),
        ("call_id,metric,score,evaluated_at\na,coherence,4,2026-06-14", "like a judge's score"),
        ("call_id,opinion\na,4", "a column named after each metric"),
    ],
)
def test_labels_that_could_be_misread_give_a_message(text, message):
    with pytest.raises(InputError, match=message):
        read(SCORES, text)


def test_date_order_settles_an_ambiguous_file():
    write("s.csv", [scored("a", 3, at="03/06/2026")])
    assert [
        read_scores("s.csv", quality.QualitySettings(date_order=o))[0].evaluated_at.month for o in ("dmy", "mdy")
    ] == [6, 3]


@given(
    st.datetimes(datetime(2001, 10, 1), datetime(2049, 1, 1)),
    st.sampled_from([("%d/%m/%Y %H:%M", "dmy"), ("%m/%d/%y %I:%M %p", "mdy"), ("%Y.%m.%d %H:%M", "dmy"), ("%c", None)]),
)
def test_any_date_is_read_back(moment, spelling):
    moment = moment.replace(second=0, microsecond=0, tzinfo=UTC)
    assert parse_moment(moment.strftime(spelling[0]), spelling[1]) == parse_moment(moment.timestamp()) == moment


def test_a_workbook_with_a_title_real_dates_and_a_sheet_for_each_labeller():
    book = openpyxl.Workbook()
    for sheet, score in ((book.active, 5), (book.create_sheet("Bo"), "2")):
        for row in (["Review"], [], ["Call ID", "Coherence", "Labelled at"], [17, score, datetime(2026, 6, 3)]):
            sheet.append(row)
    book.save("l.xlsx")
    got = quality.report(write("s.csv", [scored("17", 3)]), "l.xlsx", as_of=AS_OF)
    assert got.metrics["coherence"].human_mean == 3.5
    Path("l.xlsx").write_text("call_id,coherence")
    with pytest.raises(InputError, match="not an xlsx workbook"):
        read_labels("l.xlsx", DEFAULTS)


def edit(name, change):
    """Applies `change` to the sheet's rows, and saves it as a spreadsheet program would."""
    if name.endswith(".csv"):
        rows = list(csv.reader(Path(name).read_text("utf-8-sig").splitlines()))
        change(rows)
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows(rows)
    else:
        rows = [list(row) for row in openpyxl.load_workbook(name).active.values]
        change(rows)
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cell in book.active["A"]:
            cell.data_type = "s"
        book.save(name)


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_the_sheet_comes_back_with_every_id_intact(cli, name):
    write(
        "s.jsonl",
        [scored(each, 1, metric, scale=scale) for each in AWKWARD for metric, scale in (("tone", 3), ("coherence", 5))],
    )
    options = "--out", name, "--as-of", AS_OF, "--link", "https://calls.example/{call_id}"
    assert cli("quality", "sample", "s.jsonl", *options).returncode == 0
    if name.endswith(".csv"):
        first = {row[0] for row in csv.reader(Path(name).read_text("utf-8-sig").splitlines())}
        assert first == {"call_id", "a,b", "é", "65c5b4", *("'" + each for each in AWKWARD[:10]), "'#N/A"}
    else:
        cells = [cell for row in openpyxl.load_workbook(name).active for cell in row if cell.value]
        assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}
        assert "https://calls.example/%3D1%2B1" in {cell.hyperlink.target for cell in cells if cell.hyperlink}

    def fill(rows):
        assert rows[0][3:5] == ["coherence (1 to 5)", "tone (1 to 3)"]
        for row in rows[1:]:
            row[3:5] = 2, 2

    edit(name, fill)
    got = quality.report("s.jsonl", name, as_of=AS_OF)
    assert [(m.labelled, m.human_mean, m.notes) for m in got.metrics.values()] == [
        (14, 2, []),
        (14, 3, []),
        (14, 2.5, []),
    ]
    assert got.notes == []
    refused = cli("quality", "sample", "s.jsonl", *options)
    assert (refused.returncode, "may hold labels" in refused.stderr) == (2, True)


def test_the_report_says_when_the_sample_is_no_longer_random():
    scores = [scored(f"c{n}", 3) for n in range(20)]
    drawn = quality.sample(write("s.csv", scores), "sheet.csv", size=5, as_of=AS_OF)

    def notes():
        got = quality.report("s.csv", "sheet.csv", as_of=AS_OF)
        return " ".join(got.notes + got.metrics["coherence"].notes)

    assert "hold no labels" in notes()
    edit("sheet.csv", lambda rows: [row.__setitem__(3, 4) for row in rows[2:]])
    write("s.csv", [*scores, scored("late", 3, at=AS_OF)])
    assert "Sampled calls with no label: 1" in notes()
    assert "since the last sample was drawn, for which the interval cannot vouch: 1" in notes()
    picked = next(row["call_id"] for row in scores if row["call_id"] not in drawn)
    last = Path("sheet.csv").read_text().splitlines()[-1]
    with open("sheet.csv", "a") as file:
        file.writelines(last.replace(drawn[-1], each, 1) + "\n" for each in (picked, "unscored"))
    assert "1 of 5 labelled calls were not drawn" in notes()
    assert "no scores: 1. The first is at sheet.csv: line 8" in notes()


def test_the_draw_is_uniform_and_repeats_with_a_seed():
    write("s.csv", [scored(f"c{n}", 1 + n % 5) for n in range(10)])
    seeds = random.Random(0).sample(range(10**6), 200)
    drawn = [each for seed in seeds for each in quality.sample("s.csv", f"{seed}.csv", size=5, seed=seed, as_of=AS_OF)]
    assert all(75 < drawn.count(f"c{n}") < 125 for n in range(10))
    assert quality.sample("s.csv", "again.csv", size=5, seed=seeds[0], as_of=AS_OF) == drawn[:5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[quality.metrics.coherense]\nweight = 2", "needs a question; or did you mean 'coherence'"),
        ("[quality.metrics.coherence]\nscale = 4", "scale"),
        ("[quality.metrics.coherence]\nweight = nan", "weight"),
        ("[quality.metrics.user_satisfaction]\nquestion = 'Happy?'", "worked out from other metrics"),
        ("[quality.metrics.'a b']\nquestion = 'Why?'", "letters, digits and underscores"),
        ("[quality]\nrequest = { messages = [] }", "messages cannot be changed"),
    ],
)
def test_bad_settings(text, message):
    Path("callreceipt.toml").write_text(text)
    with pytest.raises(InputError, match=rf"callreceipt.toml: \[quality\]: .*{message}"):
        quality_settings(None)
