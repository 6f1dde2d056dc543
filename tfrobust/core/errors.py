"""The exceptions that tfrobust raises, and helpers that translate library errors and format messages."""

import difflib
import errno
import os
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tfrobust.core.keywords import format_for_caller

# TensorFlow, HDF5 and ONNX Runtime forward the operating system's message, but not its error number.
_DISK_FULL_MESSAGES = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "No usable temporary directory")
_OUT_OF_MEMORY_MESSAGES = (
    os.strerror(errno.ENOMEM),
    "std::bad_alloc",
    "Failed to allocate memory",
    "Unable to allocate",
    "OOM when allocating",
    "Dst tensor is not initialized",  # TensorFlow could not allocate the GPU's copy of an input.
    "CUDA out of memory",
)
_MAX_SUMMARY_LENGTH = 300

# None stands for the system's temporary directory.
type _Directory = str | os.PathLike[str] | None


class _UserError(Exception):
    """An error whose message names options: as flags on the command line, and as keyword arguments in Python."""

    ag_pass_through = True  # AutoGraph would otherwise wrap the message in a source listing.

    @property
    def message(self) -> str:
        """The message in flag syntax. Use it for text that is stored or sent to another process."""
        return " ".join(map(str, self.args))

    def __str__(self) -> str:
        return format_for_caller(self.message)


class InputError(_UserError, ValueError):
    """An invalid argument, model or dataset. The message gives the cause and the option that fixes it.

    >>> print(InputError("The pixel range cannot be inferred. Pass --input_range=0:1."))
    The pixel range cannot be inferred. Pass input_range="0:1".
    """


class MachineError(_UserError):
    """A resource error, such as a full disk or exhausted memory. The models and the data are not the cause.

    >>> print(MachineError("Out of memory.").report)
    None

    Attributes:
        report: The report of a `check` or `monitor` run that had finished its evaluation, or None.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class DiskFullError(MachineError, OSError):
    """A file could not be written because the disk is full."""


class OutOfMemoryError(MachineError, MemoryError):
    """Host or device memory is exhausted."""


class DivergenceError(InputError):
    """The training loss became NaN or infinite."""


class CheckSkippedError(Exception):
    """A check does not apply to this model. The report shows the message as the reason."""


class NotFiniteError(Exception):
    """A model returned NaN or infinity, which invalidates all of its metrics."""


def escape_control_characters(text: object) -> str:
    """Returns `text` with control characters escaped, so that untrusted names cannot inject terminal commands."""
    if str(text).isprintable():
        return str(text)
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in ("Cc", "Cf", "Cs") else char
        for char in str(text)
    )


def summarize_error(error: BaseException) -> str:
    """Returns the message of `error` on one line, truncated and without Keras's ANSI bold sequences."""
    text = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split()) or type(error).__name__
    return text if len(text) <= _MAX_SUMMARY_LENGTH else text[:_MAX_SUMMARY_LENGTH] + "..."


def format_list(items: Iterable[object], max_count: int = 30) -> str:
    """Returns the first `max_count` of `items` joined by commas, followed by the number of omitted ones.

    >>> format_list("abcd", 2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def create_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not in `valid_names`, which suggests the closest match.

    >>> print(create_unknown_name_error("head", "sofmax", ["softmax", "sigmoid"]))
    Unknown head 'sofmax'. Did you mean 'softmax'? Choose from: softmax, sigmoid.
    """
    valid_names = list(valid_names)
    close_matches = difflib.get_close_matches(name, valid_names, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {format_list(valid_names, 40)}.")


def require_known_format(source: object, stored_format: int, max_format: int) -> None:
    """Raises an `InputError` that names `source` if its `stored_format` is greater than `max_format`."""
    if stored_format > max_format:
        raise InputError(
            f"{source} is from a newer tfrobust: it has format {stored_format}, and this version reads up to format "
            f"{max_format}. Upgrade tfrobust to open it."
        )


def _list_error_chain(error: BaseException | None, outer_error: BaseException | None) -> list[BaseException]:
    """Returns `error` and its causes, up to but excluding `outer_error`, which the caller was already handling."""
    chain: list[BaseException] = []
    while error is not None and error is not outer_error and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _get_free_bytes(directory: Path) -> int:
    """Returns the free space on the file system of `directory`, which need not exist yet."""
    return shutil.disk_usage(next(path for path in (directory, *directory.parents) if os.path.exists(path))).free


def _create_disk_full_error(os_message: str, directories: Iterable[_Directory]) -> DiskFullError:
    """Returns an error that names the one of `directories` with the least free space."""
    temporary_directory = Path(tempfile.tempdir or os.environ.get("TMPDIR", "/tmp"))
    paths = (temporary_directory if directory is None else Path(directory).absolute() for directory in directories)
    full_directory = min(paths, key=_get_free_bytes)
    if full_directory == temporary_directory:
        subject = f"The temporary directory {full_directory}"
        hint = "set TMPDIR to a directory on another disk"
    else:
        subject = f"The directory {full_directory}"
        hint = "use a directory on another disk"
    return DiskFullError(f"{subject} is full ({os_message}). Free some space there, or {hint}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports that host or device memory is exhausted."""
    is_memory_error = isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError"
    return is_memory_error or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def _to_resource_error(error: BaseException, directories: Iterable[_Directory]) -> MachineError | None:
    """Returns the `MachineError` that `error` indicates, or None if it has another cause."""
    if isinstance(error, _UserError):  # These messages quote user input, which could match by accident.
        return error if isinstance(error, MachineError) else None
    if os_message := next((message for message in _DISK_FULL_MESSAGES if message in str(error)), None):
        return _create_disk_full_error(os_message, directories)
    if is_out_of_memory(error):
        return OutOfMemoryError(
            "Out of memory. Close other programs, or use fewer images (--limit), smaller ones (--image_size) or a "
            "smaller --batch_size."
        )
    return None


@contextmanager
def translate_resource_errors(*directories: _Directory) -> Iterator[None]:
    """Unwraps resource errors and keyboard interrupts from the exceptions that libraries wrap them in.

    Args:
        *directories: The directories that the block writes to. None, the default, is the temporary directory. A failed
            write does not always report its path, so the message names the directory with the least free space.

    Raises:
        MachineError: The block failed because a disk is full or memory is exhausted.
        KeyboardInterrupt: The block failed because it was interrupted.
    """
    outer_error = sys.exception()
    try:
        yield
    except Exception as error:
        chain = _list_error_chain(error, outer_error)
        if any(isinstance(cause, KeyboardInterrupt) for cause in chain):
            raise KeyboardInterrupt from error
        if not isinstance(error, MachineError):
            for cause in chain:
                if resource_error := _to_resource_error(cause, directories or [None]):
                    raise type(resource_error)(resource_error.message, resource_error.report) from error
        raise


@contextmanager
def as_input_error(prefix: str, hint: str = "") -> Iterator[None]:
    """Converts any exception that a library raises on a user's file into an `InputError`, except resource errors.

    Args:
        prefix: The start of the message, before the library's own.
        hint: A final line that says how to fix the problem.
    """
    try:
        with translate_resource_errors():
            yield
    except (InputError, MachineError, CheckSkippedError):
        raise
    except Exception as error:
        raise InputError(f"{prefix}: {summarize_error(error)}\n{hint}".strip()) from error
