"""Manages `--out`. tfrobust replaces or deletes only files that it wrote, and one run at a time writes to a directory.

The hidden subdirectory `.tfrobust` holds the lock, the manifest, staged files and the result cache.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import overload

from PIL import Image

from tfrobust.core.errors import InputError, format_list, translate_resource_errors
from tfrobust.storage.directory_lock import CACHE_DIRECTORY, DEDICATED_MARKER, STAGING_DIRECTORY, lock_directory
from tfrobust.storage.files import StrPath, sync_file
from tfrobust.storage.manifest import STATE_DIRECTORY, Manifest, ManifestEntry, hash_file, is_contained_path
from tfrobust.storage.resume_files import is_resume_file

_SAVED_MODEL_FILE = "saved_model.pb"
_SAVED_MODEL_SUBDIRECTORIES = ("variables", "assets", "assets.extra")


def _is_model_file(name: str) -> bool:
    return name == _SAVED_MODEL_FILE or name.endswith((".keras", ".tflite"))


def _list_matching_files(manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Returns the candidate files of `manifest` that are in `names`, or in a subdirectory that is."""
    prefixes = tuple(f"{name}/" for name in names)
    return [file for file in manifest.list_candidates() if f"{file}/".startswith(prefixes)]


def _list_files(root: Path, subdirectory: str = "") -> list[str]:
    """Returns the names, relative to `root`, of all files below its `subdirectory`."""
    return sorted(path.relative_to(root).as_posix() for path in (root / subdirectory).rglob("*") if not path.is_dir())


def _iterate_existing_paths(inputs: object) -> Iterator[Path]:
    """Yields the existing paths in `inputs`, a nested structure of lists, tuples and mappings."""
    if isinstance(inputs, str | os.PathLike):
        if os.path.exists(path := os.path.expanduser(inputs)):
            yield Path(path)
    elif isinstance(inputs, Mapping | list | tuple):
        for item in inputs.values() if isinstance(inputs, Mapping) else inputs:
            yield from _iterate_existing_paths(item)


def _resolve_latest_version(path: Path) -> Path:
    """Returns the highest numbered SavedModel version in `path`, or `path` itself if it has none."""
    versions = [file.parent for file in path.glob(f"*/{_SAVED_MODEL_FILE}") if file.parent.name.isdecimal()]
    return max(versions, key=lambda version: int(version.name), default=path).resolve()


