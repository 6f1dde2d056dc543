"""`open_source`: dispatch from a dataset name, path or object to its reader."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError, create_unknown_name_error, format_list
from tfrobust.core.parsers import Bounds, make_choice_parser
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.discovery.layout import DatasetLayout
from tfrobust.data.discovery.traffic import find_traffic_splits
from tfrobust.data.discovery.training_paths import is_training_path
from tfrobust.data.file_systems import FileSystem, LocalFileSystem, ZipFileSystem
from tfrobust.data.images.pixel_ranges import PixelRangeResolver
from tfrobust.data.labels import get_sorted_class_names
from tfrobust.data.naming import match_column_names
from tfrobust.data.options import DIRECTORY_LABELS, ReadOptions
from tfrobust.data.readers.arrays import from_arrays
from tfrobust.data.readers.data_files import open_data_file
from tfrobust.data.readers.image_directories import iterate_image_paths
from tfrobust.data.readers.streams import from_stream
from tfrobust.data.readers.tfds import open_tfds_splits
from tfrobust.data.source import Source, Split

SAMPLES = {f"sample:{name}": Path(__file__).parent / "samples" / f"{name}.npz" for name in ("mnist", "fashion")}


def open_source(
    source: Any,
    data_range: Bounds | None = None,
    *,
    name: str = "the data",
    labeled: bool = True,
    label_column: str | None = None,
    is_table_optional: bool = False,
    class_names: Sequence[str] = (),
    is_traffic: bool = False,
    range_flag: str = "data_range",
    fallback_range: Bounds | None = None,
    keep_decoded: bool = True,
    raw: bool = False,
) -> Source:
    """Opens a dataset from a name, a path, arrays or a dataset object. Its splits are read on demand.

    Args:
        source: `sample:NAME`, a TFDS name or a path; images, `(images, labels)`, or the two pairs that `keras.datasets`
            returns; a `tf.data.Dataset` or `keras.utils.PyDataset`; or an `ImageDataset`.
        data_range: The stored pixel range `(min_value, max_value)`, if the dtype does not determine it.
        name: The name in messages of a `source` that is not a string or path.
        labeled: If false, every image below a directory is read, whatever its subdirectories are named.
        label_column: The name of the table column that holds the labels; the comma-separated names of a one-hot block;
            or "directory", for the labels that directory or file names give.
        is_table_optional: `label_column` also serves another source, so it is ignored if this one has no table.
        class_names: The names from `--classes`. A table cell such as "null" is a label only if it is one of them.
        is_traffic: The images are production inputs. Every image of a directory is read, an invalid label becomes -1,
            and a column gives labels only if its name or `class_names` show that it holds them.
        range_flag: The name in messages of the flag that sets `data_range`.
        fallback_range: The pixel range of related data, used only if this source's values do not determine one.
        keep_decoded: If false, decoded pixels are not cached on disk, which suits a single pass over the files.
        raw: If true, array values are not rescaled.

    Raises:
        InputError: `source` does not exist, has an unsupported type, or has an ambiguous layout.
    """
    if isinstance(source, Source):
        return source
    options = ReadOptions(
        os.fspath(source) if isinstance(source, str | os.PathLike) else name,
        PixelRangeResolver(data_range, range_flag, fallback_range),
        is_labeled=labeled,
        raw=raw,
        keep_decoded=keep_decoded,
        label_column=label_column if labeled else None,
        class_names=class_names,
        is_traffic=is_traffic,
    )
    opened_source = (
        _open_path_or_name(options) if isinstance(source, str | os.PathLike) else _open_object(source, options)
    )
    if options.label_column:
        _validate_label_column(opened_source, options, is_table_optional=is_table_optional)
    return opened_source


def _validate_label_column(source: Source, options: ReadOptions, *, is_table_optional: bool) -> None:
    """Raises unless `--label_column` applies to `source`, and notes the splits whose labels it does not give."""
    flag = f"--label_column={options.label_column}"
    tables = options.table_columns
    path_labeled = [split.title or source.name for split in source.splits.values() if split.has_path_labels]
    if any(match_column_names(options.label_column, names) for names in tables.values()) or (
        is_table_optional and not tables
    ):
        if path_labeled and options.label_column != DIRECTORY_LABELS:
            options.add_note(f"The labels of {format_list(path_labeled)} are read from directory or file names.")
    elif options.label_column == DIRECTORY_LABELS:
        if path_labeled:
            options.add_note("The labels are read from directory or file names.")
        elif not options.is_traffic:
            raise InputError(f"{flag} needs a directory of class directories, but {source.name} is not one.")
    elif tables:
        descriptions = (
            f"{location} has: {format_list(filter(None, names), 20) or 'no header'}"
            for location, names in tables.items()
        )
        raise InputError(f"{flag} matches no column besides the images'. {'; '.join(descriptions)}.")
    else:
        raise InputError(
            f"{flag} needs a CSV or Parquet table, but {source.name} has none. Omit it, or pass the table."
        )


def _open_object(source: Any, options: ReadOptions) -> Source:
    name = options.name
    if isinstance(source, ImageDataset):
        return Source(source.name, {"": Split(lambda max_count: source)})

    def make_array_split(images: Any, labels: Any = None) -> Split:
        return Split(
            lambda max_count: from_arrays(images, labels, options), lambda: get_sorted_class_names(name, labels)
        )

    match source:
        case ((train_images, train_labels), (test_images, test_labels)) if isinstance(source[0], tuple):
            return Source(
                name,
                {
                    "train": make_array_split(train_images, train_labels),
                    "test": make_array_split(test_images, test_labels),
                },
            )
        case (images, labels) if isinstance(source, tuple) or _get_rank(images) > _get_rank(labels):
            return Source(name, {"": make_array_split(images, labels)})
    if isinstance(source, list) or hasattr(source, "__array__"):
        return Source(name, {"": make_array_split(source)})
    if hasattr(source, "element_spec") or hasattr(source, "on_epoch_end"):
        return Source(name, {"": Split(partial(from_stream, source, options), is_streamed=True)})
    raise InputError(
        f"Cannot read {name} from a {type(source).__name__}. Expected (images, labels), a tf.data.Dataset, "
        "a keras.utils.PyDataset or a path."
    )


def _get_rank(values: Any) -> int:
    return 1 + _get_rank(values[0]) if isinstance(values, list) and values else np.ndim(values)


def _open_path_or_name(options: ReadOptions) -> Source:
    name = options.name
    if name.startswith("sample:") and name not in SAMPLES:
        raise create_unknown_name_error("sample", name, SAMPLES)
    if not name:
        raise InputError("The dataset name is empty. Expected a path or a name, as in --dataset=sample:mnist.")
    path = SAMPLES.get(name) or Path(name).expanduser()
    if name in SAMPLES:
        options = dataclasses.replace(options, range_resolver=PixelRangeResolver())

    if archive := next((parent for parent in (path, *path.parents) if _is_zip(parent)), None):
        return _open_zip(archive, "/".join(path.relative_to(archive).parts), options)
    if path.is_dir():
        splits = _find_directory_splits(LocalFileSystem(path), "", options)
    elif path.exists():
        splits = open_data_file(LocalFileSystem(path.parent), path.name, options)
    elif re.fullmatch(r"[a-z]\w*(/[\w.=-]+)?(:[\d.*]+)?", name) and not path.suffix[1:2].isalpha():
        return Source(name, open_tfds_splits(options), options.notes)
    else:
        raise InputError(f"{name} does not exist. Check the path.")
    is_training = is_training_path(Path(os.path.abspath(path)), os.listdir, is_file=path.is_file())
    return Source(name, splits, options.notes, is_training and set(splits) == {""})


def _find_directory_splits(file_system: FileSystem, directory: str, options: ReadOptions) -> dict[str, Split]:
    if options.is_traffic:
        return find_traffic_splits(file_system, directory, options)
    splits = DatasetLayout(file_system, options).find_splits(directory)
    if any(split.is_table and split.list_files for split in splits.values()):
        with contextlib.suppress(InputError):  # A split with a missing file raises when it is read.
            listed_paths = {path for split in splits.values() if split.list_files for path in split.list_files()}
            if unlisted_count := sum(path not in listed_paths for path in iterate_image_paths(file_system, directory)):
                options.add_note(
                    f"{unlisted_count:,} image(s) in {file_system.describe(directory)} are in no table, "
                    "and are not read."
                )
    return splits


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _open_zip(archive: Path, member_path: str, options: ReadOptions) -> Source:
    """Opens `archive`, or the directory or file at `member_path` in it."""
    file_system = ZipFileSystem(archive, str(archive))
    if file_system.is_file(member_path):
        splits = open_data_file(file_system, member_path, options)
    elif member_path and not any(file_system.list_directory(member_path)):
        raise InputError(
            f"{archive} has no entry {member_path}. Its top-level entries are: "
            f"{format_list(sorted(chain(*file_system.list_directory(''))), 8)}."
        )
    else:
        splits = _find_directory_splits(file_system, member_path, options)
    root = Path(os.path.abspath(archive))

    def list_directory(directory: PurePath) -> Iterable[str]:
        if directory.is_relative_to(root):
            return chain(*file_system.list_directory("/".join(directory.relative_to(root).parts)))
        return os.listdir(directory)

    is_training = is_training_path(
        root / member_path, list_directory, is_file=not member_path or file_system.is_file(member_path)
    )
    return Source(options.name, splits, options.notes, is_training and set(splits) == {""})


def load_data(
    source: Any,
    split: str = "test",
    data_range: Bounds | None = None,
    *,
    label_column: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Loads one split of a dataset into memory.

    Args:
        source: Any value that `dataset` takes in `check` and `train`: a name, a path, arrays or a dataset object.
        split: "train", "validation" or "test".
        data_range: The stored pixel range `(min_value, max_value)`, if the dtype does not determine it.
        label_column: The table column that holds the labels, as for `--label_column`.

    Returns:
        The images as float32 `[N,H,W,C]` from 0 to 1, and their class indices `[N]`.

    Raises:
        InputError: `source` cannot be read, is unlabeled, or has no split that can serve as `split`.

    >>> images, labels = load_data("sample:mnist")
    >>> images.shape, labels.shape
    ((2000, 28, 28, 1), (2000,))
    """
    opened_source = open_source(source, data_range, label_column=label_column)
    dataset = opened_source.read(make_choice_parser(("train", "validation", "test"))(split))
    labels = dataset.y_true
    return dataset.with_geometry(Geometry((*dataset.shape[:2], dataset.channels))).read(), labels


def resolve_source_name(source: str) -> str:
    """Returns the name `source` in a form that is independent of the working directory."""
    path = Path(source).expanduser()
    is_on_disk = path.exists() or any(map(_is_zip, path.parents))
    return str(path.resolve()) if source not in SAMPLES and is_on_disk else source
