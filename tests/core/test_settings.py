from pathlib import Path

import pytest

import otel_callreceipt as cr
from otel_callreceipt.core.settings import load_settings


def load(text, name="callreceipt.toml"):
    Path(name).write_text(text, newline="")
    return load_settings()


def test_a_workflow_overrides_only_what_it_names():
    settings = load("""
        [policy]
        max_first_response_ms = 2000
        severity = { outcome = "critical", interruption = "warning" }
        [workflow.Reminder]
        accept_answered_by = ["human", "voicemail"]
        severity = { outcome = "error" }
    """)
    assert settings.policy_for("reminder") == cr.Policy(
        max_first_response_ms=2000, accept_answered_by=["voicemail", "human"], severity={"interruption": "warning"}
    )
    assert settings.policy_for("other") == settings.policy


@pytest.mark.parametrize(
    "text",
    [
        "[policy]\nmax_first_response_ms = 900\nadvisory = ['interruption']",
        "\ufeff# ours\r\n[Policy]\r\n\r\nmaxFirstResponseMs = 900.0\r\nAdvisory = 'Interruption'\r\n",
        "[policy]\nmax-first-response-ms = 900\nadvisory = ['interruption', 'interruption']\njoin_gap_ms = 400",
    ],
)
def test_the_hash_covers_values_not_spelling(text):
    assert load(text).policy.hash == cr.Policy(max_first_response_ms=900, advisory=["interruption"]).hash
    assert load(text).policy.hash != cr.Policy(max_first_response_ms=901, advisory=["interruption"]).hash


def test_a_policy_survives_its_own_text():
    policy = cr.Policy(max_tool_response_ms=2500.5, outcomes=["booked"], severity={"outcome": "critical"})
    assert cr.Policy.from_text(policy.text) == policy


def test_settings_are_found_in_pyproject_from_a_subfolder(monkeypatch, tmp_path):
    load("[tool.callreceipt.policy]\nmax_silence_ms = 9", "pyproject.toml")
    (tmp_path / "src").mkdir()
    monkeypatch.chdir("src")
    assert load_settings().policy.max_silence_ms == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[policy]\nmax_first_respons_ms = 1", r"\[policy\]: unknown key .* did you mean 'max_first_response_ms'"),
        ("[policy]\nmax_silence_ms = -1", "max_silence_ms: Input should be greater"),
        ("[policy]\nmax_silence_ms = '4s'", "max_silence_ms"),
        ("[policy]\nmax_silence_ms = nan", "max_silence_ms"),
        ("[policy]\nmax_silence_ms = true", "max_silence_ms"),
        ("[policy]\nmaxFirstResponseMs = 1\nmax_first_response_ms = 2", "given twice"),
        ("[workflow.a]\nadvisory = ['timing']", r"\[workflow.a\]: advisory\[0\]"),
        ("[workflow]\nmax_silence_ms = 1", r"\[workflow.max_silence_ms\]"),
        ("max_silence_ms = 1", r"belongs under a \[policy\] line"),
        ("[polcy]", "did you mean 'policy'"),
        ("[policy\n", "line 1"),
        ("a = " + "[" * 5000, "nested too deeply|not valid TOML"),
    ],
)
def test_bad_settings_name_the_file_the_place_and_the_cause(text, message):
    with pytest.raises(cr.InputError, match=r"callreceipt\.toml: .*" + f"({message})"):
        load(text)


@pytest.mark.parametrize("name", ["otel-callreceipt", "otel_callreceipt", "CallReceipt"])
def test_settings_under_the_packages_name_are_not_passed_over(name):
    with pytest.raises(cr.InputError, match=r"pyproject\.toml: .* as \[tool\.callreceipt\]"):
        load(f"[tool.{name}.policy]\noutcomes = ['booked']", "pyproject.toml")


@pytest.mark.parametrize("policy", [{}, {"max_silence_ms": 1}, "callreceipt.toml"])
def test_evaluate_takes_only_a_policy(policy):
    with pytest.raises(cr.InputError, match="must be a Policy"):
        cr.evaluate([], policy)
