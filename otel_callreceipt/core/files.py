"""Text files that users name."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

_CHUNK = 1 << 24


def read_text(path: str | os.PathLike[str], limit_mib: int) -> str:
    """A whole UTF-8 file, or standard input for `-`. Raises InputError past the limit."""
    piped, data = path == "-", bytearray()
    too_large = InputError(f"{path}: larger than the limit of {limit_mib} MiB")
    try:
        with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
            if os.fstat(file.fileno()).st_size > limit_mib << 20:
                raise too_large
            while chunk := file.read(_CHUNK):
                data += chunk
                if len(data) > limit_mib << 20:
                    raise too_large
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Gives a draft to write, which becomes `path` only if the block succeeds. A pipe or device is written through."""
    special = os.path.exists(path) and not os.path.isfile(path)
    target = Path(os.path.realpath(path))
    if not special:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".callreceipt-", dir=None if special else target.parent) as folder:
        yield (draft := os.path.join(folder, "draft"))
        if special:
            with open(draft, "rb") as written, open(path, "wb") as stream:
                shutil.copyfileobj(written, stream)
        else:
            os.replace(draft, target)
