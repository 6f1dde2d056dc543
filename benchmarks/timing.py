"""Measures the time of calls, and the time and peak memory of processes."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

# A child process inherits its parent's peak memory as a baseline, so a small intermediate process launches it.
_LAUNCHER_CODE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ResourceUsage(NamedTuple):
    """The wall-clock time and the peak resident memory of a process."""

    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"

    def format_relative_to(self, baseline: Self) -> str:
        """Formats the time as a multiple of that of `baseline`, and the memory as a relative change."""
        return f"{self.seconds / baseline.seconds:.1f}× the time, {self.megabytes / baseline.megabytes - 1:+.0%} memory"


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[float, T]:
    """Calls `function(*args, **kwargs)`, and returns the wall-clock seconds and the result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_process(module: str, *arguments: Any) -> ResourceUsage:
    """Runs `python -m module` with `arguments`, and returns its resource usage.

    Raises:
        RuntimeError: If the process fails. The message is its standard error.
    """
    command = [sys.executable, "-c", _LAUNCHER_CODE, sys.executable, "-m", module, *map(str, arguments)]
    seconds, process = time_call(subprocess.run, command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return ResourceUsage(seconds, int(process.stdout) / 1024)
