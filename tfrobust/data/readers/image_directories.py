"""Reading of image directories, with labels from class directories or file names."""

import array
import functools
import os
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, override

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.file_systems import MAX_FILES, FileSystem
from tfrobust.data.images.decoding import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from tfrobust.data.labels import NamedLabels, get_sorted_class_names, read_labels
from tfrobust.data.naming import get_specific_tokens
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.encoded_images import from_encoded_images
from tfrobust.data.source import Split
from tfrobust.data.stores.image_files import ImageFiles

_DOTTED_NAME = re.compile(r"([^\W\d][^.]*)\.\d+\.\w+")
_NUMBERED_NAME = re.compile(r"(\D*?[^\W\d_])[-_ ]*\(?\d+\)?\.\w+")
_CAMERA_TOKENS = frozenset(
    "capture cimg copy dji dsc dscf dscn download frame gopr p photo pic picture pxl sample scan screenshot".split()  # noqa: SIM905
)


def is_image(name: str) -> bool:
    """Returns whether `name` has the suffix of an image file."""
    return name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)


def iterate_image_paths(file_system: FileSystem, directory: str) -> Iterator[str]:
    """Yields the path of every image below `directory`, sorted by name within each directory."""
    subdirectories, names = file_system.list_directory(directory)
    names = sorted([*filter(is_image, names), *subdirectories])
    subdirectory_names = set(subdirectories)
    prefix = posixpath.join(directory, "")
    for name in names:
        if name in subdirectory_names:
            yield from iterate_image_paths(file_system, prefix + name)
        else:
            yield prefix + name


class FileSystemImages(ImageFiles):
    """`ImageFiles` in a file system. The paths are packed into one buffer, so that millions need little memory."""

    def __init__(self, file_system: FileSystem, paths: Iterable[str] = ()) -> None:
        self._file_system = file_system
        self._path_bytes = bytearray()
        self._offsets = array.array("q", [0])
        self.extend(paths)

    def extend(self, paths: Iterable[str]) -> int:
        """Appends `paths`, and returns their count."""
        previous_count = len(self)
        for path in paths:
            self._path_bytes += os.fsencode(path)
            self._offsets.append(len(self._path_bytes))
            if len(self._offsets) > MAX_FILES + 1:
                raise InputError(
                    f"{self._file_system.describe('')} has over {MAX_FILES:,} images, the limit. Pass a subset."
                )
        return len(self) - previous_count

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @override
    def get_name(self, row: int) -> str:
        return os.fsdecode(bytes(self._path_bytes[self._offsets[row] : self._offsets[row + 1]]))

    @override
    def describe(self, row: int) -> str:
        return self._file_system.describe(self.get_name(row))

    @override
    def open(self, row: int) -> IO[bytes]:
        return self._file_system.open_image(self.get_name(row))


def open_class_directories(
    file_system: FileSystem, class_directories: Mapping[str, str], options: ReadOptions, directory: str
) -> Split:
    """Returns the split in `directory` whose `class_directories` are given by class name.

    Classes are indexed by sorted name, as in Keras.
    """
    classes = tuple(sorted(class_directories))

    def read(max_count: int | None) -> ImageDataset:
        files = FileSystemImages(file_system)
        counts = [files.extend(iterate_image_paths(file_system, class_directories[name])) for name in classes]
        _require_images(files, file_system.describe(directory))
        return from_encoded_images(files, NamedLabels(np.repeat(np.arange(len(classes)), counts), classes), options)

    def list_files() -> dict[str, str]:
        return {path: name for name in classes for path in iterate_image_paths(file_system, class_directories[name])}

    return Split(read, lambda: classes, directory, list_files=list_files, path=directory)


def open_unlabeled_directory(file_system: FileSystem, directory: str, options: ReadOptions) -> Split:
    """Returns an unlabeled split of every image below `directory`."""

    def read(max_count: int | None) -> ImageDataset:
        files = FileSystemImages(file_system, iterate_image_paths(file_system, directory))
        _require_images(files, file_system.describe(directory))
        return from_encoded_images(files, None, options)

    def list_files() -> dict[str, str]:
        return dict.fromkeys(iterate_image_paths(file_system, directory), "")

    return Split(read, lambda: None, directory, list_files=list_files, path=directory)


def open_flat_directory(file_system: FileSystem, directory: str, options: ReadOptions) -> Split:
    """Returns a split of the images in `directory`, which are labeled if they have names such as `cat.0.jpg`."""
    list_images = functools.cache(lambda: FileSystemImages(file_system, iterate_image_paths(file_system, directory)))

    @functools.cache
    def get_labels() -> NamedLabels | None:
        prefixes = parse_file_name_labels(list_images())
        return read_labels(options.name, prefixes, len(prefixes)) if prefixes else None

    def read(max_count: int | None) -> ImageDataset:
        _require_images(list_images(), file_system.describe(directory))
        dataset = from_encoded_images(list_images(), get_labels(), options)
        if dataset.class_names:
            options.add_note(
                f"The classes in {file_system.describe(directory)} are read from file names: "
                f"{format_list(dataset.class_names, 5)}."
            )
        return dataset

    def list_files() -> dict[str, str]:
        named_labels = get_labels()
        return {
            list_images().get_name(row): named_labels.names[named_labels.indices[row]] if named_labels else ""
            for row in range(len(list_images()))
        }

    return Split(
        read,
        lambda: get_sorted_class_names(options.name, get_labels()),
        directory,
        list_files=list_files,
        path=directory,
    )


def parse_file_name_labels(files: ImageFiles) -> list[str] | None:
    """Returns the class prefix of each of `files`, such as "cat" for `cat.0.jpg`, or None if they have none.

    The prefixes of `cat_0.jpg` and `cat (1).jpg` count only if they are plausible class names.

    Raises:
        InputError: Most files, but not all, have names such as `cat.0.jpg`.
    """
    for pattern in (_DOTTED_NAME, _NUMBERED_NAME):
        prefixes = list[str]()
        unmatched_rows = list[int]()
        for row in range(len(files)):
            if match := pattern.fullmatch(posixpath.basename(str(files.get_name(row)))):
                prefixes.append(sys.intern(match[1]))
            elif len(unmatched_rows) <= len(files) / 10:
                unmatched_rows.append(row)
            else:
                break
        classes = set(prefixes)
        camera_prefixes = {
            name for name in classes if name.lower() != "train" and _CAMERA_TOKENS.issuperset(get_specific_tokens(name))
        }
        if len(unmatched_rows) > len(files) / 10 or classes == camera_prefixes:
            continue
        if pattern is _DOTTED_NAME and unmatched_rows:
            raise InputError(
                f"The name of {files.describe(unmatched_rows[0])} has no class prefix, unlike the other files, such as "
                f"{prefixes[0]}.0.jpg. Rename or remove it."
            )
        if pattern is _DOTTED_NAME or (
            not unmatched_rows and not camera_prefixes and 2 <= len(classes) <= len(files) / 2
        ):
            return prefixes
    return None


def _require_images(files: FileSystemImages, location: str) -> None:
    if not len(files):
        raise InputError(
            f"{location} contains no images ({format_list(IMAGE_SUFFIXES)}), arrays or tables of them. Check the path."
        )
