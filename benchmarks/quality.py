"""How close each fleet figure comes to people's mean, on LLM-Rubric (Hashemi et al., ACL 2024; MIT).

DATA is a folder with scores.jsonl, or that file: a line for each conversation, such as
{"judge": {"Q0": {"sample": 3}}, "human": [{"Q0": 4}]}, with answers from 1 to 4. They are stretched to 1 to 5.
Each resample reveals the labels of a few conversations, drawn at random, and goes through the report's own code.
The truth is people's mean over all of them.
"""

import argparse
import json
import random
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from otel_callreceipt.quality import QualitySettings
from otel_callreceipt.quality.figures import figures_of
from otel_callreceipt.quality.pairing import pair
from otel_callreceipt.quality.records import Label, Score

NOW = datetime(2026, 1, 1, tzinfo=UTC)
METHODS = ("raw_scores", "deviation_rule", "labels_alone", "estimate")


def load(path, question):
    """The judge's score and people's mean for each conversation in which someone answered the question."""
    rows = []
    for line in (path / "scores.jsonl" if path.is_dir() else path).read_text().splitlines():
        row = json.loads(line)
        answers = [person[question] for person in row["human"] if person.get(question) in (1, 2, 3, 4)]
        if answers:
            rows.append([1 + (answer - 1) * 4 / 3 for answer in (row["judge"][question]["sample"], fmean(answers))])
    return rows


def measure(rows, labels, resamples, seed=0):
    chance, settings = random.Random(seed), QualitySettings()
    truth = fmean(human for _, human in rows)
    scores = [Score(str(number), "rating", judge, NOW) for number, (judge, _) in enumerate(rows)]
    errors, covered, fired, widths = [], 0, 0, []
    for _ in range(resamples):
        drawn = [Label(str(number), "rating", rows[number][1]) for number in chance.sample(range(len(rows)), labels)]
        got = figures_of(pair(scores, drawn, settings, NOW.date()), "rating", NOW.date())
        errors.append(
            [abs(mean - truth) for mean in (got.auto_mean, got.adjusted_mean, got.human_mean, got.estimate.mean)]
        )
        covered += got.estimate.low <= truth <= got.estimate.high
        fired += got.error_band is not None
        widths.append(got.estimate.high - got.estimate.low)
    error = dict(zip(METHODS, map(fmean, zip(*errors, strict=True)), strict=True))
    return {
        "conversations": len(rows),
        "mean_absolute_error": error,
        "times_closer": error["deviation_rule"] / error["estimate"],
        "coverage": covered / resamples,
        "interval_width": fmean(widths),
        "rule_fired": fired / resamples,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--question", action="append", help="Q0 to Q8; repeatable. Default: Q0, overall satisfaction")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--resamples", type=int, default=2000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    for question in options.question or ["Q0"]:
        if not 2 <= options.labels < len(rows := load(options.data, question)):
            parser.error(f"--labels must be from 2 to {len(rows) - 1} for {question}")
        results[question] = measure(rows, options.labels, options.resamples)
    if options.json:
        print(json.dumps({"labels": options.labels, "resamples": options.resamples, "questions": results}))
        return
    print(f"Mean absolute error on the five-point scale: {options.labels} labels, {options.resamples} resamples")
    print("question  calls", *(f"{name:>15}" for name in METHODS), "  closer  coverage  width  rule fired")
    for question, got in results.items():
        print(
            f"{question:<8}  {got['conversations']:>5}",
            *(f"{error:>15.3f}" for error in got["mean_absolute_error"].values()),
            f"{got['times_closer']:>7.1f}x {got['coverage']:>9.1%}",
            f"{got['interval_width']:>6.2f} {got['rule_fired']:>11.1%}",
        )


if __name__ == "__main__":
    main()
