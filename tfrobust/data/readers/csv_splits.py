"""Reading of a CSV of image file names or of pixels, with their labels."""

import collections
import dataclasses
import functools
import posixpath
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.discovery.listed_files import find_files
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.images.pixel_layout import infer_image_shape
from tfrobust.data.labels import NamedLabels, get_sorted_class_names
from tfrobust.data.naming import find_path_split, match_column_names, parse_split_name
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.array_files import MAX_ARRAY_BYTES
from tfrobust.data.readers.arrays import from_arrays
from tfrobust.data.readers.encoded_images import from_encoded_images
from tfrobust.data.readers.image_directories import FileSystemImages, is_image
from tfrobust.data.source import Split, format_table_split_title
from tfrobust.data.tables.columns import FILE_COLUMNS, Column, normalize_column_name
from tfrobust.data.tables.csv_files import CsvFile, open_csv
from tfrobust.data.tables.label_table import LabelTable

_MIN_PIXEL_COUNT = 4
_ImageReader = Callable[[NamedLabels | None], ImageDataset]


class NoImageColumnError(InputError):
    """A table has no column of image file names or pixels."""


class FileTable(NamedTuple):
    """A CSV of image files: its path, the file name in each row, and its other columns."""

    path: str
    file_names: pd.Series
    labels: LabelTable


def open_csv_splits(
    file_system: FileSystem, path: str, options: ReadOptions, *, is_user_specified: bool
) -> dict[str, Split]:
    """Returns the splits of the CSV at `path`: those in a column such as `split`, or else one.

    If `is_user_specified`, an unsplit table serves every purpose. Otherwise its split is the one in its file name or in
    its images' paths.
    """
    table = open_csv(file_system, path)
    file_name_split = parse_split_name(posixpath.basename(path)) or ""
    if file_table := _read_file_table(table, options, has_directory_labels=False):
        splits = _make_file_splits(
            table,
            file_table,
            file_name_split,
            options,
            split_by_directory=not is_user_specified and not file_name_split,
        )
    else:
        splits = _make_pixel_splits(table, options)
    return {name or ("" if is_user_specified else file_name_split): split for name, split in splits.items()}


def open_file_table(file_system: FileSystem, path: str, options: ReadOptions) -> FileTable | None:
    """Returns the CSV at `path`, which describes images in directories, or None if it has no column of file names."""
    return _read_file_table(open_csv(file_system, path), options, has_directory_labels=True)


def _read_file_table(table: CsvFile, options: ReadOptions, *, has_directory_labels: bool) -> FileTable | None:
    file_index = _find_file_column(table, match_column_names(options.label_column, table.columns))
    if file_index is None:
        return None
    text = table.read_text(range(len(table.columns)))
    text = text[(text != "").any(axis=1)]
    columns = [Column(name, text[index]) for index, name in enumerate(table.columns) if index != file_index]
    labels = LabelTable(table.location, columns, len(text), options, has_directory_labels=has_directory_labels)
    return FileTable(table.path, text[file_index], labels)


def _find_file_column(table: CsvFile, label_indices: Collection[int]) -> int | None:
    keys = list(map(normalize_column_name, table.columns))
    known_indices = [keys.index(key) for key in FILE_COLUMNS if key in keys and keys.index(key) not in label_indices]
    indices_with_suffixes = [
        index for index in (*known_indices, *range(len(keys))) if any(is_image(row[index]) for row in table.first_rows)
    ]
    if indices_with_suffixes:
        return max(
            indices_with_suffixes,
            key=lambda index: bool(re.search(r"[/\\]", table.first_rows[0][index])) and index in known_indices,
        )
    return None if _find_pixel_columns(table, label_indices) or not known_indices else known_indices[0]


