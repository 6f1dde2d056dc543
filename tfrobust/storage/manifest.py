"""The manifest of an output directory, which lists the files that tfrobust wrote and their hashes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from tfrobust.core.errors import require_known_format
from tfrobust.storage.files import sync_file, write_json
from tfrobust.storage.resume_files import RESUME_FILES, is_resume_file
from tfrobust.storage.schema import Field, Schema

FORMAT = 2
STATE_DIRECTORY = ".tfrobust"
MANIFEST_PATH = Path(STATE_DIRECTORY, "manifest.json")
TEMPORARY_MANIFEST_PATH = Path(STATE_DIRECTORY, "manifest.new")


@dataclasses.dataclass(frozen=True)
class ManifestEntry:
    """One file in a manifest.

    Attributes:
        command: The command that wrote the file.
        hashes: The SHA-256 of the file. While the file is being replaced, both the new and the old hash are listed.
    """

    command: str
    hashes: list[str]


MANIFEST_ENTRY_SCHEMA = Schema(ManifestEntry, [Field("command", "command"), Field("hashes", "hashes")])


def hash_file(path: Path) -> str:
    """Returns the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_contained_path(directory: Path, name: str) -> bool:
    """Returns whether `name` is a relative path in `directory` that has no `..` component and no symbolic link."""
    components = Path(name).parts
    prefixes = (directory.joinpath(*components[:length]) for length in range(1, len(components) + 1))
    return not Path(name).is_absolute() and ".." not in components and not any(map(Path.is_symlink, prefixes))


class Manifest:
    """A snapshot of the manifest of `directory`. A file's name is its relative path with forward slashes.

    Attributes:
        entries: The listed files by name.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.entries = self._read_entries()

    def _read_entries(self) -> dict[str, ManifestEntry]:
        path = self._directory / MANIFEST_PATH
        try:
            content = json.loads(path.read_bytes())
            stored_format = int(content["format"])
            files = content["files"] if stored_format <= FORMAT else {}
            entries = {name: MANIFEST_ENTRY_SCHEMA.decode(entry) for name, entry in files.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}  # This is safe: a file that is not listed is never replaced or deleted.
        require_known_format(path, stored_format, FORMAT)
        return entries

    def list_candidates(self) -> list[str]:
        """Returns the names of all files for which `get_owner` may return a command."""
        return sorted({*self.entries, *RESUME_FILES})

    def get_owner(self, name: str) -> str | None:
        """Returns the command that wrote the file `name`, or None if it is missing, modified or not from tfrobust."""
        path = self._directory / name
        if not (is_contained_path(self._directory, name) and path.is_file()):
            return None
        if is_resume_file(self._directory, name):
            return RESUME_FILES[name].command
        entry = self.entries.get(name)
        return entry.command if entry and hash_file(path) in entry.hashes else None

    def update(self, changes: Mapping[str, ManifestEntry | None]) -> None:
        """Applies `changes` and replaces the manifest file atomically. A value of None removes the entry."""
        self.entries = {name: entry for name, entry in {**self.entries, **changes}.items() if entry}
        files = {name: MANIFEST_ENTRY_SCHEMA.encode(entry) for name, entry in sorted(self.entries.items())}
        temporary_path = self._directory / TEMPORARY_MANIFEST_PATH
        temporary_path.unlink(missing_ok=True)
        write_json(temporary_path, {"format": FORMAT, "files": files})
        sync_file(temporary_path)
        temporary_path.replace(self._directory / MANIFEST_PATH)
