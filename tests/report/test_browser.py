import re
from pathlib import Path

import pytest

from otel_callreceipt.core.policy import Policy
from otel_callreceipt.core.settings import Settings
from otel_callreceipt.core.stream import Stream
from tests.report.calls import audio, event, export, fleet, is_receipt, keep_spans, simple, speech, write_quality

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '</script><img src=x onerror=alert(1)><b>$data "&amp;'


@pytest.fixture
def mixed():
    """Three healthy calls, two late replies, a lost booking and a pending one."""
    streams = [
        *(simple(f"fine-{n}", workflow="booking", tags={"region": "us"}) for n in range(3)),
        simple("late", 2000, workflow="billing", tags={"region": "eu"}),
        simple("later", 3000, workflow="billing", tags={"region": "us"}),
        simple("lost", extra=[event(2650, "outcome.refuted", name="booked")], workflow="booking"),
        simple("waiting", extra=[event(2650, "outcome.pending", name="booked")], workflow="booking"),
    ]
    return export(streams, "mixed.jsonl", Settings(Policy(severity={"outcome": "critical"})))


def open_all(page):
    for summary in page.locator(".call:not([open]) > summary").element_handles():
        summary.click()
    expect(page.locator(".call .details")).to_have_count(page.locator(".call").count())


def test_the_top_has_the_decision_and_five_gates_side_by_side(report, mixed):
    page = report(mixed)
    expect(page.locator("h1")).to_have_text("Blocked")
    expect(page.locator(".gate .rate")).to_have_text(
        ["100% passed", "71.4% passed", "Nothing to judge", "Nothing to judge", "0% passed"]
    )
    assert len({gate.bounding_box()["y"] for gate in page.locator(".gate").all()}) == 1
    expect(page.locator("#times .group b")).to_have_text(["billing", "booking"])
    expect(page.locator("#times .group").first).to_contain_text("2 of 2 over")
    page.get_by_label("Group by").select_option(label="region (tag)")
    expect(page.locator("#times .group")).to_contain_text(["1 of 1 over", "1 of 4 over"])


def test_calls_are_filtered_by_gate_reason_severity_and_words(report, mixed):
    page = report(mixed)
    sentences = page.locator(".call .what")
    expect(sentences).to_contain_text(["does not exist", "3000", "2000", "checked later", *["Healthy"] * 3])
    page.locator("#gate").select_option("outcome")
    expect(sentences).to_contain_text(["does not exist", "checked later"])
    expect(page.locator("#found")).to_have_text("2 of 7 calls")
    page.locator("#reason").select_option("pending")
    expect(sentences).to_have_text(["The outcome will be checked later (booked)."])
    page.locator("#severity").select_option("critical")
    expect(sentences).to_have_count(0)
    page.get_by_role("button", name="Clear the filters").click()
    page.locator("#severity").select_option("critical")
    expect(sentences).to_have_text(["The outcome does not exist outside the conversation (booked)."])
    page.locator("#gate-turn_timing button").click()
    expect(sentences).to_have_count(2)
    page.locator("#search").fill("Region=EU billing")
    expect(sentences).to_have_text(["The reply came late: 2000 ms, limit 1200 ms (turn 1)."])


def test_the_keyboard_opens_a_call_whose_failing_interval_is_marked(report, mixed):
    page = report(mixed)
    page.keyboard.press("Tab")
    while page.evaluate("document.activeElement.tagName") == "A":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # the first reason on a gate's card, which filters the list and moves there
    for _ in range(5):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    call = page.locator(".call[open]")
    expect(call.locator(".lane")).to_have_text(["call", "caller", "assistant", "tool", "outcome"])
    expect(call.locator(".flag")).to_have_text("Turn timing failed: 3,000 ms")
    caller, band, reply = (call.locator(part).bounding_box() for part in (".on-caller", ".band", ".on-assistant"))
    assert band["x"] == pytest.approx(caller["x"] + caller["width"], abs=1)
    assert band["x"] + band["width"] == pytest.approx(reply["x"], abs=1)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(call.get_by_role("row", name="assistant")).to_contain_text(re.compile(r"4\.00\ss1,000\sms"))


def test_waits_that_add_up_in_a_long_call_are_worded_alike_throughout(report):
    events = [*audio(0, 500), *speech(1000, 2000), *speech(5000, 6000), *speech(9000, 9500), *audio(10_000, 130_000)]
    page = report(export([Stream("call", events)], "calls.jsonl"))
    whole = page.locator(".call .figure").first
    expect(whole.locator(".flag.fail")).to_have_text("Turn timing failed: last wait 3,000 ms")
    expect(whole.locator(".tick")).to_have_text(["0:00", "0:20", "0:40", "1:00", "1:20", "1:40", "2:00"])
    expect(page.locator("#gate-turn_timing button")).to_contain_text("no response")
    expect(page.locator("#reason")).to_contain_text("no response (1)")


def test_every_late_reply_is_drawn_under_one_label(report):
    events = [each for at in range(0, 20_000, 5000) for each in (*speech(at, at + 900), *audio(at + 3000, at + 4000))]
    page = report(export([Stream("call", events)], "calls.jsonl"))
    expect(page.locator(".mark.bad")).to_have_count(3)
    expect(page.locator(".figure .label")).to_have_text(["also late"])
    expect(page.locator(".call")).to_have_count(1)


