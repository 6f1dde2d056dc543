"""The lock that gives one run exclusive access to an output directory, and the cleanup around it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tfrobust.core.errors import InputError, translate_resource_errors
from tfrobust.storage.manifest import MANIFEST_PATH, STATE_DIRECTORY, TEMPORARY_MANIFEST_PATH, is_contained_path

STAGING_DIRECTORY = f"{STATE_DIRECTORY}/scratch"
CACHE_DIRECTORY = f"{STATE_DIRECTORY}/cache"
# Marks a directory that was empty when tfrobust first locked it.
DEDICATED_MARKER = f"{STATE_DIRECTORY}/dedicated"
_LOCK_FILE = f"{STATE_DIRECTORY}/lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and holds its lock. The lock is reentrant within a thread, so commands can be nested.

    The files that a killed run had staged are deleted first. If no result is stored by the end of the block, the
    directories that were created are removed again.

    Raises:
        InputError: `directory` is not writable, its state is behind a symbolic link, or another run holds the lock.
    """
    missing_directories = [path for path in (directory, *directory.parents) if not os.path.lexists(path)]
    _validate_directory(directory, missing_directories[-1].parent if missing_directories else directory)
    lock = filelock.FileLock(directory.resolve() / _LOCK_FILE, timeout=0, is_singleton=True)
    try:
        with translate_resource_errors(directory):
            (directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
            lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {directory}. Wait for it to finish, or choose another --out."
        ) from None
    is_outermost = lock.lock_counter == 1
    try:
        if is_outermost:
            shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
            if os.listdir(directory) == [STATE_DIRECTORY]:
                (directory / DEDICATED_MARKER).touch()
        yield
    finally:
        try:
            is_unused = is_outermost and _remove_temporary_files(directory)
        finally:
            lock.release()
        if is_unused:
            with suppress(OSError):  # Windows cannot delete an open file, so this follows the release.
                (directory / _LOCK_FILE).unlink(missing_ok=True)
                for path in (directory / STATE_DIRECTORY, *missing_directories):
                    path.rmdir()


def _validate_directory(directory: Path, existing_ancestor: Path) -> None:
    """Raises an `InputError` unless `existing_ancestor` is writable and no state path in `directory` is a link."""
    if not os.path.isdir(existing_ancestor) or not os.access(existing_ancestor, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write to {directory}: {existing_ancestor} is not a writable directory. Choose another --out."
        )
    for name in (STATE_DIRECTORY, _LOCK_FILE, STAGING_DIRECTORY, CACHE_DIRECTORY, DEDICATED_MARKER):
        if not is_contained_path(directory, name):
            raise InputError(f"{directory / name} is a symbolic link, which tfrobust does not follow. Remove it.")


def _remove_temporary_files(directory: Path) -> bool:
    """Removes staged files. If `directory` stores no result, removes all state but the lock file and returns True."""
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    cache_directory = directory / CACHE_DIRECTORY
    if (directory / MANIFEST_PATH).exists() or any(path.is_file() for path in cache_directory.rglob("*")):
        return False
    shutil.rmtree(cache_directory, ignore_errors=True)
    with suppress(OSError):
        for name in (TEMPORARY_MANIFEST_PATH, DEDICATED_MARKER):
            (directory / name).unlink(missing_ok=True)
    return True
