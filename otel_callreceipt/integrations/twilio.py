"""Twilio: status callbacks, answering-machine detection, `Dial` results and call resources."""

import base64
import hashlib
import hmac
from collections.abc import Iterator
from urllib.parse import parse_qs, parse_qsl, urlsplit

from ..core.errors import InputError
from ..core.events import TERMINAL
from ..core.table import fold
from .hosted import facts as f
from .hosted import signatures
from .hosted.facts import Fact, Json, Notice
from .hosted.provider import Provider
from .hosted.signatures import Headers, SignatureError

__all__ = ["SignatureError", "record", "translate", "verify"]

_STATUSES = {"initiated": "queued", "answered": "in-progress", "cancelled": "canceled"}
_STATUSES |= {status: status for status in ("queued", "ringing", "in-progress", *TERMINAL)}
_LEGS = {"queued": "started", "ringing": "started", "in-progress": "connected", "completed": "connected"}


def read(payload: Json) -> Notice:
    fields = {fold(key): value for key, value in payload.items()}
    call_id = f.identifier(fields.get("callsid") or ("status" in fields and fields.get("sid")))
    if call_id is None:
        raise InputError("not a Twilio voice callback or call resource: it has no CallSid")
    status = _status(fields.get("callstatus") or ("callsid" not in fields and fields.get("status")))
    time = f.when(fields.get("timestamp") or fields.get("endtime") or fields.get("starttime"))
    who = f.word(fields.get("answeredby"))
    who = "voicemail" if who.startswith("machine") else who if who in ("human", "fax", "unknown") else ""
    facts = list(f.labels(payload))

    if parent := f.identifier(fields.get("parentcallsid")):  # a dialled leg: its end is not the call's
        facts.append(Fact("transfer", _LEGS.get(status or "queued", "failed"), time, call_id))
        if who and who != "unknown":
            facts.append(Fact("transfer", "human" if who == "human" else "machine", None, call_id))
        return Notice(parent, facts)

    if who:
        facts.append(Fact("answered", who))
    if status:
        facts.append(Fact("status", status, time))
    if status in TERMINAL:
        facts.append(Fact("final"))
    # By default the only callback is the last. `Duration` on a callback is billed minutes.
    seconds = f.number(fields.get("callduration" if "callsid" in fields else "duration"))
    if status == "completed" and seconds:
        facts.append(Fact("status", "in-progress", f.when(time - seconds * 1000) if time else None))
    return Notice(call_id, [*facts, *_dial(fields, time)])


def _status(value: object) -> str | None:
    return _STATUSES.get(f.word(value).replace("_", "-"))


def _dial(fields: Json, time: float | None) -> Iterator[Fact]:
    """A screened leg that voicemail takes is `completed`, but was never bridged."""
    if status := _status(fields.get("dialcallstatus")):
        unbridged = str(fields.get("dialbridged")).lower() == "false"
        state = "failed" if unbridged else _LEGS.get(status, "failed")
        yield Fact("transfer", state, time, f.identifier(fields.get("dialcallsid")) or "")


def verify(headers: Headers, body: bytes, secret: str, *, url: str) -> None:
    """Raises SignatureError unless Twilio signed this body for `url`: the public one, with its query, as you gave
    it to Twilio. `secret` is the auth token or the shared key. The scheme has no time, so a repeat verifies."""
    key = signatures.key_of(secret)
    settings = signatures.parts(signatures.header(headers, "x-twilio-webhooks-signature-settings"))
    digest = {"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"}.get(settings.get("algorithm", "HMAC_SHA1").upper())
    if digest is None:
        raise SignatureError("the signature's algorithm is not supported")
    try:
        address = urlsplit(url)
        host = address.netloc.rpartition(":")[0] if address.port else address.netloc
        port = address.port or (443 if address.scheme == "https" else 80)
        if hashes := parse_qs(address.query).get("bodySHA256"):
            signatures.require(hashes[0], hashlib.sha256(body).hexdigest())
            fields = ""
        else:
            pairs = parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=1000)
            fields = "".join(name + value for name, value in sorted(set(pairs)))
    except ValueError:
        raise SignatureError("the URL or the form cannot be read") from None
    # Twilio signs sometimes with the port and sometimes without.
    signed = (address._replace(netloc=netloc, fragment="").geturl() + fields for netloc in (host, f"{host}:{port}"))
    valid = (base64.b64encode(hmac.digest(key, signatures.raw(text), digest)).decode() for text in signed)
    signatures.require(signatures.header(headers, "x-twilio-signature"), *valid)


PROVIDER = Provider("Twilio", read, verify)
translate, record = PROVIDER.translate, PROVIDER.record
