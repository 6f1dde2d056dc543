"""Reads flagfiles, with any line ending, a byte order mark, extra whitespace and quoted values."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfrobust.core.errors import InputError, as_input_error

_FLAG_PATTERN = re.compile(r"(?P<name>--?\w[\w-]*)(?:\s*=\s*|\s+)(?P<value>.*)")
# A second flag, a comment or a line continuation.
_AMBIGUOUS_VALUE_PATTERN = re.compile(r"(^|\s)(--\w|#|\\$)")
_MAX_FILE_SIZE = 2**20


def _strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _read_flagfile(path: Path) -> Iterator[str]:
    """Yields an argument for each line of `path` that is neither empty nor a comment."""
    with as_input_error(f"Cannot read the flagfile {path}", "Check the path, and save the file as UTF-8."):
        if (file_size := path.stat().st_size) > _MAX_FILE_SIZE:
            raise InputError(f"The flagfile {path} has {file_size:,} bytes, over the limit of {_MAX_FILE_SIZE:,}.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith(("#", "//")):
            continue
        if not (match := _FLAG_PATTERN.fullmatch(line)):
            yield _strip_quotes(line)
            continue
        value = _strip_quotes(match["value"])
        if value == match["value"] and _AMBIGUOUS_VALUE_PATTERN.search(value):
            raise InputError(
                f"{path}, line {line_number}: {line}\nExpected one flag or one comment per line, or a quoted value."
            )
        yield f"{match['name']}={value}"


def expand_flagfiles(arguments: Sequence[str], parent_paths: tuple[Path, ...] = ()) -> list[str]:
    """Returns `arguments` with each `--flagfile` replaced by the arguments in its file, recursively.

    Args:
        arguments: Command-line arguments.
        parent_paths: The flagfiles that are being expanded, for detecting a cycle.
    """
    expanded_arguments = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        flag, separator, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            expanded_arguments.append(argument)
            continue
        path = Path(value if separator else next(remaining_arguments, "")).expanduser()
        if path.resolve() in parent_paths:
            raise InputError(f"The flagfile {path} includes itself.")
        expanded_arguments += expand_flagfiles(list(_read_flagfile(path)), (*parent_paths, path.resolve()))
    return expanded_arguments