@pytest.mark.parametrize("scripts", [True, False])
def test_markup_in_any_name_stays_text(report, scripts):
    extra = [
        event(1100, "tool.attempted", operation_id=MARKUP, action=MARKUP),
        event(2650, "outcome.refuted", name=MARKUP),
    ]
    source = export([simple(MARKUP, extra=extra, workflow=MARKUP, tags={MARKUP: MARKUP}), simple()], "calls.jsonl")
    Path("scores.csv").write_text("call_id,metric,score,evaluated_at\na,<img src=x><b>,4,2026-12-01\n")
    options = "--by", "workflow", "--scores", "scores.csv", "--as-of", "2026-12-27"
    page = report(source, *options, java_script_enabled=scripts)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert MARKUP in page.locator("main ul").first.text_content() or scripts
    if scripts:
        open_all(page)
        for place in (".decision", "#times .group", "#group", ".who", ".what", ".figure .label"):
            assert any(MARKUP in text for text in page.locator(place).all_text_contents()), place
        expect(page.locator("#quality h3").first).to_have_text("<img src=x><b>")
    else:
        assert page.locator("h1").text_content().startswith("BLOCKED")


def test_receipts_alone_give_a_report_that_says_there_is_no_timeline(report, mixed):
    page = report(keep_spans(mixed, is_receipt, "receipts.jsonl"))
    expect(page.locator(".left-out")).to_contain_text("Timelines are not available")
    expect(page.locator(".call[open] .details")).to_contain_text("The timeline is not available")
    expect(page.locator("#times .figures").first).to_contain_text("28.6%")


def test_baseline_quality_and_links_appear_when_they_are_given(report, tmp_path):
    now, before = export(fleet(60, slower=1.5), "now.jsonl"), export(fleet(60, seed=1), "before.jsonl")
    links = ["--jaeger", "http://me:hunter2@localhost:16686/search?x=1"]
    links += ["--honeycomb", "https://ui.honeycomb.io/t/environments/e/"]
    page = report(now, "--baseline", before, *write_quality(tmp_path), *links)
    expect(page.get_by_role("row", name="Response time median")).to_contain_text("Regressed")
    expect(page.get_by_role("row", name="Reachability pass rate")).to_contain_text("Not clearly worse")

    labelled, unlabelled = (page.locator("#quality .card", has_text=name) for name in ("truthfulness", "conciseness"))
    upper, lower = (line.bounding_box()["y"] for line in labelled.locator(".series.deviation").all())
    assert upper < labelled.locator(".series.judge").bounding_box()["y"] < lower
    expect(unlabelled.locator(".series")).to_have_count(1)
    expect(page.locator("#quality")).to_contain_text("conciseness: Not adjusted")

    jaeger, honeycomb = (page.get_by_role("link", name=name).get_attribute("href") for name in ("Jaeger", "Honeycomb"))
    trace = jaeger.removeprefix("http://localhost:16686/trace/")
    assert f'"{trace}"' in Path(now).read_text() and len(trace) == 32
    window = r"&trace_start_ts=179\d{7}&trace_end_ts=179\d{7}"
    assert re.fullmatch(rf"https://ui.honeycomb.io/t/environments/e/trace\?trace_id={trace}{window}", honeycomb)
    assert "hunter2" not in page.content() and "raw-id" not in page.content()


def test_a_long_list_is_paged_and_says_which_timelines_it_leaves_out(report):
    streams = [simple(f"late-{n}", 1300 + n) for n in range(1100)]
    streams.append(simple("lost", 1250, extra=[event(3400, "outcome.refuted")]))
    page = report(export(streams, "many.jsonl"))
    expect(page.locator(".left-out")).to_contain_text("only 1,000 of these calls have a timeline")
    expect(page.locator(".call").nth(1)).to_contain_text("does not exist")  # the rare kind is not buried
    page.get_by_role("button", name="Show 25 more of 1,076").click()
    expect(page.locator(".call")).to_have_count(50)
    page.locator("#search").fill(page.evaluate("JSON.parse(document.getElementById('data').text).calls.at(-1)[0]"))
    expect(page.locator(".call[open] .details")).to_contain_text("This timeline was left out")


_WORST_CONTRAST = """() => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colour) => {
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    if (node.matches(".inside.plain")) return getComputedStyle(node.previousSibling).fill;
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const worded = [...document.querySelectorAll("main :not(title)")]
    .filter((node) => [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE));
  return Math.min(...worded.map((node) => {
    const ratio = light(getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"]) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 340)])
def test_every_kind_of_call_is_legible_and_fits(report, tmp_path, scheme, width):
    faults = [None, "no_answer", "dead_air", "no_response", "lost_edge", "unreconciled", "duplicate", "pending"]
    streams = [*fleet(8, faults=faults), *fleet(1, seed=1, turns=(200, 200)), simple(workflow="w" * 200)]
    source = export(streams, "calls.jsonl")
    viewport = {"width": width, "height": 800}
    page = report(source, "--baseline", source, *write_quality(tmp_path), color_scheme=scheme, viewport=viewport)
    open_all(page)
    assert page.evaluate(_WORST_CONTRAST) >= 4.5
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    shapes = page.locator(".legend .icon").evaluate_all("icons => icons.map(icon => icon.innerHTML)")
    assert len(set(shapes)) == 4


def test_no_calls_is_not_enough_evidence(report):
    page = report("-", input="")
    expect(page.locator("h1")).to_have_text("Not enough evidence")
    expect(page.locator(".gate .icon.pass")).to_have_count(0)
