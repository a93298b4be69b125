"""The protocol, against llama.cpp. The model is far too small for its scores to mean anything."""

import shutil

import pytest

from otel_callreceipt import quality
from otel_callreceipt.core.errors import ConfigError
from tests.quality.model import MODEL, serving
from tests.quality.support import chat, lines, write


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (shutil.which("llama-server") and MODEL.exists()):
        pytest.skip("needs llama.cpp's llama-server, and the model from `python -m tests.quality.model`")
    with serving(tmp_path_factory.mktemp("llama") / "log", key="local-key") as url:
        yield url


def settings(url, **more):
    return quality.QualitySettings(endpoint=url, model="smollm2", concurrency=1, **more)


def test_a_call_is_scored_on_every_metric_once(cli, server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "local-key")
    with open("callreceipt.toml", "w") as file:
        file.write("[quality.metrics.coherence]\nscale = 3")
    arguments = "quality", "score", write("t.jsonl", [chat("a")]), "--endpoint", server, "--model", "smollm2"
    arguments += "--api-key-env", "JUDGE_KEY", "--keep-reasoning", "--concurrency", 2
    assert cli(*arguments).stdout.startswith("7 of 7 scores")
    rows = lines("scores.jsonl")
    assert all(row["score"] in range(1, row["scale"] + 1) and "reasoning" in row for row in rows)
    assert sorted(row["scale"] for row in rows) == [3, 5, 5, 5, 5, 5, 5]
    assert "answers reused: 7" in cli(*arguments).stdout
    assert [each.calls for each in quality.report("scores.jsonl").metrics.values()] == [1] * 9


def test_a_transcript_past_the_models_context_is_reported(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "local-key")
    result = quality.score(chat("a", "Hello again. " * 600), settings=settings(server, api_key_env="JUDGE_KEY"))
    assert result.missing == {"too_long": 7}


def test_an_answer_that_is_cut_short_is_missing(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "local-key")
    short = settings(server, api_key_env="JUDGE_KEY", request={"max_tokens": 3})
    assert quality.score(chat("a"), settings=short, metrics=["coherence"]).missing == {"invalid": 1}


def test_openais_key_is_not_offered(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "local-key")
    with pytest.raises(ConfigError, match="HTTP 401"):
        quality.score(chat("a"), settings=settings(server))
