"""Read-only access to a directory or a zip file. Paths are relative to its root and separated by "/"."""

import collections
import os
import posixpath
import shutil
import stat
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import IO, NamedTuple, Protocol, override

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.storage.manifest import STATE_DIRECTORY
from tfrobust.storage.output_directory import is_output_directory, list_managed_files

MAX_FILES = 5_000_000
MAX_IMAGE_FILE_BYTES = 2**30
MAX_EXTRACTED_BYTES = 16 * 2**30
MAX_DEPTH = 32
SYSTEM_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


class DirectoryListing(NamedTuple):
    """The entry names of one directory, without tfrobust's output files. Only `directories` is sorted."""

    directories: list[str]
    files: list[str]


class FileSystem(Protocol):
    """Read-only files by relative path. The root is ""."""

    def list_directory(self, directory: str, *, include_hidden: bool = False) -> DirectoryListing:
        """Lists `directory`. `include_hidden` adds the entries for which `is_hidden` is true."""

    def is_file(self, path: str) -> bool:
        """Returns whether `path` is a regular file."""

    def describe(self, path: str) -> str:
        """Returns the name of `path` in messages."""

    def open_image(self, path: str) -> IO[bytes]:
        """Opens `path` for reading. Raises `ValueError` if it exceeds `MAX_IMAGE_FILE_BYTES`."""

    def get_local_path(self, path: str) -> Path:
        """Returns a path on disk with the content of `path`, which is valid as long as this object exists."""


def is_hidden(name: str) -> bool:
    """Returns whether `name` is that of a hidden or system file or directory."""
    return name.startswith((".", "~$")) or name in SYSTEM_DIRECTORIES


def _list_output_names(directory: Path) -> set[str]:
    """Returns the names of tfrobust's output files in `directory`, and of subdirectories that contain only those."""
    managed_files = list_managed_files(directory)
    names = {file.relative_to(directory).parts[0] for file in managed_files}
    if "saved_model.pb" in names:
        names.add("assets")
    return {
        name for name in names if all(path in managed_files or path.is_dir() for path in (directory / name).rglob("*"))
    }


def _validate_depth(file_system: FileSystem, directory: str) -> None:
    if directory.count("/") >= MAX_DEPTH:
        raise InputError(f"{file_system.describe(directory)} is nested over {MAX_DEPTH} directories deep, the limit.")


def _validate_image_file_size(byte_count: int) -> None:
    if byte_count > MAX_IMAGE_FILE_BYTES:
        raise ValueError(f"the file has {byte_count:,} bytes, over the limit of {MAX_IMAGE_FILE_BYTES // 2**30} GiB")


