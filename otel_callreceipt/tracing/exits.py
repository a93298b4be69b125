"""Flushing on every way out of a process that lets Python code run."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait

from .threads import in_thread

SIGTERM_SECONDS = 5


def run_at_any_exit(shutdown: Callable[..., None]) -> None:
    """`shutdown` takes an optional number of seconds, and may be called more than once."""
    atexit.unregister(shutdown)
    atexit.register(shutdown)  # hooks run last first: ours must precede that of a provider made before it

    # multiprocessing, and Celery's billiard, end their workers without running exit hooks.
    for package in ("multiprocessing", "billiard"):
        util, process = sys.modules.get(f"{package}.util"), sys.modules.get(f"{package}.process")
        if util and process and process.current_process().name != "MainProcess":
            util.Finalize(None, shutdown, exitpriority=0)

    def on_sigterm(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:  # on another thread, since this one may have been interrupted while it held a lock
            wait([in_thread(shutdown, SIGTERM_SECONDS)], SIGTERM_SECONDS + 1)
        finally:
            signal.raise_signal(number)

    # So does SIGTERM by default, which uvicorn also raises as it ends. Process 1 ignores it instead.
    main = threading.current_thread() is threading.main_thread()
    if main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1:
        signal.signal(signal.SIGTERM, on_sigterm)
