"""The packages of the `quality` extra, each loaded when it is first needed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..core.errors import ConfigError


@contextmanager
def from_extra() -> Iterator[None]:
    """Goes around an import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f'{error.name} is missing; install the quality extra: pip install ".[quality]"') from None
