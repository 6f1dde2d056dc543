"""Detection of the wrapper directories, splits and classes in a directory or zip file."""

import dataclasses
import functools
import itertools
from posixpath import basename, join
from typing import NamedTuple

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import normalize_class_name
from tfrobust.data.file_systems import FileSystem, ZipFileSystem
from tfrobust.data.naming import (
    are_shard_names,
    get_non_split_tokens,
    get_specific_tokens,
    is_generic_name,
    parse_split_name,
)
from tfrobust.data.options import DIRECTORY_LABELS, ReadOptions
from tfrobust.data.readers.array_files import is_idx_file
from tfrobust.data.readers.data_files import is_data_file, is_table, open_data_files, resolve_split_candidates
from tfrobust.data.readers.image_directories import (
    is_image,
    iterate_image_paths,
    open_class_directories,
    open_flat_directory,
    open_unlabeled_directory,
)
from tfrobust.data.source import Split, intersect_splits

_MAX_ZIP_DEPTH = 2
MAX_PREVIEW_COUNT = 10  # Up to this many images next to arrays or directories are treated as previews.
_MAX_INSPECTED_DIRECTORY_COUNT = 20


class DirectoryScan(NamedTuple):
    """The paths of one directory's subdirectories, data files and zip files, and the number of its images."""

    directories: list[str]
    data_files: list[str]
    zip_files: list[str]
    image_count: int


def _parse_split(path: str) -> str | None:
    return parse_split_name(basename(path))


