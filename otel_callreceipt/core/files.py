"""Text files that users name."""

import os
import sys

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