def _make_split(path: str, table: LabelTable, name: str, rows: np.ndarray, read_images: _ImageReader) -> Split:
    read_labels = functools.cache(lambda: table.read_labels(rows))

    def read(max_count: int | None) -> ImageDataset:
        if labels := read_labels():
            table.report_label_column()
        return read_images(labels)

    return Split(
        read,
        lambda: get_sorted_class_names(table.location, read_labels()),
        format_table_split_title(path, name),
        is_table=True,
        path=path,
    )


def _make_file_splits(
    table: CsvFile, file_table: FileTable, file_name_split: str, options: ReadOptions, *, split_by_directory: bool
) -> dict[str, Split]:
    def find_paths(rows: np.ndarray, split: str) -> list[str]:
        names = file_table.file_names.iloc[rows]
        return find_files(
            table.file_system, table.path, names, split or file_name_split, allow_missing=options.is_traffic
        )

    def make_split(name: str, rows: np.ndarray) -> Split:
        list_paths = functools.cache(lambda: find_paths(rows, name))

        def read_images(labels: NamedLabels | None) -> ImageDataset:
            return from_encoded_images(FileSystemImages(table.file_system, list_paths()), labels, options)

        split = _make_split(table.path, file_table.labels, name, rows, read_images)
        return dataclasses.replace(split, list_files=lambda: dict.fromkeys(list_paths(), ""))

    split_rows = file_table.labels.splits
    if "" in split_rows:
        paths = find_paths(split_rows[""], "") if split_by_directory else file_table.file_names.str.replace("\\", "/")
        table_directory = posixpath.join(posixpath.dirname(table.path), "")
        path_splits = np.array([find_path_split(path.removeprefix(table_directory)) or "" for path in paths])
        if "" not in path_splits and (split_by_directory or len(set(path_splits)) > 1):
            split_rows = {split: np.flatnonzero(path_splits == split) for split in np.unique(path_splits).tolist()}
    return {name: make_split(name, rows) for name, rows in split_rows.items()}


def _find_pixel_columns(table: CsvFile, label_indices: Collection[int]) -> list[int]:
    """Returns the indices of the pixel columns in order: numbered columns, or one of space-separated values."""
    keys = list(map(normalize_column_name, table.columns))
    if "pixels" in keys:
        return [keys.index("pixels")]
    if not any(keys):
        return [index for index in range(len(keys)) if any(row[index] for row in table.first_rows)]
    numbered_indices = [
        index for index, key in enumerate(keys) if re.search(r"\d", key) and not key.startswith("unnamed")
    ]
    numbered_indices = [index for index in numbered_indices if index not in label_indices]
    indices_by_stem = collections.defaultdict(list)
    for index in numbered_indices:
        indices_by_stem[re.sub(r"\d+", "", keys[index])].append(index)
    largest_group = max(indices_by_stem.values(), key=len, default=[])
    if len(largest_group) > 0.9 * len(numbered_indices):  # The others are columns such as `label_v2`.
        numbered_indices = largest_group
        numbered_indices.sort(key=lambda index: list(map(int, re.findall(r"\d+", table.columns[index]))))
    return numbered_indices if len(numbered_indices) >= _MIN_PIXEL_COUNT else []


def _make_pixel_splits(table: CsvFile, options: ReadOptions) -> dict[str, Split]:
    pixel_indices = _find_pixel_columns(table, match_column_names(options.label_column, table.columns))
    if (
        not any(table.columns)
        and len(pixel_indices) > _MIN_PIXEL_COUNT
        and infer_image_shape((len(pixel_indices) - 1,))
    ):
        pixel_indices.remove(_find_headerless_label_column(table, pixel_indices[0], pixel_indices[-1]))
    if len(pixel_indices) != 1 and (
        len(pixel_indices) < _MIN_PIXEL_COUNT or not infer_image_shape((len(pixel_indices),))
    ):
        raise NoImageColumnError(
            f"{table.location} has no column of file names, and no columns of pixels that make a square image. Its "
            f"{len(table.columns)} columns are: {format_list(filter(None, table.columns), 8) or 'unnamed'}."
        )
    other_indices = sorted(set(range(len(table.columns))) - set(pixel_indices))
    images, text = _read_pixels(table, pixel_indices, other_indices)
    labels = LabelTable(
        table.location, [Column(table.columns[index], text[index]) for index in other_indices], len(text), options
    )

    def read_images(rows: np.ndarray, row_labels: NamedLabels | None) -> ImageDataset:
        return from_arrays(images if len(rows) == len(images) else images[rows], row_labels, options)

    return {
        name: _make_split(table.path, labels, name, rows, functools.partial(read_images, rows))
        for name, rows in labels.splits.items()
    }


