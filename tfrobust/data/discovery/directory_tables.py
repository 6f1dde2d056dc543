"""Reconciliation of the labels and splits that directories imply with those of a table beside them."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.discovery.listed_files import match_files
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.naming import parse_split_name
from tfrobust.data.options import DIRECTORY_LABELS, ReadOptions
from tfrobust.data.readers.csv_splits import FileTable, open_file_table
from tfrobust.data.readers.data_files import open_data_files
from tfrobust.data.source import Split, intersect_splits
from tfrobust.data.tables.columns import Column, is_label_column, is_metadata_column, is_prediction_name
from tfrobust.data.tables.label_columns import (
    AmbiguousLabelsError,
    describe_candidates,
    find_label_candidates,
    has_same_labels,
    is_categorical,
    is_label_like,
)


def reconcile_tables(
    file_system: FileSystem, directory: str, table_paths: Sequence[str], splits: dict[str, Split], options: ReadOptions
) -> dict[str, Split]:
    """Returns the splits of `directory`, whose `splits` are labeled by path, given the tables beside its images.

    A table that has the `--label_column` replaces the labels. Otherwise the directories give them, and a table may
    divide unsplit images into splits.

    Raises:
        AmbiguousLabelsError: No `--label_column` is given, and a table has a plausible label column that disagrees.
    """
    tables: list[FileTable] = []
    used_paths = {split.path for split in splits.values() if split.is_table}
    table_paths = [path for path in table_paths if path not in used_paths]
    for path in table_paths:
        with contextlib.suppress(InputError):
            if table := open_file_table(file_system, path, options):
                tables.append(table)
    specified_paths = [table.path for table in tables if table.labels.specified_column]
    if specified_paths and options.label_column != DIRECTORY_LABELS:
        table_splits = intersect_splits(open_data_files(file_system, specified_paths, options), splits)
        return {name: split for name, split in splits.items() if name and "" not in table_splits} | table_splits
    path_labels: dict[str, str] = {}
    for directory_split in splits.values():
        if directory_split.has_path_labels and directory_split.list_files:
            path_labels |= directory_split.list_files()
    split_paths: dict[str, set[str]] = {}
    unread_paths = list(table_paths)
    for table in tables:
        name = posixpath.basename(table.path)
        matches = match_files(file_system, table.path, table.file_names, parse_split_name(name) or "")
        paths = np.array([match[0] if len(match) == 1 and match[0] in path_labels else "" for match in matches], object)
        if is_prediction_name(name) or not any(paths):
            continue
        unread_paths.remove(table.path)
        if not options.label_column:
            _require_agreement(
                table, [path_labels.get(path, "") for path in paths], file_system.describe(directory), options
            )
        for split, rows in table.labels.splits.items():
            if split := split or parse_split_name(name) or "":
                split_paths.setdefault(split, set()).update(filter(None, paths[rows]))
    if unread_paths:
        options.add_note(
            f"Not read in {file_system.describe(directory)}: {format_list(map(posixpath.basename, unread_paths), 5)}."
        )
    if set(splits) == {""} and sum(map(bool, split_paths.values())) > 1:
        return _partition_split(splits[""], split_paths, path_labels, file_system.describe(directory), options)
    return splits


def _require_agreement(table: FileTable, row_labels: list[str], location: str, options: ReadOptions) -> None:
    """Raises unless the table's columns leave the directories' `row_labels` as the only plausible labels."""
    directory_cells = pd.Series(row_labels, table.file_names.index)

    def is_consistent(column: Column) -> bool:
        cells = table.labels.get_label_cells(column)
        is_comparable = (cells != "") & (directory_cells != "")
        return has_same_labels(cells[is_comparable], directory_cells[is_comparable])

    candidates = [
        column
        for column in find_label_candidates(table.labels.columns)
        if is_label_column(column.name) or (is_categorical(column) and not is_metadata_column(column))
    ]
    consistent = [column for column in candidates if column.cells.nunique() > 1 and is_consistent(column)]
    conflicting = [column for column in candidates if not is_consistent(column)]
    if any(map(is_label_like, consistent)):
        conflicting = [column for column in conflicting if is_label_column(column.name)]
    elif consistent:
        conflicting = list(filter(is_label_like, conflicting))
    if conflicting:
        raise AmbiguousLabelsError(
            f"Cannot determine the labels in {location}. The directory or file names give "
            f"{format_list(sorted(set(row_labels) - {''}), 5)}, but {table.labels.location} disagrees in: "
            f"{describe_candidates(conflicting)}. Pass --label_column={DIRECTORY_LABELS} to use the names, or "
            "--label_column=NAME to use a column."
        )
    evidence = f"agree with {describe_candidates(consistent[:1])} in" if consistent else "are not in"
    options.add_note(f"The labels are read from directory or file names. They {evidence} {table.labels.location}.")


def _partition_split(
    unsplit: Split, split_paths: Mapping[str, set[str]], all_paths: Collection[str], location: str, options: ReadOptions
) -> dict[str, Split]:
    options.add_note(f"The splits of {location} are read from its tables.")
    if unlisted_count := len(set(all_paths).difference(*split_paths.values())):
        options.add_note(f"{unlisted_count:,} images in {location} are in no split of its tables, and are not read.")
    return {
        name: dataclasses.replace(unsplit.select_files(paths), title=name)
        for name, paths in split_paths.items()
        if paths
    }
