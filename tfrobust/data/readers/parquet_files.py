"""Reading of Parquet files of encoded images, the format of Hugging Face datasets."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.core.runtime.disk_array_list import DiskArrayList
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.file_systems import MAX_FILES, FileSystem
from tfrobust.data.labels import NamedLabels, get_sorted_class_names, with_class_names
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.array_files import MAX_ARRAY_BYTES
from tfrobust.data.readers.encoded_images import from_encoded_images
from tfrobust.data.source import Split, format_table_split_title
from tfrobust.data.stores.image_files import InMemoryFiles
from tfrobust.data.tables.columns import FILE_COLUMNS, Column, normalize_column_name
from tfrobust.data.tables.label_table import LabelTable

MAX_PARQUET_BYTES = 64 * 2**30


def open_parquet_splits(file_system: FileSystem, paths: Sequence[str], options: ReadOptions) -> dict[str, Split]:
    """Returns the splits of the table sharded over `paths`: those in a column such as `split`, or else one under ""."""
    location = file_system.describe(paths[0])
    _validate_table_size(file_system, paths)
    with _open_parquet(file_system, paths[0]) as file:
        schema = file.schema_arrow
    image_column = _find_image_column(schema, location)
    stored_class_names = _read_stored_class_names(schema)
    scalar_columns = [
        field.name for field in schema if not pa.types.is_nested(field.type) and not _is_binary_type(field.type)
    ]
    shard_frames = []
    for path in paths:
        with _open_parquet(file_system, path) as file:
            shard_frames.append(
                file.read(scalar_columns).to_pandas(ignore_metadata=True).reindex(range(file.metadata.num_rows))
            )
    frame = pd.concat(shard_frames, ignore_index=True)
    if not len(frame):
        raise InputError(f"{location} contains no images.")
    columns = [Column(name, frame[name].astype("string").fillna("").str.strip()) for name in scalar_columns]
    table = LabelTable(
        location, [column for column in columns if not column.name.startswith("__")], len(frame), options, "Row"
    )

    def make_split(split_name: str, rows: np.ndarray) -> Split:
        @functools.cache
        def get_labels() -> NamedLabels | None:
            return table.read_labels(rows)

        def read(max_count: int | None) -> ImageDataset:
            contents = DiskArrayList()
            is_selected = np.isin(np.arange(len(frame)), rows)
            for row, content in enumerate(_iterate_encoded_images(file_system, paths, image_column)):
                if is_selected[row]:
                    contents.append(np.frombuffer(content or b"", np.uint8))
            dataset = from_encoded_images(
                InMemoryFiles(location, contents, rows.tolist()), labels := get_labels(), options
            )
            if labels:
                table.report_label_column()
            if labels and not labels.names:
                for column in table.label_columns:
                    if column.name in stored_class_names:
                        return with_class_names(
                            dataset, stored_class_names[column.name], allow_invalid=options.is_traffic
                        )
            return dataset

        return Split(
            read,
            lambda: get_sorted_class_names(location, get_labels()),
            format_table_split_title(paths[0], split_name),
            is_table=True,
            path=paths[0],
        )

    return {name: make_split(name, rows) for name, rows in table.splits.items()}


@contextmanager
def _open_parquet(file_system: FileSystem, path: str) -> Iterator[pq.ParquetFile]:
    with (
        as_input_error(f"{file_system.describe(path)} is not a readable Parquet file", "Download or write it again."),
        pq.ParquetFile(file_system.get_local_path(path), buffer_size=2**20, pre_buffer=False) as file,
    ):
        yield file


def _validate_table_size(file_system: FileSystem, paths: Sequence[str]) -> None:
    row_count = 0
    row_group_sizes = [0]
    for path in paths:
        with _open_parquet(file_system, path) as file:
            row_count += file.metadata.num_rows
            row_group_sizes += [file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)]
    if row_count > MAX_FILES or sum(row_group_sizes) > MAX_PARQUET_BYTES or max(row_group_sizes) > MAX_ARRAY_BYTES:
        raise InputError(
            f"The table in {file_system.describe(paths[0])} has {row_count:,} rows and "
            f"{sum(row_group_sizes) / 2**30:.1f} GiB. The limits are {MAX_FILES:,} rows, "
            f"{MAX_PARQUET_BYTES // 2**30} GiB, and {MAX_ARRAY_BYTES // 2**30} GiB in a row group. Pass a subset."
        )


def _is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)


def _find_image_column(schema: pa.Schema, location: str) -> str:
    candidates = [field.name for field in schema if _is_binary_type(field.type)]
    candidates = [name for name in candidates if normalize_column_name(name) in FILE_COLUMNS] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"{location} has {len(candidates)} columns of encoded images, among: {format_list(schema.names)}. "
            "Expected one, named image, with the bytes of each file."
        )
    return candidates[0]


def _read_stored_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Returns the class names that Hugging Face's metadata in `schema` records for each label column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict) and "names" in feature
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _iterate_encoded_images(file_system: FileSystem, paths: Sequence[str], column: str) -> Iterator[bytes | None]:
    for path in paths:
        with _open_parquet(file_system, path) as file:
            for batch in file.iter_batches(64, columns=[column]):
                for cell in batch.column(0).to_pylist():
                    yield cell["bytes"] if isinstance(cell, dict) else cell