class DatasetLayout:
    """Finds the splits in the directories of a file system."""

    def __init__(self, file_system: FileSystem, options: ReadOptions, zip_depth: int = 0) -> None:
        self._file_system = file_system
        self._options = options
        self._zip_depth = zip_depth
        self._scan = functools.cache(self._scan_directory)
        self._get_file_splits = functools.cache(self._find_file_splits)

    def find_splits(self, directory: str = "") -> dict[str, Split]:
        """Returns the splits below `directory` by name, or its unsplit images under ""."""
        scan = self._scan(directory)
        if any(is_idx_file(basename(path)) for path in scan.data_files) and (
            file_splits := self._get_file_splits(directory)
        ):
            return file_splits
        if not self._options.is_labeled:
            return self._find_unlabeled_splits(directory)
        splits = self._find_labeled_splits(directory)
        if (tables := self._list_tables(directory)) and any(split.has_path_labels for split in splits.values()):
            from tfrobust.data.discovery.directory_tables import reconcile_tables  # It imports pandas, which is slow.

            return reconcile_tables(self._file_system, directory, tables, splits, self._options)
        return splits

    def _list_tables(self, directory: str) -> list[str]:
        """Returns the CSV files in `directory` and in its subdirectories without images, such as `annotations`."""
        parents = [directory, *itertools.filterfalse(self._has_images, self._scan(directory).directories)]
        return [path for parent in parents for path in filter(is_table, self._scan(parent).data_files)]

    def _find_unlabeled_splits(self, directory: str) -> dict[str, Split]:
        scan = self._scan(directory)
        image_count = scan.image_count if scan.image_count > MAX_PREVIEW_COUNT else self._count_images(directory)
        has_arrays = any(not is_table(path) for path in scan.data_files)
        if image_count == 0 or (image_count <= MAX_PREVIEW_COUNT and has_arrays and self._get_file_splits(directory)):
            return self._find_labeled_splits(directory)
        return {"": open_unlabeled_directory(self._file_system, directory, self._options)}

    def _find_labeled_splits(self, directory: str) -> dict[str, Split]:
        if split_directories := self._find_split_directories(directory):
            return self._from_split_directories(directory, split_directories)
        scan = self._scan(directory)
        image_subdirectories = self._list_image_subdirectories(directory)
        if not self._has_class_directories(directory):
            # The labels may be in files of this directory, or of a subdirectory such as "annotations".
            data_subdirectories = [
                path for path in scan.directories if not self._has_images(path) and self._has_data(path)
            ]
            if file_splits := self._get_file_splits(directory):
                return file_splits
            if (
                len(data_subdirectories) == 1
                and not any(map(self._is_structured, image_subdirectories))
                and scan.image_count <= MAX_PREVIEW_COUNT
            ):
                file_splits = (
                    self._get_file_splits(data_subdirectories[0])
                    if image_subdirectories
                    else self.find_splits(data_subdirectories[0])
                )
            if file_splits:
                return file_splits
        if len(image_subdirectories) > 1:
            return self._from_class_directories(directory, image_subdirectories)
        if image_subdirectories and (
            scan.image_count <= MAX_PREVIEW_COUNT or self._is_structured(image_subdirectories[0])
        ):
            return self._from_single_subdirectory(directory, image_subdirectories[0])
        if scan.zip_files and not scan.image_count:
            return self._from_zip_files(scan.zip_files)
        return {"": open_flat_directory(self._file_system, directory, self._options)}

    def _from_single_subdirectory(self, directory: str, subdirectory: str) -> dict[str, Split]:
        """Treats `subdirectory` as a wrapper, unless it holds only unstructured images under a class name."""
        nested_splits = self.find_splits(subdirectory)
        is_wrapper = (
            is_generic_name(basename(subdirectory))
            or basename(subdirectory) == basename(directory)
            or self._is_structured(subdirectory)
        )
        if is_wrapper or len(next(iter(nested_splits.values())).get_class_names() or ()) > 1:
            self._report_unread_images(directory)
            return nested_splits
        return self._from_class_directories(directory, [subdirectory])

    def _find_split_directories(self, directory: str) -> list[str]:
        """Returns the subdirectories of `directory` that are splits. A class may be named "train" or "test_tube"."""
        subdirectories = self._scan(directory).directories
        split_like = [path for path in subdirectories if _parse_split(path) and self._has_data(path)]
        unqualified = [path for path in split_like if not get_specific_tokens(basename(path))]
        if len({_parse_split(path) for path in unqualified}) > 1:
            return unqualified
        other_directories = list(
            itertools.islice((path for path in subdirectories if path not in split_like and self._has_data(path)), 3)
        )
        if len({_parse_split(path) for path in split_like}) > 1 and len(other_directories) < 3:
            has_common_stem = len({get_specific_tokens(basename(path)) for path in split_like}) == 1
            is_structured = any(map(self._is_structured, unqualified if other_directories else split_like))
            return split_like if has_common_stem or is_structured else []
        if len(unqualified) != len(split_like) or len(other_directories) > 1:
            return []
        if not other_directories or any(map(self._is_structured, unqualified)):
            return unqualified
        has_table = any(map(is_table, self._scan(directory).data_files))
        return unqualified if unqualified and has_table and self._get_file_splits(directory) else []

    def _from_split_directories(self, directory: str, paths: list[str]) -> dict[str, Split]:
        exactly_named_splits = {_parse_split(path) for path in paths if not get_non_split_tokens(basename(path))}
        paths = [
            path
            for path in paths
            if _parse_split(path) not in exactly_named_splits or not get_non_split_tokens(basename(path))
        ]
        candidates = []
        for path in paths:
            name = _parse_split(path) or ""
            nested_splits = self.find_splits(path)
            if len(nested_splits) > 1 and name not in nested_splits:
                raise InputError(
                    f"{self._file_system.describe(path)} has nested splits. Pass the directory of one of them."
                )
            candidates.append((name, nested_splits.get(name) or next(iter(nested_splits.values()))))
        splits = self._remove_placeholder_class(resolve_split_candidates(self._file_system, candidates), paths)
        scan = self._scan(directory)
        if scan.data_files and any(split.get_class_names() is None for split in splits.values()):
            for name, split in intersect_splits(self._get_file_splits(directory), splits).items():
                if name not in splits or splits[name].get_class_names() is None:
                    splits[name] = split
        else:
            self._report_unread_directories(
                directory, [path for path in scan.directories if path not in paths and self._has_data(path)]
            )
        return splits

    def _remove_placeholder_class(self, splits: dict[str, Split], paths: list[str]) -> dict[str, Split]:
        """Returns `splits`, with a held-out split unlabeled if its only class is not a training class.

        Unlabeled images are often stored in a single subdirectory, since Keras requires one.
        """
        for name, split in splits.items():
            if name == "train" or "train" not in splits or split.path not in paths:
                continue
            if len(class_names := split.get_class_names() or ()) != 1:
                continue
            training_classes = set(map(normalize_class_name, splits["train"].get_class_names() or ()))
            if len(training_classes) > 1 and normalize_class_name(class_names[0]) not in training_classes:
                splits[name] = open_unlabeled_directory(self._file_system, split.path, self._options)
        return splits

    def _from_class_directories(self, directory: str, image_subdirectories: list[str]) -> dict[str, Split]:
        scan = self._scan(directory)
        split_parents = [path for path in image_subdirectories if len(self._find_split_directories(path)) > 1]
        if (
            len(split_parents) == 1
            and len(image_subdirectories) <= 3
            and any(map(self._is_structured, self._find_split_directories(split_parents[0])))
        ):
            self._report_unread_directories(
                directory, [path for path in image_subdirectories if path not in split_parents]
            )
            return self.find_splits(split_parents[0])
        if split_parents:
            return self._from_splits_in_classes(directory)
        self._report_unread_images(directory)
        classes = {basename(path): path for path in scan.directories}
        return {"": open_class_directories(self._file_system, classes, self._options, directory)}

    def _from_splits_in_classes(self, directory: str) -> dict[str, Split]:
        """Returns the splits of a `directory` that is laid out as `CLASS/SPLIT/IMAGE`."""
        classes: dict[str, dict[str, str]] = {}
        for path in filter(self._has_data, self._scan(directory).directories):
            split_directories = self._find_split_directories(path)
            names = [_parse_split(split_directory) or "" for split_directory in split_directories]
            if (
                not split_directories
                or len(set(names)) < len(names)
                or any(map(self._is_structured, split_directories))
            ):
                raise InputError(
                    f"Subdirectories of {self._file_system.describe(directory)} have nested splits, so they may be "
                    "classes or datasets. Pass the directory of one dataset, or arrange the images as "
                    "SPLIT/CLASS/IMAGE."
                )
            for name, split_directory in zip(names, split_directories, strict=True):
                classes.setdefault(name, {})[basename(path)] = split_directory
        return {
            name: dataclasses.replace(
                open_class_directories(self._file_system, paths, self._options, directory), title=name
            )
            for name, paths in classes.items()
        }

    def _find_file_splits(self, directory: str) -> dict[str, Split]:
        paths = self._scan(directory).data_files
        if self._options.label_column == DIRECTORY_LABELS:
            paths = [path for path in paths if not is_table(path)]
        return open_data_files(self._file_system, paths, self._options)

    def _from_zip_files(self, paths: list[str]) -> dict[str, Split]:
        paths = [path for path in paths if "submission" not in basename(path).lower()] or paths
        if self._zip_depth >= _MAX_ZIP_DEPTH:
            raise InputError(
                f"{self._file_system.describe(paths[0])} is nested in over {_MAX_ZIP_DEPTH} zip files. Extract them."
            )
        candidates = []
        for path in paths:
            file_system = ZipFileSystem(self._file_system.get_local_path(path), self._file_system.describe(path))
            for name, split in DatasetLayout(file_system, self._options, self._zip_depth + 1).find_splits().items():
                candidates.append((name or _parse_split(path) or "", dataclasses.replace(split, title=path, path=path)))
        return resolve_split_candidates(self._file_system, candidates)

    def _report_unread_directories(self, directory: str, paths: list[str]) -> None:
        if paths:
            self._options.add_note(
                f"Not read in {self._file_system.describe(directory)}: {format_list(map(basename, paths), 5)}."
            )

    def _report_unread_images(self, directory: str) -> None:
        """Adds a note if `directory`, of which only the subdirectories are read, directly contains images."""
        scan = self._scan(directory)
        if scan.image_count:
            self._options.add_note(
                f"{scan.image_count:,} image(s) in {self._file_system.describe(directory)} are in no class directory, "
                "and are not read."
            )

    def _scan_directory(self, directory: str) -> DirectoryScan:
        subdirectories, files = self._file_system.list_directory(directory)
        non_image_paths = sorted(join(directory, name) for name in files if not is_image(name))
        return DirectoryScan(
            [join(directory, name) for name in subdirectories],
            [path for path in non_image_paths if is_data_file(basename(path))],
            [path for path in non_image_paths if path.lower().endswith(".zip")],
            len(files) - len(non_image_paths),
        )

    def _list_image_subdirectories(self, directory: str) -> list[str]:
        """Returns the first `_MAX_INSPECTED_DIRECTORY_COUNT` subdirectories of `directory` that contain images."""
        subdirectories = filter(self._has_images, self._scan(directory).directories)
        return list(itertools.islice(subdirectories, _MAX_INSPECTED_DIRECTORY_COUNT))

    def _count_images(self, directory: str) -> int:
        """Returns the number of images below `directory`, capped at `MAX_PREVIEW_COUNT + 1`."""
        return len(list(itertools.islice(iterate_image_paths(self._file_system, directory), MAX_PREVIEW_COUNT + 1)))

    def _has_data(self, directory: str) -> bool:
        scan = self._scan(directory)
        return bool(scan.image_count or scan.data_files) or any(map(self._has_data, scan.directories))

    def _has_class_directories(self, directory: str) -> bool:
        """Returns whether `directory`, or a wrapper in it, has several image directories with plausible class names."""
        image_subdirectories = self._list_image_subdirectories(directory)
        if len(image_subdirectories) == 1:
            return self._has_class_directories(image_subdirectories[0])
        are_shards = are_shard_names(list(map(basename, image_subdirectories)))
        return not all(
            (are_shards or is_generic_name(basename(path))) and not self._has_class_directories(path)
            for path in image_subdirectories
        )

    def _has_images(self, directory: str) -> bool:
        scan = self._scan(directory)
        return bool(scan.image_count) or any(map(self._has_images, scan.directories))

    def _is_structured(self, directory: str) -> bool:
        """Returns whether `directory` has class directories, splits or data files, and not only images."""
        scan = self._scan(directory)
        data_subdirectories = list(itertools.islice(filter(self._has_data, scan.directories), 2))
        if scan.data_files or (len(data_subdirectories) > 1 and scan.image_count <= MAX_PREVIEW_COUNT):
            return True
        return (
            len(data_subdirectories) == 1
            and scan.image_count <= MAX_PREVIEW_COUNT
            and (not is_generic_name(basename(data_subdirectories[0])) or self._is_structured(data_subdirectories[0]))
        )
