"""Dispatch of array, CSV and Parquet files to their readers.

pandas and pyarrow are slow to import, so their readers are imported on demand.
"""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NoReturn

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.images.decoding import IMAGE_SUFFIXES
from tfrobust.data.naming import parse_split_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers import array_splits
from tfrobust.data.readers.array_files import is_array_file
from tfrobust.data.source import Split

_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_SHARD_NAME = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)")
_UNSUPPORTED_FORMAT_HINTS = {
    (".xls", ".xlsx", ".ods", ".numbers"): "Save the sheet as CSV.",
    (".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "Extract it, and pass the directory.",
    (".p", ".pkl", ".pickle", ".pt"): "Pickles can run code, so they are never loaded. Save the arrays as .npz.",
    IMAGE_SUFFIXES: "Pass the directory of the images, not a single image.",
}


def is_table(name: str) -> bool:
    """Returns whether the file `name` may be a label table. A competition's sample submission is not one."""
    return name.lower().endswith(_TABLE_SUFFIXES) and "submission" not in name.lower()


def is_data_file(name: str) -> bool:
    """Returns whether `open_data_files` supports a file named `name`."""
    return is_array_file(name) or is_table(name) or name.lower().endswith(_PARQUET_SUFFIXES)


def open_data_file(file_system: FileSystem, path: str, options: ReadOptions) -> dict[str, Split]:
    """Returns the splits in the user-specified file at `path`."""
    name = posixpath.basename(path)
    if is_array_file(name):
        return array_splits.open_array_file(file_system, path, options)
    if name.lower().endswith((*_TABLE_SUFFIXES, ".txt")):
        from tfrobust.data.readers.csv_splits import open_csv_splits

        return open_csv_splits(file_system, path, options, is_user_specified=True)
    if name.lower().endswith(_PARQUET_SUFFIXES):
        from tfrobust.data.readers.parquet_files import open_parquet_splits

        if _SHARD_NAME.search(name):
            options.add_note(
                f"{file_system.describe(path)} is one of several shards. Pass its directory to read them all."
            )
        return open_parquet_splits(file_system, [path], options)
    default_hint = "Expected a directory, or a .zip, .csv, .parquet, .npz, .npy or .h5 file."
    hint = next(
        (hint for suffixes, hint in _UNSUPPORTED_FORMAT_HINTS.items() if name.lower().endswith(suffixes)), default_hint
    )
    raise InputError(f"Cannot read {file_system.describe(path)} as a dataset. {hint}")


def open_data_files(file_system: FileSystem, paths: Sequence[str], options: ReadOptions) -> dict[str, Split]:
    """Returns the splits in the data files at `paths`, which share a directory. Files without images are skipped."""
    array_paths = [path for path in paths if is_array_file(posixpath.basename(path))]
    if array_paths and (splits := array_splits.open_array_files(file_system, array_paths, options)):
        return splits
    candidates: list[tuple[str, Split]] = []
    shards = collections.defaultdict(list)
    for path in paths:
        if path.lower().endswith(_PARQUET_SUFFIXES):
            shards[parse_split_name(posixpath.basename(path)) or ""].append(path)
    for file_name_split, shard_paths in shards.items():
        from tfrobust.data.readers.parquet_files import open_parquet_splits

        if len({re.sub(r"-[0-9a-f]{8,}|\d+", "", path) for path in shard_paths}) > 1:
            raise InputError(
                f"{file_system.describe(shard_paths[0])} and its sibling files are different tables. Pass one of them."
            )
        candidates += [
            (name or file_name_split, split)
            for name, split in open_parquet_splits(file_system, shard_paths, options).items()
        ]
    for path in () if shards else filter(is_table, paths):
        from tfrobust.data.readers.csv_splits import NoImageColumnError, open_csv_splits

        try:
            candidates += open_csv_splits(file_system, path, options, is_user_specified=False).items()
        except NoImageColumnError as error:
            options.add_note(error.message)
    return resolve_split_candidates(file_system, candidates)


def resolve_split_candidates(file_system: FileSystem, candidates: Iterable[tuple[str, Split]]) -> dict[str, Split]:
    """Returns one split for each name in `candidates`, preferring a labeled one.

    If several candidates remain for a name, reading that split raises `InputError`.
    """
    candidates_by_name = collections.defaultdict(list)
    for name, split in candidates:
        candidates_by_name[name].append(split)

    def select_split(splits: list[Split]) -> Split:
        if len(splits) > 1:
            splits = [split for split in splits if split.get_class_names() is not None] or splits
        if len(splits) == 1:
            return splits[0]

        def raise_ambiguity_error(max_count: int | None) -> NoReturn:
            names = format_list(file_system.describe(split.title) for split in splits)
            raise InputError(f"Several sources match the same split: {names}. Pass one of them.")

        return dataclasses.replace(splits[0], read=raise_ambiguity_error)

    return {name: select_split(splits) for name, splits in candidates_by_name.items()}
