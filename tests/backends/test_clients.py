"""Replies that a real backend gives only when it is in trouble, and where secrets go."""

import json

import pytest

from tests.backends.honeycomb import Stub
from tests.release.spans import figures, gate, load, request
from tests.support import free_port

END = b'{"resourceSpans":[],"complete":true}\n'


def server(body, *headers):
    def answer(path, given, _):
        if path == "/healthz":
            return 200, {"service": "callreceipt"}
        return (200, body, *headers) if given["Authorization"] == "Bearer token" else (401, {"error": "no"})

    return Stub(answer)


def jaeger(*reply):
    def answer(path, *_):
        if path.startswith("/api/v3/traces"):
            return reply
        return 200, {"services": ["agent"]} if path == "/api/v3/services" else b"<html>"

    return Stub(answer)


@pytest.fixture(autouse=True)
def secrets(isolated, monkeypatch):
    monkeypatch.setenv("CALLRECEIPT_TOKEN", "token")
    monkeypatch.setenv("HONEYCOMB_API_KEY", "honeycomb-key")


def test_the_server_is_read_with_its_token(mixed, monkeypatch):
    with server(mixed.read_bytes() + END) as stub:
        assert figures(gate(stub.url, "--since", "2020-01-31T09:00:00Z")) == figures(gate(mixed))
        (_, probe), (path, _) = stub.requests
        assert "Authorization" not in probe and path == "/v1/spans?since=2020-01-31T09%3A00%3A00.000000Z"
        monkeypatch.delenv("CALLRECEIPT_TOKEN")
        assert "set CALLRECEIPT_TOKEN" in gate(stub.url)["error"]


@pytest.mark.parametrize("ending", [b"", END[:20], END + b'{"resourceSpans":[]}\n'])
def test_a_reply_without_its_last_line_never_ships(healthy, ending):
    with server(healthy.read_bytes() + ending) as stub:
        assert gate(stub.url)["problems"] == {"sources": "open"}


def test_jaeger_gets_no_secret_but_its_own_password_which_is_never_printed(healthy):
    with jaeger(200, {"result": request(load(healthy))}) as stub:
        decision = gate(stub.url.replace("//", "//user:hunter2@"))
    assert decision["exit_code"] == 0 and "hunter2" not in json.dumps(decision)
    assert {headers["Authorization"] for _, headers in stub.requests} == {"Basic dXNlcjpodW50ZXIy"}
    assert not any("honeycomb-key" in str(headers) for _, headers in stub.requests)


def test_a_redirect_is_not_followed():
    with Stub(lambda *_: (200, END)) as other:
        moved = 307, b"", {"Location": other.url}
        with Stub(lambda path, *_: (200, {"service": "callreceipt"}) if path == "/healthz" else moved) as stub:
            assert "redirects are not followed" in gate(stub.url)["error"]
    assert not other.requests


def test_a_broken_search_is_never_taken_for_a_whole_or_an_empty_one(healthy):
    whole = json.dumps({"result": request(load(healthy))}).encode() + b"\n"
    for reply in (
        (200, whole[:-9]),
        (200, whole, {"Content-Length": str(len(whole) * 2)}),
        (200, whole + b'{"error":{"message":"storage failed"}}'),
        (404, b"404 page not found"),
        (500, {"error": {"message": "storage failed"}}),
    ):
        with jaeger(*reply) as stub:
            assert gate(healthy, stub.url)["exit_code"] == 2


def test_a_backend_that_is_down_or_misspelt_exits_2():
    assert "cannot be reached" in gate(f"http://127.0.0.1:{free_port()}")["error"]
    assert "not a valid URL" in gate("http://127.0.0.1:port")["error"]
