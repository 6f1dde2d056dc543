"""The entry point of `tfrobust`. It defers its imports until the SIGINT handler is installed."""

import gc
import io
import os
import sys

from tfrobust.cli.interrupt import exit_on_interrupt
from tfrobust.core.runtime.gpu_memory import enable_memory_growth


def run_command_line(arguments: list[str]) -> int:
    """Runs the command line `arguments`, which exclude the program's name, and returns the exit status."""
    from tfrobust.cli.dispatch import dispatch_command

    return dispatch_command(arguments)


def _run_and_flush(argv: list[str]) -> int:
    # TensorFlow and Keras allocate a million long-lived objects, and garbage collection over them takes 1 to 2 seconds.
    gc.set_threshold(50_000)
    exit_status = run_command_line(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:  # The error is already reported, but Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return exit_status


def main() -> None:
    """Runs the command line in `sys.argv`, and exits."""
    with exit_on_interrupt():
        from absl import app

        enable_memory_growth()
        if isinstance(sys.stdout, io.TextIOWrapper):  # An encoding without σ or μ must not abort a long run.
            sys.stdout.reconfigure(errors="backslashreplace")
        app.run(_run_and_flush, argv=sys.argv[:1])
