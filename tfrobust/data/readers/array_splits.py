"""Assignment of stored arrays to splits and to the roles of images, labels and class names."""

import dataclasses
import posixpath
from collections.abc import Sequence

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.labels import get_sorted_class_names, with_class_names
from tfrobust.data.naming import get_non_split_tokens, get_specific_tokens, parse_split_name, tokenize_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.array_files import StoredArray, get_stem, is_array_file, is_idx_file, list_arrays
from tfrobust.data.readers.arrays import from_arrays
from tfrobust.data.source import Split

_IMAGES = "images"
_LABELS = "labels"
_CLASS_NAMES = "class names"
_ROLES = dict.fromkeys(("x", "image", "images", "img", "imgs"), _IMAGES)
_ROLES |= dict.fromkeys(("y", "label", "labels", "target", "targets"), _LABELS)
_CLASS_NAME_KEYS = ("classes", "class names", "classnames", "label names", "list classes", "target names")
_AUXILIARY_TOKENS = frozenset(("id", "ids", "index", "indices", "mean", "name", "names", "paths", "pred", "std"))


def _infer_role(name: str, *, strict: bool) -> str | None:
    """Returns the role of an array called `name`, or None. With `strict`, `name` may have no unrelated token."""
    tokens = get_non_split_tokens(name)
    if " ".join(tokens) in _CLASS_NAME_KEYS:
        return _CLASS_NAMES
    roles = {_ROLES[token] for token in tokens if token in _ROLES} or ({_IMAGES} if "data" in tokens else set())
    other_tokens = {token for token in tokens if token not in _ROLES} - {"data", "set"}
    return (
        roles.pop() if len(roles) == 1 and not (other_tokens if strict else other_tokens & _AUXILIARY_TOKENS) else None
    )


def _group_by_split(arrays: Sequence[StoredArray], location: str) -> dict[str, dict[str, StoredArray]]:
    """Groups `arrays` by split and role, according to their keys, or to the file name for a file's only array."""
    arrays_by_split: dict[str, dict[str, StoredArray]] = {}
    for array in arrays:
        role = _infer_role(array.key, strict=True)
        if role is None and sum(other.path == array.path for other in arrays) == 1:
            role = _infer_role(array.stem, strict=False)
        if role is None:
            continue
        split = parse_split_name(array.key) or parse_split_name(array.stem) or ""
        existing = arrays_by_split.setdefault(split, {}).setdefault(role, array)
        is_compressed_duplicate = is_idx_file(posixpath.basename(array.path)) and existing.stem == array.stem
        if existing is not array and role != _CLASS_NAMES and not is_compressed_duplicate:
            raise InputError(
                f"{location} has both {_describe_array(existing)} and {_describe_array(array)} as the {role}. "
                "Expected one array."
            )
    return arrays_by_split


def _describe_array(array: StoredArray) -> str:
    name = posixpath.basename(array.path)
    return f"{array.key} in {name}" if array.key else name


def _make_splits(arrays_by_split: dict[str, dict[str, StoredArray]], options: ReadOptions) -> dict[str, Split]:
    shared_class_names = next(
        (roles[_CLASS_NAMES] for roles in arrays_by_split.values() if _CLASS_NAMES in roles), None
    )

    def make_split(roles: dict[str, StoredArray]) -> Split:
        class_names = roles.get(_CLASS_NAMES, shared_class_names)

        def read_label_array() -> np.ndarray | None:
            return roles[_LABELS].read() if _LABELS in roles and options.is_labeled else None

        def read(max_count: int | None) -> ImageDataset:
            dataset = from_arrays(roles[_IMAGES].read(), read_label_array(), options)
            if class_names and dataset.labels is not None and not dataset.has_directory_labels:
                return with_class_names(dataset, class_names.read(), allow_invalid=options.is_traffic)
            return dataset

        return Split(
            read, lambda: get_sorted_class_names(options.name, read_label_array()), _describe_array(roles[_IMAGES])
        )

    return {name: make_split(roles) for name, roles in arrays_by_split.items() if _IMAGES in roles}


def open_array_files(file_system: FileSystem, paths: Sequence[str], options: ReadOptions) -> dict[str, Split]:
    """Returns the splits in the array files at `paths`, such as `X.npy` and `Y.npy`. Empty if none has images."""
    arrays = [array for path in paths for array in list_arrays(file_system, path)]
    return _make_splits(_group_by_split(arrays, file_system.describe(posixpath.dirname(paths[0]))), options)


def open_array_file(file_system: FileSystem, path: str, options: ReadOptions) -> dict[str, Split]:
    """Returns the splits in the file at `path`. A single array, such as `X.npy`, is paired with its companion file."""
    arrays = list_arrays(file_system, path)
    is_single_array = len(arrays) == 1
    if is_single_array:
        arrays += [
            array
            for companion in _find_companion_files(file_system, path)
            for array in list_arrays(file_system, companion)
        ]
    # A user-specified file serves every purpose, whatever split its name mentions.
    arrays = [dataclasses.replace(array, stem=" ".join(get_non_split_tokens(array.stem))) for array in arrays]
    arrays_by_split = _group_by_split(arrays, file_system.describe(path))
    if len(arrays) == 1:
        if any(_LABELS in roles for roles in arrays_by_split.values()):
            raise InputError(
                f"{file_system.describe(path)} is named as labels, but its directory has no matching image array."
            )
        arrays_by_split = {next(iter(arrays_by_split), ""): {_IMAGES: arrays[0]}}
    splits = _make_splits(arrays_by_split, options)
    if not splits or any(_LABELS in roles and _IMAGES not in roles for roles in arrays_by_split.values()):
        raise InputError(
            f"Cannot identify the images and labels in {file_system.describe(path)}, which contains: "
            f"{format_list(array.key for array in arrays) or 'nothing'}. "
            "Name the arrays x and y, or x_train, y_train, x_test and y_test."
        )
    return splits


def _find_companion_files(file_system: FileSystem, path: str) -> list[str]:
    """Returns the siblings of `path` whose names differ from it only in denoting labels for images, or the reverse."""

    def get_pairing_key(stem: str) -> tuple[object, ...]:
        numbers = [token for token in tokenize_name(stem) if token.isdecimal()]
        return parse_split_name(stem), numbers, [token for token in get_specific_tokens(stem) if token not in _ROLES]

    stem = get_stem(path)
    directory = posixpath.dirname(path)
    companion_role = {_IMAGES: _LABELS, _LABELS: _IMAGES}.get(_infer_role(stem, strict=False) or "")
    sibling_names = sorted(filter(is_array_file, file_system.list_directory(directory).files)) if companion_role else []
    return [
        posixpath.join(directory, name)
        for name in sibling_names
        if _infer_role(get_stem(name), strict=False) == companion_role
        and get_pairing_key(get_stem(name)) == get_pairing_key(stem)
    ]
