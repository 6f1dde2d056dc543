"""The labels that CSV files give to the images of a directory of production inputs."""

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.data.discovery.listed_files import match_files
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.labels import NamedLabels, read_labels
from tfrobust.data.naming import parse_split_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.csv_splits import FileTable, open_file_table
from tfrobust.data.readers.image_directories import FileSystemImages
from tfrobust.data.tables.columns import is_prediction_name
from tfrobust.data.tables.label_columns import AmbiguousLabelsError


def read_table_labels(
    file_system: FileSystem, table_paths: Sequence[str], files: FileSystemImages, options: ReadOptions
) -> NamedLabels | None:
    """Returns a label for each of `files`, which is -1 if no table gives one. None if no table has labels.

    Raises:
        AmbiguousLabelsError: Two rows give one image different labels.
    """
    file_indices = {files.get_name(index): index for index in range(len(files))}
    results: list[tuple[FileTable, np.ndarray, NamedLabels]] = []
    for table in _open_tables(file_system, table_paths, options):
        matches = match_files(
            file_system, table.path, table.file_names, parse_split_name(posixpath.basename(table.path)) or ""
        )
        indices = np.array([file_indices.get(paths[0], -1) if len(paths) == 1 else -1 for paths in matches])
        if not len(rows := np.flatnonzero(indices >= 0)):
            continue
        if unmatched_count := sum(len(paths) != 1 for paths in matches):
            options.add_note(
                f"{unmatched_count:,} row(s) of {table.labels.location} match no single image, and are not read."
            )
        if labels := table.labels.read_labels(rows):
            table.labels.report_label_column()
            results.append((table, indices[rows], labels))
    if not results:
        return None
    is_numeric = not any(labels.has_sorted_names for *_, labels in results)
    values = np.full(len(files), None, object)
    for table, indices, labels in results:
        for index, class_index in zip(indices.tolist(), labels.indices.tolist(), strict=True):
            if class_index < 0:
                continue
            value = class_index if is_numeric else labels.names[class_index] if labels.names else str(class_index)
            if values[index] not in (None, value):
                raise AmbiguousLabelsError(
                    f"{table.labels.location} labels {files.get_name(index)} as {value!r}, but another row or "
                    f"table labels it as {values[index]!r}. Correct one, pass one table as --dataset, or add "
                    "--nolabels."
                )
            values[index] = value
    merged = read_labels(options.name, values, len(values), allow_invalid=True)
    return merged._replace(names=max((labels.names for *_, labels in results), key=len)) if is_numeric else merged


def _open_tables(file_system: FileSystem, paths: Sequence[str], options: ReadOptions) -> Iterator[FileTable]:
    for path in paths:
        if is_prediction_name(posixpath.basename(path)) and not options.label_column:
            continue
        try:
            if table := open_file_table(file_system, path, options):
                yield table
        except InputError as error:
            options.add_note(f"{file_system.describe(path)} is not read. {error.message}")
