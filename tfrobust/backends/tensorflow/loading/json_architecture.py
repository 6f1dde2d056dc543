"""Pairs a JSON architecture with its weights file.

Weights from another training run would load without an error, so two files are paired only if their names match or
there is no alternative.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import h5py

from tfrobust.backends.tensorflow.loading import sharded_weights
from tfrobust.backends.tensorflow.loading.keras_files import SAVE_AGAIN_HINT, translate_parse_errors
from tfrobust.core.errors import InputError, format_list

_ROLE_PATTERN = re.compile(r"weights?|architecture|arch|structure|config|json|h5|hdf5|[\W_]")
_ARCHITECTURE_PATTERN = re.compile(rb'"class_name"\s*:.*"config"\s*:', re.DOTALL)


def is_architecture(path: Path) -> bool:
    """Returns whether the file at `path` starts like the JSON architecture of a Keras model."""
    with path.open("rb") as file:
        header = file.read(4096)
    is_json = header.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    return is_json and b"modelTopology" not in header and bool(_ARCHITECTURE_PATTERN.search(header))


def is_weights_only(path: Path) -> bool:
    """Returns whether the HDF5 file at `path` has no model configuration."""
    with translate_parse_errors(path.name), h5py.File(path) as file:
        return "model_config" not in file.attrs


def _list_files(directory: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in directory.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(path for path in paths if path.is_file())


def find_architectures(directory: Path) -> list[Path]:
    """Returns the JSON architectures in `directory`."""
    return [path for path in _list_files(directory, [".json"]) if is_architecture(path)]


def _match_by_name(path: Path, candidates: Sequence[Path]) -> list[Path]:
    """Returns the `candidates` named like `path`. For `cnn.json`: `cnn.h5`, `cnn.weights.h5`, `cnn_weights.hdf5`."""
    return [
        candidate
        for candidate in candidates
        if _ROLE_PATTERN.sub("", candidate.name.lower()) == _ROLE_PATTERN.sub("", path.name.lower())
    ]


def find_weights(architecture: Path) -> Path:
    """Returns the weights file or shard index that belongs to `architecture`.

    Raises:
        InputError: If there is no match, or more than one.
    """
    siblings = _list_files(architecture.parent, [".h5", ".hdf5"])
    files = sorted({sharded_weights.resolve_index(path) for path in siblings if h5py.is_hdf5(path)})
    matches = _match_by_name(architecture, files)
    if not matches and len(find_architectures(architecture.parent)) <= 1:
        matches = [path for path in files if sharded_weights.is_index(path) or is_weights_only(path)]
    if len(matches) > 1:
        names = format_list((path.name for path in matches), 8)
        raise InputError(f"Several weights files match the architecture ({names}). Pass one of them as the model.")
    if not matches:
        raise InputError(
            "The file contains only an architecture, and no weights file in its directory matches it unambiguously. "
            f"Save the weights in that directory as {architecture.stem}.weights.h5."
        )
    return matches[0]


def find_architecture(weights: Path) -> Path:
    """Returns the architecture that belongs to `weights`.

    Raises:
        InputError: If there is no match, or more than one.
    """
    files = find_architectures(weights.parent)
    matches = _match_by_name(weights, files) or files
    if len(matches) > 1:
        names = format_list(path.name for path in matches)
        raise InputError(
            f"The file contains only weights, and its directory has several architectures ({names}). "
            "Give the weights and their architecture the same file name stem, as in cnn.h5 and cnn.json."
        )
    if not matches:
        raise InputError(
            "The file contains only weights. Save the result of model.to_json() as a .json file in its directory, or "
            f"build the model and load the weights into it. {SAVE_AGAIN_HINT}"
        )
    return matches[0]
