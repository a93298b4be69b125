"""One text for equal arguments, in every process."""

import dataclasses
import json
from collections.abc import Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from uuid import UUID

from pydantic import BaseModel

MAX_DEPTH = 50


class NoCanonicalForm(TypeError):
    pass


def canonical(value: object, depth: int = 0) -> str:
    """The same for `1` and `1.0`, lists and tuples, and any order of a dict or set; different for `1` and `"1"`."""
    if depth > MAX_DEPTH:
        raise NoCanonicalForm(f"a value nested more than {MAX_DEPTH} deep")
    depth += 1
    match value:
        case Enum():
            return canonical(value.value, depth)
        case None | bool() | str():
            return json.dumps(value)
        case int() | float() | Decimal():
            number = Decimal(str(value)) if isinstance(value, float) else Decimal(value)
            return str(number.normalize(Context(prec=len(number.as_tuple().digits) + 1))) if number else "0"
        case Mapping():
            return (
                "{" + ",".join(sorted(f"{canonical(k, depth)}:{canonical(v, depth)}" for k, v in value.items())) + "}"
            )
        case list() | tuple():
            return "[" + ",".join(canonical(item, depth) for item in value) + "]"
        case Set():
            return "<" + ",".join(sorted(canonical(item, depth) for item in value)) + ">"
        case datetime() if value.utcoffset() is not None:
            return json.dumps(value.astimezone(UTC).isoformat())
        case date() | time():
            return json.dumps(value.isoformat())
        case UUID() | PurePath() | timedelta() | IPv4Address() | IPv6Address():
            return json.dumps(str(value))
        case bytes() | bytearray():
            return "x" + value.hex()
        case BaseModel():
            return type(value).__name__ + canonical(dict(value), depth)
        case _ if type(value).__module__ == "pydantic.networks":
            return json.dumps(str(value))
        case _ if type(value).__module__ == "pydantic.types" and hasattr(value, "get_secret_value"):
            return canonical(value.get_secret_value(), depth)
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return type(value).__name__ + canonical(fields, depth)
    raise NoCanonicalForm(f"a value of type {type(value).__name__}")
