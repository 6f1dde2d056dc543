"""Reading of the arrays in `.npy`, `.npz`, HDF5 and IDX files. Pickles are never loaded."""

import dataclasses
import gzip
import math
import posixpath
import re
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO

import numpy as np

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.data.file_systems import FileSystem

MAX_ARRAY_BYTES = 16 * 2**30
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_IDX_NAME = re.compile(r".*(?:train|t10k|test)-(?:images|labels)(?=[-.]idx\d[-.]ubyte(\.gz)?$)")


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A lazily read array in a file.

    Attributes:
        path: The path of the file.
        stem: The file's name without its suffix.
        key: The array's name within the file, or "" if the format has a single array.
        read: Reads the array.
    """

    path: str
    stem: str
    key: str
    read: Callable[[], np.ndarray]


def is_idx_file(name: str) -> bool:
    """Returns whether `name` follows the pattern of MNIST's IDX files."""
    return bool(_IDX_NAME.match(name))


def is_array_file(name: str) -> bool:
    """Returns whether `list_arrays` supports a file named `name`."""
    return name.lower().endswith((".npy", ".npz", *_HDF5_SUFFIXES)) or is_idx_file(name)


def get_stem(path: str) -> str:
    """Returns the file name in `path` without its suffix."""
    name = posixpath.basename(path)
    return match[0] if (match := _IDX_NAME.match(name)) else posixpath.splitext(name)[0]


def list_arrays(file_system: FileSystem, path: str) -> list[StoredArray]:
    """Lists the arrays in the file at `path` without reading them."""
    make_array = partial(StoredArray, path, get_stem(path))
    suffix = posixpath.splitext(path)[1].lower()
    if suffix == ".npz":
        with (
            as_input_error(f"{file_system.describe(path)} is not a readable .npz file"),
            zipfile.ZipFile(file_system.get_local_path(path)) as file,
        ):
            keys = [name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")]
        return [make_array(key, partial(_read_npz, file_system, path, key)) for key in keys]
    if suffix in _HDF5_SUFFIXES:
        return [
            make_array(key, partial(_read_hdf5, file_system, path, key)) for key in _list_hdf5_keys(file_system, path)
        ]
    return [make_array("", partial(_read_npy if suffix == ".npy" else _read_idx, file_system, path))]


def _validate_array_size(location: str, shape: tuple[int, ...], item_size: int) -> None:
    if math.prod(shape) * item_size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{location} declares an array of shape {shape}, over the limit of {MAX_ARRAY_BYTES // 2**30} GiB. "
            "If the file is valid, store the images in class directories."
        )


def _read_array(location: str, file: IO[bytes]) -> np.ndarray:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{location} contains pickled Python objects, which are never loaded. Save numeric arrays, and labels as "
            "np.array(labels, dtype=str)."
        )
    _validate_array_size(location, shape, dtype.itemsize)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npy(file_system: FileSystem, path: str) -> np.ndarray:
    with (
        as_input_error(f"{file_system.describe(path)} is not a readable .npy file"),
        file_system.get_local_path(path).open("rb") as file,
    ):
        return _read_array(file_system.describe(path), file)


def _read_npz(file_system: FileSystem, path: str, key: str) -> np.ndarray:
    with (
        as_input_error(f"{file_system.describe(path)} is not a readable .npz file"),
        zipfile.ZipFile(file_system.get_local_path(path)) as archive,
        archive.open(f"{key}.npy") as file,
    ):
        return _read_array(f"{key} in {file_system.describe(path)}", file)


def _list_hdf5_keys(file_system: FileSystem, path: str) -> list[str]:
    import h5py

    keys: list[str] = []
    with (
        as_input_error(f"{file_system.describe(path)} is not a readable HDF5 file"),
        h5py.File(file_system.get_local_path(path), "r") as file,
    ):
        file.visititems(lambda key, item: keys.append(key) if isinstance(item, h5py.Dataset) else None)
    return keys


def _read_hdf5(file_system: FileSystem, path: str, key: str) -> np.ndarray:
    import h5py

    location = f"{key} in {file_system.describe(path)}"
    with as_input_error(f"Cannot read {location}"), h5py.File(file_system.get_local_path(path), "r") as file:
        dataset = file[key]
        if dataset.is_virtual or dataset.external:
            raise InputError(f"{location} references external files, which are never read. Store the values inline.")
        _validate_array_size(location, dataset.shape, dataset.dtype.itemsize)
        return dataset[()]


def _read_idx(file_system: FileSystem, path: str) -> np.ndarray:
    opener = gzip.open if path.endswith(".gz") else open
    location = file_system.describe(path)
    with (
        as_input_error(f"{location} is truncated or not an IDX file", "Download it again."),
        opener(file_system.get_local_path(path), "rb") as file,
    ):
        magic_number, dtype_code, rank = struct.unpack(">HBB", file.read(4))
        if (magic_number, dtype_code) != (0, 8):
            raise ValueError("the file does not start with the magic number for unsigned bytes")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        _validate_array_size(location, shape, 1)
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
