"""A cache of tables and JSON data that persists between runs. It never stores or loads a pickle."""

import contextlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.errors import DiskFullError, translate_resource_errors
from tfrobust.core.results import Table

_HEADER_NAME = "__header__"
_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class ResultCache:
    """A directory with one `.npz` file for each entry. An entry is valid only for the key that it was saved with.

    Args:
        directory: The persistent directory, or None if results need not outlast this run.
        temporary_directory: The fallback if `directory` is None or full, so that a full `--out` does not abort the
            evaluation.

    Attributes:
        is_persistent: Whether the cache is persistent.
        used_names: The names of the entries that this run has loaded or saved.
    """

    def __init__(self, directory: Path | None, temporary_directory: Path) -> None:
        self.is_persistent = directory is not None
        self.used_names: set[str] = set()
        self._directory = directory or temporary_directory
        self._temporary_directory = temporary_directory

    def load(self, name: str, key: str) -> tuple[Table, Any] | None:
        """Returns the table and JSON data of entry `name`, or None if it is missing, corrupt or has another `key`."""
        for directory in dict.fromkeys([self._temporary_directory, self._directory]):
            with contextlib.suppress(*_READ_ERRORS), np.load(directory / f"{name}.npz", allow_pickle=False) as archive:
                header = _read_header(archive)
                if header["key"] == key:
                    table = {column: archive[f"arr_{index}"] for index, column in enumerate(header["columns"])}
                    self.used_names.add(name)
                    return table, header["content"]
        return None

    def save(self, name: str, key: str, table: Table, content: Any = None) -> None:
        """Replaces the entry `name` atomically.

        Args:
            name: The name of the entry, which becomes its file name.
            key: A digest of everything that the entry depends on.
            table: The arrays to store.
            content: The JSON data to store.
        """
        header = json.dumps({"key": key, "columns": list(table), "content": content}).encode()
        arrays = {f"arr_{index}": values for index, values in enumerate(table.values())}
        arrays[_HEADER_NAME] = np.frombuffer(header, np.uint8)
        try:
            _write_archive(self._directory / f"{name}.npz", arrays)
        except DiskFullError:
            _write_archive(self._temporary_directory / f"{name}.npz", arrays)
        self.used_names.add(name)

    def remove_unused(self, pattern: str) -> None:
        """Removes the entries whose name matches the glob `pattern` and is not in `used_names`."""
        for path in self._directory.glob(f"{pattern}.npz"):
            if path.stem not in self.used_names:
                path.unlink()

    def remove_if(self, predicate: Callable[[Any], bool]) -> None:
        """Removes the entries whose JSON data satisfies `predicate` or cannot be read."""
        for path in self._directory.glob("*.npz"):
            with contextlib.suppress(*_READ_ERRORS), np.load(path, allow_pickle=False) as archive:
                if not predicate(_read_header(archive)["content"]):
                    continue
            path.unlink()

    def remove_other_prefixes(self) -> None:
        """Removes the entries whose prefix, the name up to its first hyphen, is that of no entry in `used_names`."""
        prefixes = {name.partition("-")[0] for name in self.used_names}
        for path in self._directory.glob("*.npz"):
            if path.name.partition("-")[0] not in prefixes:
                path.unlink()


def _read_header(archive: np.lib.npyio.NpzFile) -> dict[str, Any]:
    return json.loads(archive[_HEADER_NAME].tobytes())


def _write_archive(path: Path, arrays: dict[str, Any]) -> None:
    """Writes `arrays` to `path` atomically."""
    temporary_path = path.with_name("unfinished.npz")
    with translate_resource_errors(path.parent):
        try:
            path.parent.mkdir(exist_ok=True)
            np.savez(temporary_path, **arrays)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
