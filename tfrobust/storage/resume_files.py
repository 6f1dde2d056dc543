"""Identifies the files that a later run resumes from: a checkpoint, a study's results and a training flagfile.

They are identified by their content and not by the manifest, because users edit them and copy them on their own.
"""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAX_JSON_BYTES = 2**28
_MAX_FLAGFILE_BYTES = 2**20
# `train` writes every setting, whereas a handwritten flagfile is unlikely to have all of these.
_GENERATED_FLAGS = {b"--out", b"--checkpoint_seconds", b"--validation_fraction", b"--evidential_kl_weight"}


def _read_prefix(path: Path, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(min(max_bytes, path.stat().st_size))


def _has_json_keys(text: bytes | str, keys: set[str]) -> bool:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and content.keys() >= keys


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.npy") as member:
            return _has_json_keys(str(np.lib.format.read_array(member)), {"format", "identity"})
    except (zipfile.BadZipFile, OSError, KeyError, ValueError):
        return False


def _is_study_file(path: Path) -> bool:
    return _has_json_keys(_read_prefix(path, _MAX_JSON_BYTES), {"format", "settings", "runs"})


def _is_generated_flagfile(path: Path) -> bool:
    lines = _read_prefix(path, _MAX_FLAGFILE_BYTES).strip().splitlines()
    flags = {line.partition(b"=")[0] for line in lines}
    return flags >= _GENERATED_FLAGS and all(line.startswith(b"--") for line in lines)


class ResumeFile(NamedTuple):
    """A kind of resume file: the `command` that writes it, and a predicate that validates the content at a path."""

    command: str
    is_valid: Callable[[Path], bool]


RESUME_FILES = {
    "checkpoint.npz": ResumeFile("train", _is_checkpoint),
    "train.flags": ResumeFile("train", _is_generated_flagfile),
    "numbers.json": ResumeFile("reproduce", _is_study_file),
}


def is_resume_file(directory: Path, name: str) -> bool:
    """Returns whether the file `name` in `directory` is one of `RESUME_FILES` and has valid content, in any format."""
    return name in RESUME_FILES and (directory / name).is_file() and RESUME_FILES[name].is_valid(directory / name)
