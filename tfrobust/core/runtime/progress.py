"""Progress reporting: a live bar on a terminal, or periodic lines in a log or notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tfrobust.core.errors import escape_control_characters

ProgressCallback = Callable[[int], None]
_LOG_INTERVAL_SECONDS = 10


def log_progress(message: str) -> None:
    """Prints `message` to standard error, with control characters escaped."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)


@contextmanager
def track_progress(label: str, total: int, *, quiet: bool, completed: int = 0) -> Iterator[ProgressCallback]:
    """Yields a callback that advances the progress by a number of work units.

    Args:
        label: The description of the task.
        total: The number of work units in the task.
        quiet: Whether to print nothing.
        completed: The number of units that a resumed task has already completed.
    """
    if quiet:
        yield lambda unit_count: None
    elif sys.stderr.isatty():
        label_column = TextColumn("{task.description}", markup=False)
        columns = (label_column, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left"))
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(escape_control_characters(label), total=total, completed=completed)
            yield lambda unit_count: bar.advance(task, unit_count)
    else:
        yield _make_logging_callback(label, total, completed)


def _make_logging_callback(label: str, total: int, initial_count: int) -> ProgressCallback:
    """Returns a callback that logs the completed percentage and the remaining time at a fixed minimum interval."""
    start_time = time.monotonic()
    last_log_time = start_time
    completed_count = initial_count

    def advance(unit_count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += unit_count
        now = time.monotonic()
        if now - last_log_time >= _LOG_INTERVAL_SECONDS and initial_count < completed_count < total:
            last_log_time = now
            seconds_per_unit = (now - start_time) / (completed_count - initial_count)
            remaining_time = timedelta(seconds=round(seconds_per_unit * (total - completed_count)))
            log_progress(f"{label}: {completed_count / total:.0%}, {remaining_time} left")

    return advance
