"""Making the process ours: signals, a stderr that can vanish, and libraries that talk or spin too much."""

import io
import logging
import math
import os
import signal
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

STOPPED_STATUS = 130
_ECHO_S = 10


class Stopping:
    """A scheduler's SIGTERM and a closed terminal's SIGHUP stop work as Ctrl-C does."""

    def __init__(self) -> None:
        self.is_asked, self._asked_at = False, -math.inf
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._stop)

    def _stop(self, number: int, _: FrameType | None) -> None:
        # A shell passes SIGHUP on just after the terminal has sent its own, which must not cut the saving of
        # finished work short.
        if number == signal.SIGINT or time.monotonic() - self._asked_at > _ECHO_S:
            self.is_asked, self._asked_at = True, time.monotonic()
            raise KeyboardInterrupt


class _Expendable(io.FileIO):
    """Progress that cannot be shown is no reason to fail."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data) or 0
        return len(data)


class _Printer(logging.Handler):
    """The library's log, on stderr and above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), file=sys.stderr)


_PRINTER = _Printer()


def settle_process() -> None:
    if sys.stderr is None:
        # The next file to be opened would otherwise become descriptor 2, and get the libraries' messages.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
    if sys.stderr is sys.__stderr__:
        encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        raw = _Expendable(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal has no ×.
    logger = logging.getLogger("featurestore")
    logger.setLevel(logging.INFO)
    logger.addHandler(_PRINTER)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A damaged file gets a message of ours.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # Its callers bring their own threads.