def _find_headerless_label_column(table: CsvFile, first_index: int, last_index: int) -> int:
    """Returns `first_index` or `last_index`, whichever column has the labels in a table without a header.

    The other is a corner pixel, which is nearly constant or has scattered values.
    """

    def is_plausible_label_column(cells: pd.Series) -> bool:
        values = pd.to_numeric(cells, errors="coerce")
        if values.isna().all():
            return True
        is_integer = (values % 1 == 0).all()
        return is_integer and values.max() <= values.nunique() < 200 and values.value_counts().max() < 0.9 * len(values)

    text = table.read_text([first_index, last_index])
    candidates = [column for column in (first_index, last_index) if is_plausible_label_column(text[column])]
    if len(candidates) != 1:
        raise InputError(
            f"{table.location} has no header, and its labels could be in the first column or the last. Add a "
            "header such as label,pixel0,pixel1,..."
        )
    return candidates[0]


def _read_pixels(table: CsvFile, pixel_indices: list[int], other_indices: list[int]) -> tuple[np.ndarray, pd.DataFrame]:
    """Returns the pixels, as integers if they all are, and the columns at `other_indices` as text."""
    pixel_chunks: list[np.ndarray] = []
    text_chunks = []
    byte_count = 0
    for chunk in table.iterate_chunks(other_indices if len(pixel_indices) > 1 else other_indices + pixel_indices):
        if not len(chunk):
            continue
        if len(pixel_indices) == 1:
            values = _parse_pixel_cells(
                table.location, chunk[pixel_indices[0]], pixel_chunks[0].shape[1] if pixel_chunks else None
            )
        elif all(map(pd.api.types.is_numeric_dtype, chunk.dtypes[pixel_indices])):
            values = chunk[pixel_indices].to_numpy(np.float32)
        else:
            values = chunk[pixel_indices].apply(pd.to_numeric, errors="coerce").to_numpy(np.float32)
        if (is_invalid := ~np.isfinite(values).all(axis=1)).any():
            raise InputError(
                f"Line {chunk.index[is_invalid][0]} of {table.location} has a pixel that is missing or not a number. "
                "Correct or remove the row."
            )
        if values.size and (values % 1 == 0).all() and values.min() >= 0:
            values = values.astype(np.min_scalar_type(int(values.max())))
        if (byte_count := byte_count + values.nbytes) > MAX_ARRAY_BYTES:
            raise InputError(f"{table.location} has over {MAX_ARRAY_BYTES // 2**30} GiB of pixels, the limit.")
        pixel_chunks.append(values)
        text_chunks.append(chunk[other_indices].copy())
    return np.concatenate(pixel_chunks), pd.concat(text_chunks)


def _parse_pixel_cells(location: str, cells: pd.Series, pixel_count: int | None) -> np.ndarray:
    """Returns float32 `[N, pixel_count]` from cells of space-separated values. None takes the first cell's count."""
    rows = []
    for line, cell in cells.items():
        with as_input_error(f"Line {line} of {location} has a pixel that is not a number"):
            rows.append(np.fromstring(cell, np.float32, sep=" "))
        if len(rows[-1]) != (expected_count := pixel_count or len(rows[0])):
            raise InputError(
                f"Line {line} of {location} has {len(rows[-1]):,} pixel values, but the first row has "
                f"{expected_count:,}. Expected images of one size."
            )
    return np.stack(rows)