class OutputDirectory:
    """A directory that one command has locked for writing. Use `lock_output_directory` to obtain one.

    Attributes:
        path: The path of the directory.
    """

    def __init__(self, path: Path, command: str, output_names: Iterable[str]) -> None:
        self.path = path
        self._command = command
        self._output_names = list(output_names)
        self._written_files: set[str] = set()

    @property
    def cache_directory(self) -> Path:
        """A hidden subdirectory for cached results, which persists between runs."""
        (self.path / CACHE_DIRECTORY).mkdir(exist_ok=True)
        return self.path / CACHE_DIRECTORY

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yields an empty staging directory, whose files move into the output directory if the block succeeds.

        Raises:
            InputError: A staged file would replace one that this command did not write.
        """
        with translate_resource_errors(self.path):
            staging_root = self.path / STAGING_DIRECTORY
            staging_root.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=staging_root, ignore_cleanup_errors=True) as staging_directory:
                yield Path(staging_directory)
                self._commit(Path(staging_directory))

    def remove(self, names: Iterable[str]) -> None:
        """Deletes the files in `names`, or in subdirectories in `names`, that this command wrote."""
        manifest = Manifest(self.path)
        owned_files = [file for file in _list_matching_files(manifest, names) if self._is_owned(file, manifest)]
        for file in owned_files:
            (self.path / file).unlink()
        for name in _SAVED_MODEL_SUBDIRECTORIES if _SAVED_MODEL_FILE in owned_files else ():
            with suppress(OSError):  # A subdirectory that is not empty stays.
                (self.path / name).rmdir()
        if owned_files:
            manifest.update(dict.fromkeys(owned_files))

    @contextmanager
    def _lock(self, inputs: object, *, overwrite: bool) -> Iterator["OutputDirectory"]:
        self._require_inputs_preserved(inputs)
        with lock_directory(self.path), translate_resource_errors(None, self.path):
            self._require_outputs_replaceable(overwrite=overwrite)
            yield self
            self._remove_stale_files()

    def _commit(self, staging_directory: Path) -> None:
        """Moves the files of `staging_directory` into place, the model file last, and lists them in the manifest."""
        files = sorted(_list_files(staging_directory), key=_is_model_file)
        subdirectories = sorted(
            path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*") if path.is_dir()
        )
        manifest = Manifest(self.path)
        self._raise_on_conflicts(
            [name for name in subdirectories if self._has_entry(name) and not self._has_subdirectory(name)], manifest
        )
        replaced_files = [file for file in files if self._has_entry(file)]
        self._raise_on_conflicts([file for file in replaced_files if not self._is_owned(file, manifest)], manifest)
        for file in files:
            sync_file(staging_directory / file)
        new_hashes = {file: [hash_file(staging_directory / file)] for file in files}
        old_hashes = {file: [hash_file(self.path / file)] for file in replaced_files}
        # Both hashes are listed during the move, so that the next run owns every file even if this one is killed.
        manifest.update(
            {file: ManifestEntry(self._command, new_hashes[file] + old_hashes.get(file, [])) for file in files}
        )
        for name in subdirectories:
            (self.path / name).mkdir(exist_ok=True)
        try:
            self._move_files(staging_directory, files)
        except KeyboardInterrupt:  # Finish the move, or the directory would mix the files of two runs.
            self._move_files(staging_directory, [file for file in files if (staging_directory / file).exists()])
            raise
        self._written_files.update(files)
        manifest.update({file: ManifestEntry(self._command, new_hashes[file]) for file in files})

    def _move_files(self, staging_directory: Path, files: list[str]) -> None:
        if _SAVED_MODEL_FILE in files:  # If the process is killed, the old graph must not load with the new weights.
            (self.path / _SAVED_MODEL_FILE).unlink(missing_ok=True)
        for file in files:
            (staging_directory / file).replace(self.path / file)

    def _has_entry(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def _has_subdirectory(self, name: str) -> bool:
        return is_contained_path(self.path, name) and (self.path / name).is_dir()

    def _is_owned(self, file: str, manifest: Manifest) -> bool:
        return manifest.get_owner(file) == self._command

    def _raise_on_conflicts(self, conflicting_files: list[str], manifest: Manifest) -> None:
        """Raises an `InputError` that lists `conflicting_files`, if there are any."""
        if not conflicting_files:
            return
        if owner := manifest.get_owner(conflicting_files[0]):
            origin = f"`tfrobust {owner}` wrote"
        else:
            origin = "tfrobust did not write, or which changed since"
        pronoun = "them" if len(conflicting_files) > 1 else "it"
        raise InputError(
            f"{self.path} contains {format_list(conflicting_files, 8)}, which {origin}. `tfrobust {self._command}` "
            f"would have to overwrite {pronoun}. Choose another --out, or move {pronoun} elsewhere."
        )

    def _require_inputs_preserved(self, inputs: object) -> None:
        """Raises an `InputError` if an output of the command would replace one of the paths in `inputs`."""
        directory = self.path.resolve()
        replaces_model = any(_is_model_file(name) and self._has_entry(name) for name in self._output_names)
        for input_path in _iterate_existing_paths(inputs):
            resolved_path = input_path.resolve()
            is_replaced_model = replaces_model and directory in (resolved_path, _resolve_latest_version(resolved_path))
            if is_replaced_model or any(resolved_path.is_relative_to(directory / name) for name in self._output_names):
                raise InputError(
                    f"`tfrobust {self._command}` reads {input_path}, and writing to {self.path} would replace it. "
                    "Choose another --out."
                )

    def _require_outputs_replaceable(self, *, overwrite: bool) -> None:
        """Raises an `InputError` if an output name is taken by a foreign file, or by a model without `overwrite`."""
        manifest = Manifest(self.path)
        existing_names = [name for name in self._output_names if self._has_entry(name)]
        subdirectories = [
            name for name in existing_names if name in _SAVED_MODEL_SUBDIRECTORIES and self._has_subdirectory(name)
        ]
        files = [name for name in existing_names if name not in subdirectories]
        foreign_files = [file for file in files if not self._is_owned(file, manifest)]
        has_owned_model = any(_is_model_file(file) and file not in foreign_files for file in files)
        for subdirectory in subdirectories:
            nested_files = _list_files(self.path, subdirectory)
            if has_owned_model:  # Files that the user added to an export, such as warmup requests, are preserved.
                nested_files = [file for file in nested_files if file in manifest.entries]
            foreign_files += [file for file in nested_files if not self._is_owned(file, manifest)]
        self._raise_on_conflicts(foreign_files, manifest)
        if has_owned_model and not overwrite:
            result = "a finished training run" if self._command == "train" else "a finished export"
            raise InputError(f"{self.path} contains {result}. Add --overwrite to replace it, or choose another --out.")

    def _remove_stale_files(self) -> None:
        """Removes the outputs of an earlier run that this run did not rewrite, except for resume files."""
        if self._written_files:
            files = set(_list_matching_files(Manifest(self.path), self._output_names)) - self._written_files
            self.remove(file for file in files if not is_resume_file(self.path, file))


@overload
def lock_output_directory(
    out: StrPath, command: str, output_names: Iterable[str], inputs: object = (), *, overwrite: bool = True
) -> AbstractContextManager[OutputDirectory]: ...
@overload
def lock_output_directory(
    out: None, command: str, output_names: Iterable[str], inputs: object = (), *, overwrite: bool = True
) -> AbstractContextManager[None]: ...
def lock_output_directory(
    out: StrPath | None, command: str, output_names: Iterable[str], inputs: object = (), *, overwrite: bool = True
) -> AbstractContextManager[OutputDirectory | None]:
    """Locks `out` for the duration of a `with` block, and fails before the block if `command` may not write there.

    If the block succeeds and writes a file, the command's earlier outputs that it did not rewrite are removed, except
    for those that a run resumes from. If it writes nothing, no directory is left behind.

    >>> with tempfile.TemporaryDirectory() as out, lock_output_directory(out, "check", ["report.json"]) as directory:
    ...     with directory.stage_files() as staging_directory:
    ...         _ = (staging_directory / "report.json").write_text("{}")
    ...     [path.name for path in list_managed_files(directory.path)]
    ['report.json']

    Args:
        out: The path of the directory, or None to write nothing.
        command: The name of the command that owns the outputs. It never replaces those of another command.
        output_names: Every file that the command may write or remove, and the subdirectories of a SavedModel.
        inputs: The models and files that the command reads, in nested lists or dicts. Values that are not paths are
            ignored. A directory stands for the model in it.
        overwrite: Whether to replace a model that the command wrote earlier.

    Returns:
        A context manager that yields the `OutputDirectory`, or None if `out` is None.

    Raises:
        InputError: An output name is taken by a foreign file or by an input, or another run holds the lock.
        MachineError: A disk or the memory filled up within the block.
    """
    if out is None:
        return translate_resource_errors()
    return OutputDirectory(Path(os.path.expanduser(out)), command, output_names)._lock(inputs, overwrite=overwrite)


def list_managed_files(directory: StrPath) -> set[Path]:
    """Returns the paths of the unmodified files that tfrobust wrote with `directory` as its `--out`."""
    manifest = Manifest(Path(directory))
    return {Path(directory, name) for name in manifest.list_candidates() if manifest.get_owner(name)}


def is_output_directory(directory: StrPath) -> bool:
    """Returns whether `directory`, found inside a dataset, holds tfrobust's results and is thus no class or split.

    A directory with the user's images is not an output directory, even if it was also used as `--out`. For such a
    directory, exclude `list_managed_files` instead.
    """
    directory = Path(directory)
    if (directory / DEDICATED_MARKER).exists():
        return True
    managed_files = list_managed_files(directory)
    has_results = bool(managed_files) or (directory / STATE_DIRECTORY).is_dir()
    image_suffixes = {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if Image.MIME.get(image_format, "").startswith("image")
    }
    with os.scandir(directory) as entries:
        for path in (Path(entry) for entry in entries if not entry.name.startswith(".")):
            if path.is_dir() and not path.is_symlink() and is_output_directory(path):
                has_results = True
            elif any(
                file.suffix.lower() in image_suffixes and file not in managed_files
                for file in (path.rglob("*") if path.is_dir() else [path])
            ):
                return False
    return has_results
