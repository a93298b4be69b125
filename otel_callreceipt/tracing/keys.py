"""Keyed hashes, which stand in for every id that might identify a person."""

import hashlib
import hmac
import json
import re

_OPERATION_ID = re.compile("op_[0-9a-f]{32}")


class Key:
    def __init__(self, secret: str) -> None:
        self._keyed = hmac.new(secret.encode(errors="surrogateescape"), digestmod="sha256")

    def digest(self, purpose: str, *parts: str | int) -> str:
        """32 hex digits. Different purposes, or differently split parts, never collide."""
        digest = self._keyed.copy()  # unlike `hmac.digest`, this never hands the interpreter to another thread
        digest.update(json.dumps([purpose, *parts]).encode())
        return digest.hexdigest()[:32]

    @property
    def fingerprint(self) -> str:
        return self.digest("fingerprint")

    def pseudonym(self, call_id: str) -> str:
        return self.digest("call", call_id)

    def operation_id(self, given: str) -> str:
        """An operation id that is safe to export. Ids that this library made are kept."""
        return given if _OPERATION_ID.fullmatch(given) else "op_" + self.digest("given operation", given)


def trace_ids(pseudonym: str) -> tuple[int, int]:
    """A call's trace id and the id of its `call` span, the same in every process."""
    digest = hashlib.sha256(pseudonym.encode()).digest()
    return int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
