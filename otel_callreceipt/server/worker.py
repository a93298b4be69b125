"""Judging and exporting run in a process of their own, so that no webhook waits for the interpreter behind them."""

import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..core.errors import CallReceiptError
from ..core.settings import Settings
from ..tracing.processor import SCOPE
from .config import Config
from .service import Service

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
log = logging.getLogger(SCOPE)


@contextmanager
def working(config: Config, settings: Settings) -> Iterator[None]:
    """Keeps a worker running for the block. It stops by itself if this process is killed."""
    stopping = threading.Event()

    def supervise() -> None:
        while not stopping.is_set():
            worker = multiprocessing.get_context("spawn").Process(target=_work, args=(config, settings), daemon=True)
            worker.start()
            while worker.is_alive() and not stopping.wait(0.2):
                pass
            worker.terminate()
            worker.join(8)
            worker.kill()
            if not stopping.wait(1):
                log.error("The worker stopped with status %s, and is being started again", worker.exitcode)

    supervisor = threading.Thread(target=supervise, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()


def _work(config: Config, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both processes
    logging.basicConfig(format=LOG_FORMAT)
    try:
        service = Service(config, settings)
    except CallReceiptError as error:
        log.error("The worker cannot start: %s", error)
        return
    stopping, parent = threading.Event(), multiprocessing.parent_process()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    steps = ((service.judge, 0.2), (service.export, 0.2), (service.watch, 1), (service.expire, 10))
    threads = [threading.Thread(target=_repeat, args=(*step, stopping), daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    while parent and parent.is_alive() and not stopping.is_set():
        parent.join(0.1)
    stopping.set()
    deadline = time.monotonic() + 5
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    service.close()


def _repeat(step: Callable[[], bool], pause: float, stopping: threading.Event) -> None:
    wait: float = 0
    while not stopping.wait(wait):
        try:
            wait = 0.005 if step() else pause
        except Exception as error:
            cause = error if isinstance(error, CallReceiptError) else type(error).__name__
            log.error("The worker could not %s, and will try again: %s", step.__name__, cause)
            wait = max(pause, 2)
