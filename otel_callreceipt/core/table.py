"""The base of every table that people write in `callreceipt.toml`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import InputError, explain, suggest


def fold(word: object) -> str:
    """A key without its spelling: `maxFirstResponseMs` and `max-first-response-ms` fold alike."""
    return str(word).strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def respell(values: Mapping[Any, Any], known: list[str] | tuple[str, ...]) -> dict[str, Any]:
    """Give each key its known spelling. Raises ValueError for an unknown key, or one given twice."""
    spellings = {fold(name): name for name in known}
    result: dict[str, Any] = {}
    for key, value in values.items():
        name = spellings.get(fold(key))
        if name is None:
            raise ValueError(f"unknown key {str(key)[:60]!r}; {suggest(str(key), known)}")
        if name in result:
            raise ValueError(f"{name} is given twice, in different spellings")
        result[name] = value
    return result


class Table(BaseModel):
    """Frozen settings that accept any spelling of a key and suggest the nearest for an unknown one."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, values: object) -> object:
        return respell(values, list(cls.model_fields)) if isinstance(values, Mapping) else values

    @classmethod
    def parse(cls, values: object, where: str) -> Self:
        """Validate `values`, or raise an InputError that begins with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{where}: {explain(error)}") from None
