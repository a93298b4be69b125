"""The parts of checking a webhook's signature that are the same for every provider."""

import hmac
import time
from collections.abc import Mapping

from ...core.errors import CallReceiptError, ConfigError
from .facts import when

Headers = Mapping[str, str]


class SignatureError(CallReceiptError):
    """The request did not come from the provider, or is too old. Answer 401 and use nothing in it."""


def header(headers: Headers, name: str) -> str:
    """`name` is in lower case; the request's may be in any."""
    found = headers.get(name) or next((value for key, value in headers.items() if key.lower() == name), "")
    return found.strip()


def parts(value: str) -> dict[str, str]:
    """The pairs in `a=1,b=2`."""
    return {name.strip(): content.strip() for name, _, content in (part.partition("=") for part in value.split(","))}


def bearer(headers: Headers) -> str:
    scheme, _, token = header(headers, "authorization").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def raw(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def key_of(secret: str) -> bytes:
    if not isinstance(secret, str) or not secret.strip():
        raise ConfigError("the webhook secret is empty, so anyone could sign with it")
    return raw(secret)


def require(given: str, *valid: str) -> None:
    if not given:
        raise SignatureError("the request is not signed")
    if not any(hmac.compare_digest(raw(given), raw(each)) for each in valid):
        raise SignatureError("the signature or secret does not match")


def require_recent(stamp: str, seconds: float, now: float | None) -> None:
    signed = when(stamp)
    if signed is None or abs((time.time() if now is None else now) - signed / 1000) > seconds:
        raise SignatureError(f"the signature's time is more than {seconds / 60:g} minutes from this machine's")
