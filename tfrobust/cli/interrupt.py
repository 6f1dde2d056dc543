"""Makes Ctrl-C terminate the program with status 130, in any state.

Python's default handler does not ensure that. It raises `KeyboardInterrupt` only between bytecode instructions, so not
during a long TensorFlow call, and libraries suppress that exception or convert it to another.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

EXIT_INTERRUPTED = 130
_MESSAGE = "Interrupted. Earlier results are intact, and the same command resumes a check, a training run or a study."
_CLEANUP_TIMEOUT_SECONDS = 3
_SHOW_CURSOR_SEQUENCE = b"\x1b[?25h"


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exits the process after SIGINT, when the block has unwound or a timeout has expired.

    Use it once, in the main thread. An abrupt exit is safe, since output files are renamed into place atomically and
    the next run removes temporary files.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # A shell's background job.
        yield
        return
    stderr_descriptor = os.dup(2)  # Standard error is redirected while TensorFlow starts.
    interrupt_event = threading.Event()
    exit_lock = threading.RLock()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def exit_process() -> NoReturn:
        with exit_lock, contextlib.suppress(OSError):
            prefix = _SHOW_CURSOR_SEQUENCE if os.isatty(stderr_descriptor) else b""
            os.write(stderr_descriptor, prefix + f"\n{_MESSAGE}\n".encode())
        os._exit(EXIT_INTERRUPTED)

    def run_watchdog() -> None:
        while (signal_byte := receiver.recv(1)) != bytes([signal.SIGINT]):
            if not signal_byte:
                return
        time.sleep(_CLEANUP_TIMEOUT_SECONDS)
        exit_process()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if interrupt_event.is_set() or _is_importing(frame):  # An extension module can abort if its import raises.
            exit_process()
        interrupt_event.set()
        raise KeyboardInterrupt

    signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, handle_interrupt)
    threading.Thread(target=run_watchdog, daemon=True).start()
    try:
        yield
    finally:
        if interrupt_event.is_set():
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            exit_process()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, lambda signal_number, frame: exit_process())
        sender.close()
