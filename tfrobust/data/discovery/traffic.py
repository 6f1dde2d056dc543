"""A directory of production inputs, in which every image counts whatever its file and directories are called."""

import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Sequence

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import normalize_class_name
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.discovery.layout import MAX_PREVIEW_COUNT, DatasetLayout
from tfrobust.data.file_systems import SYSTEM_DIRECTORIES, FileSystem, is_hidden
from tfrobust.data.images.decoding import UnreadableImageError, has_image_signature, translate_decoding_errors
from tfrobust.data.labels import NamedLabels
from tfrobust.data.naming import parse_split_name
from tfrobust.data.options import DIRECTORY_LABELS, ReadOptions
from tfrobust.data.readers.data_files import is_data_file, is_table
from tfrobust.data.readers.encoded_images import from_encoded_images
from tfrobust.data.readers.image_directories import FileSystemImages, is_image
from tfrobust.data.source import Split
from tfrobust.storage.manifest import STATE_DIRECTORY

_TOOL_DIRECTORY = re.compile(r"\.(cache|dvc|git|hg|ipynb_checkpoints|snapshots?|svn|thumbnails|Trash.*|venv)")


@dataclasses.dataclass
class _Inventory:
    """The files below a directory."""

    images: FileSystemImages
    other_paths: list[str] = dataclasses.field(default_factory=list)
    skipped_directories: list[str] = dataclasses.field(default_factory=list)
    has_training_directory: bool = False

    def scan(self, file_system: FileSystem, directory: str) -> None:
        """Adds the files below `directory`, sorted by name within each directory."""
        entries = file_system.list_directory(directory, include_hidden=True)
        subdirectories = set(entries.directories)
        for name in sorted([*entries.files, *entries.directories]):
            path = posixpath.join(directory, name)
            if name not in subdirectories:
                (self.images if _is_image_file(file_system, path) else self.other_paths).extend([path])
            elif name in SYSTEM_DIRECTORIES or _TOOL_DIRECTORY.fullmatch(name):
                self.skipped_directories.append(path)
            elif name != STATE_DIRECTORY:
                self.has_training_directory |= parse_split_name(name) == "train"
                self.scan(file_system, path)


def _is_image_file(file_system: FileSystem, path: str) -> bool:
    """Returns whether `path` has an image's signature, or an image's suffix without being hidden as `._a.jpg` is."""
    name = posixpath.basename(path)
    if is_image(name) and not is_hidden(name):
        return True
    with (
        contextlib.suppress(UnreadableImageError),
        translate_decoding_errors(path),
        file_system.open_image(path) as file,
    ):
        return has_image_signature(file)
    return False


def find_traffic_splits(file_system: FileSystem, directory: str, options: ReadOptions) -> dict[str, Split]:
    """Returns every image below `directory` as the split "", with the labels that tables there give.

    If `directory` is a labeled dataset, its training split is returned as "train" and excluded from "". A directory of
    arrays, Parquet files or zip files is read as any other source is.
    """
    inventory = _Inventory(FileSystemImages(file_system))
    inventory.scan(file_system, directory)
    files = inventory.images
    location = file_system.describe(directory)
    data_paths = [path for path in inventory.other_paths if not is_hidden(posixpath.basename(path))]
    data_paths = [path for path in data_paths if is_data_file(posixpath.basename(path))]
    table_paths = list(filter(is_table, data_paths))
    if not len(files):
        return DatasetLayout(file_system, options).find_splits(directory)
    if len(files) <= MAX_PREVIEW_COUNT and len(data_paths) > len(table_paths):
        splits = _try_layout(file_system, directory, options)
        if splits and not any(split.list_files for split in splits.values()):
            options.add_note(f"{len(files):,} image file(s) next to the arrays in {location} are not read.")
            return DatasetLayout(file_system, options).find_splits(directory)
    if other_paths := inventory.other_paths:
        options.add_note(f"{len(other_paths):,} file(s) in {location} are not images: {format_list(other_paths, 5)}.")
    if inventory.skipped_directories:
        options.add_note(
            f"System directories in {location} are not read: {format_list(inventory.skipped_directories, 5)}."
        )
    dataset_splits = (
        _find_dataset_splits(file_system, directory, options) if inventory.has_training_directory or table_paths else {}
    )
    if dataset_splits:
        excluded = [
            dataset_splits[name]
            for name in ("train", "validation")
            if name == "train" or {name, "test"} <= set(dataset_splits)
        ]
        excluded_paths = {path for split in excluded if split.list_files for path in split.list_files()}
        files = FileSystemImages(
            file_system, (path for path in map(files.get_name, range(len(files))) if path not in excluded_paths)
        )
        options.add_note(
            f"{location} is a labeled dataset, so the {len(excluded_paths):,} images of "
            f"{format_list(split.title for split in excluded)} are not monitored."
        )
    labels: NamedLabels | None = None
    if table_paths and options.is_labeled and options.label_column != DIRECTORY_LABELS:
        from tfrobust.data.discovery.traffic_tables import read_table_labels  # It imports pandas, which is slow.

        labels = read_table_labels(file_system, table_paths, files, options)

    def read(max_count: int | None) -> ImageDataset:
        return from_encoded_images(files, labels, options)

    return {"": Split(read, title=directory)} | ({"train": dataset_splits["train"]} if dataset_splits else {})


def _try_layout(file_system: FileSystem, directory: str, options: ReadOptions) -> dict[str, Split]:
    """Returns the splits that other commands would read, or none if that fails. No note is recorded."""
    with contextlib.suppress(InputError):
        return DatasetLayout(file_system, dataclasses.replace(options, is_labeled=True, notes=[])).find_splits(
            directory
        )
    return {}


def _find_dataset_splits(file_system: FileSystem, directory: str, options: ReadOptions) -> dict[str, Split]:
    """Returns the splits of `directory` if it has a held-out split and a training split of the model's classes."""
    for label_column in (DIRECTORY_LABELS, options.label_column):
        splits = _try_layout(file_system, directory, dataclasses.replace(options, label_column=label_column))
        if "train" in splits and splits["train"].list_files and not {"test", "validation"}.isdisjoint(splits):
            with contextlib.suppress(InputError):
                if _has_model_classes(splits["train"].get_class_names(), options.class_names):
                    return splits
    return {}


def _has_model_classes(names: Sequence[str] | None, model_names: Sequence[str]) -> bool:
    if names is None or len(names) == 1:
        return False
    if not model_names or all(name.isdecimal() for name in names):
        return True
    return bool(np.isin(list(map(normalize_class_name, names)), list(map(normalize_class_name, model_names))).any())
