"""The worked cases in tests/cases, which are synthetic and model-labelled."""

import json

import pytest

import otel_callreceipt as cr
from tests.support import ROOT

FILES = sorted((ROOT / "tests/cases").glob("*.jsonl"))
CASES = [json.loads(line) for path in FILES for line in path.read_text().splitlines()]


def part_of(expected, actual):
    return {
        key: part_of(value, actual[key]) if isinstance(value, dict) else actual[key] for key, value in expected.items()
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["call_id"])
def test_worked_case(case):
    receipt = cr.evaluate(case["events"], cr.Policy(**case.get("policy", {})))
    assert part_of(case["expect"], receipt.to_dict()) == case["expect"]
