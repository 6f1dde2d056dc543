"""Removes the directories of the user's machine from results that are written to files."""

import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

ELIDED_DIRECTORY = "..."
_PACKAGE_DIRECTORY = Path(__file__).parent.parent


def is_absolute_path(path: str) -> bool:
    """Returns whether `path` is absolute once `~` is expanded."""
    return os.path.isabs(os.path.expanduser(path))


def _list_directories(sources: Iterable[Any]) -> list[str]:
    """Returns the directories to redact for `sources`, longest first, in every spelling that a message may use."""
    # Error messages of other libraries name source files, which are in these directories.
    directories = {os.path.expanduser("~"), os.getcwd(), sys.prefix, sys.base_prefix, str(_PACKAGE_DIRECTORY.parent)}
    for path in (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)):
        expanded_path = os.path.expanduser(path)
        spellings = (path.rstrip("/" + os.sep), os.path.abspath(expanded_path), os.path.realpath(expanded_path))
        directories.update(map(os.path.dirname, spellings))
    non_root_directories = (name for name in directories if os.path.dirname(name) != name)
    return sorted(filter(is_absolute_path, non_root_directories), key=len, reverse=True)


def redact_paths(content: Any, sources: Iterable[Any], preserved: Collection[str] = ()) -> Any:
    """Returns a copy of JSON `content` whose strings have `...` for the directory of each absolute path in `sources`.

    >>> redact_paths({"notes": ["/home/ann/scans/test has no labels."]}, ["/home/ann/scans/test"])
    {'notes': ['.../test has no labels.']}

    Args:
        content: JSON data.
        sources: The models and datasets of the run. Those that are not paths are ignored.
        preserved: Strings to leave unchanged, such as those that refer to keys. Keys are never changed.
    """
    directories = "|".join(map(re.escape, _list_directories(sources)))
    pattern = re.compile(rf"(?<![\w.+/\\])(?:{directories})(?=[/\\])")

    def redact(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: redact(item) for key, item in value.items()}
        if isinstance(value, list):
            return [redact(item) for item in value]
        return pattern.sub(ELIDED_DIRECTORY, value) if isinstance(value, str) and value not in preserved else value

    return redact(content)
