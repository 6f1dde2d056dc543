"""Weights that `model.save_weights(max_shard_size=...)` split into several HDF5 files with a JSON index."""

import io
import json
import re
from pathlib import Path

import h5py

from tfrobust.backends.tensorflow.loading import safety
from tfrobust.core.errors import InputError

_SHARD_NAME_PATTERN = re.compile(r"(.*)_\d{5}\.weights\.h5")


def is_index(path: Path) -> bool:
    """Returns whether the file at `path` starts like a shard index."""
    if not (path.name.endswith("weights.json") and path.is_file()):
        return False
    with path.open("rb") as file:
        return b'"weight_map"' in file.read(4096)


def resolve_index(path: Path) -> Path:
    """Returns the index file if `path` is a shard, and `path` otherwise."""
    if match := _SHARD_NAME_PATTERN.fullmatch(path.name):
        index = path.with_name(f"{match[1]}.weights.json")
        return index if is_index(index) else path
    return path


def list_weight_files(weights: Path) -> list[Path]:
    """Returns the shards that `weights` lists if it is an index, and `[weights]` otherwise.

    Raises:
        InputError: If a listed shard is not a file in the index's directory.
    """
    if not is_index(weights):
        return [weights]
    safety.require_size(weights.name, weights.stat().st_size, safety.MAX_CONFIG_BYTES)
    entries = json.loads(weights.read_bytes())["weight_map"].values()
    names = sorted({name for entry in entries for name in (entry if isinstance(entry, list) else [entry])})
    for name in names:
        if Path(name).name != name or not (weights.parent / name).is_file():
            raise InputError(
                f"{weights.name} lists the shard {name}, which is not in its directory. Copy all the shards."
            )
    return [weights.parent / name for name in names]


def merge_shards(index: Path, *, trusted: bool) -> io.BytesIO:
    """Merges the shards of `index` into the single HDF5 file that Keras writes without sharding.

    Raises:
        InputError: If the shards exceed the size limit, or refer to other files and are not `trusted`.
    """
    files = list_weight_files(index)
    content = io.BytesIO()
    safety.require_size("The set of shards", sum(path.stat().st_size for path in files))
    with h5py.File(content, "w") as merged:
        for path in files:
            with h5py.File(path) as shard:
                safety.require_safe_weights(shard, trusted=trusted)
                names: list[str] = []
                shard.visit(names.append)
                for name in names:
                    if isinstance(shard[name], h5py.Group):
                        merged.require_group(name).attrs.update(shard[name].attrs)
                    else:
                        shard.copy(name, merged, name)
    return content