class LocalFileSystem(FileSystem):
    """A `FileSystem` of a directory on disk. Symbolic links are followed unless they form a cycle."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @override
    def list_directory(self, directory: str, *, include_hidden: bool = False) -> DirectoryListing:
        _validate_depth(self, directory)
        path = self._root / directory
        listing = DirectoryListing([], [])
        with as_input_error(f"Cannot list the directory {path}"), os.scandir(path) as entries:
            output_names = _list_output_names(path)
            for entry in entries:
                if (is_hidden(entry.name) and not include_hidden) or entry.name in output_names:
                    continue
                if not entry.is_dir():
                    listing.files.append(entry.name)
                    continue
                is_cycle = entry.is_symlink() and self._is_cyclic_link(directory, entry.path)
                if not is_cycle and not is_output_directory(entry):
                    listing.directories.append(entry.name)
        listing.directories.sort()
        return listing

    @override
    def is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._root, path))

    @override
    def describe(self, path: str) -> str:
        return os.path.join(self._root, path) if path else str(self._root)

    @override
    def open_image(self, path: str) -> IO[bytes]:
        status = os.stat(path := os.path.join(self._root, path))
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("the path is not a regular file")
        _validate_image_file_size(status.st_size)
        return open(path, "rb")

    @override
    def get_local_path(self, path: str) -> Path:
        if not self.is_file(path):
            raise InputError(f"{self.describe(path)} is a broken link, or not a regular file. Repair or remove it.")
        return self._root / path

    def _is_cyclic_link(self, directory: str, link: str) -> bool:
        target = Path(link).resolve()
        return any(
            (self._root / ancestor).resolve().is_relative_to(target) for ancestor in Path(directory, "link").parents
        )


class ZipFileSystem(FileSystem):
    """A `FileSystem` of a zip file. Images are read from the archive, and other files are extracted on demand."""

    def __init__(self, path: Path, name: str) -> None:
        self._name = name
        self._extracted_files = dict[str, IO[bytes]]()
        with as_input_error(f"{name} is not a readable zip file", "Download or create it again."):
            file = path.open("rb")
            weakref.finalize(self, file.close)
            try:  # macOS writes names in UTF-8 without setting the flag for it.
                self._archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
            except UnicodeDecodeError:
                self._archive = zipfile.ZipFile(file)
        members = self._archive.infolist()
        if len(members) > MAX_FILES:
            raise InputError(f"{name} has {len(members):,} files, over the limit of {MAX_FILES:,}. Pass a subset.")
        if any(member.flag_bits & 1 for member in members):
            raise InputError(f"{name} is encrypted. Extract it, and pass the directory.")
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._subdirectories: dict[str, set[str]] = collections.defaultdict(set)
        self._files: dict[str, list[str]] = collections.defaultdict(list)
        for member in members:
            self._index_member(member)

    def _index_member(self, member: zipfile.ZipInfo) -> None:
        member_name = member.filename.replace("\\", "/")
        path = posixpath.normpath(f"/{member_name}").lstrip("/")
        directory, name = posixpath.split(path)
        if member_name.endswith("/"):
            directory = path
        elif self._members.setdefault(path, member) is member:
            self._files[directory].append(name)
        while directory:
            directory, name = posixpath.split(directory)
            if name in self._subdirectories[directory]:
                break
            self._subdirectories[directory].add(name)

    @override
    def list_directory(self, directory: str, *, include_hidden: bool = False) -> DirectoryListing:
        _validate_depth(self, directory)
        directories = [
            name for name in self._subdirectories.get(directory, ()) if include_hidden or not is_hidden(name)
        ]
        directories = [
            name
            for name in directories
            if not self.is_file(posixpath.join(directory, name, STATE_DIRECTORY, "dedicated"))
        ]
        return DirectoryListing(
            sorted(directories),
            [name for name in self._files.get(directory, ()) if include_hidden or not is_hidden(name)],
        )

    @override
    def is_file(self, path: str) -> bool:
        return path in self._members

    @override
    def describe(self, path: str) -> str:
        return f"{self._name}/{path}" if path else self._name

    @override
    def open_image(self, path: str) -> IO[bytes]:
        _validate_image_file_size(self._members[path].file_size)
        return self._archive.open(self._members[path])

    @override
    def get_local_path(self, path: str) -> Path:
        if path not in self._extracted_files:
            member = self._members[path]
            if (
                member.file_size
                + sum(self._members[extracted_path].file_size for extracted_path in self._extracted_files)
                > MAX_EXTRACTED_BYTES
            ):
                raise InputError(
                    f"Extracting {self.describe(path)} would exceed the limit of {MAX_EXTRACTED_BYTES // 2**30} GiB. "
                    "If the zip file is valid, extract it and pass the directory."
                )
            with as_input_error(f"Cannot extract {self.describe(path)}"), self._archive.open(member) as member_file:
                temporary_file = tempfile.NamedTemporaryFile(prefix="tfrobust-")  # noqa: SIM115
                weakref.finalize(self, temporary_file.close)
                shutil.copyfileobj(member_file, temporary_file)
                temporary_file.flush()
            self._extracted_files[path] = temporary_file
        return Path(self._extracted_files[path].name)
