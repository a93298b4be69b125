import hashlib
from urllib.parse import urlencode

import pytest

import otel_callreceipt as cr
from otel_callreceipt.integrations import hosted, twilio, vapi
from otel_callreceipt.integrations.vapi import SignatureError
from tests.providers import payloads as p

URL = "https://calls.example.com/hooks/twilio?tenant=a%20b"


@pytest.mark.parametrize(("name", "window"), [("vapi", 300), ("retell", 300), ("elevenlabs", 1800)])
def test_timed_signatures(name, window):
    verify = hosted.load(name).verify
    body, headers = p.signed(name, {"a": "é"}, "key", age=window - 30)
    verify(headers, body, "key")
    for refused in (
        (headers, body + b" ", "key"),
        (headers, body, "another"),
        ({}, body, "key"),
        (dict.fromkeys(headers, "v=é,d=é,t=\ud800,v0=é"), body, "key"),
        *((*p.signed(name, {}, "key", age=age)[::-1], "key") for age in (window + 30, -window - 30)),
    ):
        with pytest.raises(SignatureError):
            verify(*refused)
    with pytest.raises(cr.ConfigError, match="empty"):
        verify(*p.signed(name, {}, "")[::-1], "")


@pytest.mark.parametrize("headers", [{"X-Vapi-Secret": "key"}, {"authorization": "Bearer key"}])
def test_vapi_shared_secrets(headers):
    vapi.verify(headers, b"{}", "key")
    with pytest.raises(SignatureError):
        vapi.verify(headers, b"{}", "key2")


def test_twilio_as_its_own_sdk_signs():
    from twilio.request_validator import RequestValidator

    sign, form = RequestValidator("key").compute_signature, p.twilio("completed", ToCity="Zürich & more")
    body = urlencode(form).encode()
    for url in (URL, URL.replace(".com", ".com:443")):
        twilio.verify({"X-Twilio-Signature": sign(url, form)}, body, "key", url=URL)
    settings = {"X-Twilio-Webhooks-Signature-Settings": "key=k1,algorithm=HMAC_SHA256"}
    twilio.verify({"X-Twilio-Signature": sign(URL, form, "HMAC_SHA256"), **settings}, body, "key", url=URL)
    hashed = f"{URL}&bodySHA256={hashlib.sha256(b'{}').hexdigest()}"
    twilio.verify({"X-Twilio-Signature": sign(hashed, {})}, b"{}", "key", url=hashed)

    headers = {"X-Twilio-Signature": sign(URL, form)}
    for given, sent, url in (
        ({}, body, URL),
        (headers, body + b"&AnsweredBy=human", URL),
        (headers, b"\xff", URL),
        (headers, body, URL.replace("https", "http")),
        (headers, body, URL.partition("?")[0]),
        (headers, body, "https://host:port/"),
        (headers | {"X-Twilio-Webhooks-Signature-Settings": "algorithm=MD5"}, body, URL),
        ({"X-Twilio-Signature": sign(hashed, {})}, b"[]", hashed),
        ({"X-Twilio-Signature": sign(URL, {})}, b'{"CallSid": "CA1"}', URL),
    ):
        with pytest.raises(SignatureError):
            twilio.verify(given, sent, "key", url=url)
