"""Reading of a `tf.data.Dataset` or `keras.utils.PyDataset`, in one pass into a temporary file.

One pass keeps images and labels paired, however the dataset reshuffles, and gives every model the same images.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.core.runtime.disk_array_list import DiskArrayList
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.pixel_layout import infer_image_shape
from tfrobust.data.labels import with_class_names
from tfrobust.data.options import ReadOptions
from tfrobust.data.readers.arrays import from_rows

MAX_STREAM_IMAGES = 5_000_000
_IMAGE_KEYS = ("image", "images", "img", "x", "pixel_values")
_LABEL_KEYS = ("label", "labels", "y", "target")


def _unpack_element(name: str, element: Any) -> tuple[Any, Any]:
    """Returns the images and labels of `element`, which has any structure that `keras.Model.fit` accepts."""
    if isinstance(element, Mapping):
        labels = next((element[key] for key in _LABEL_KEYS if key in element), None)
        return _select_array(name, element, _IMAGE_KEYS), labels
    if isinstance(element, tuple | list):
        return _select_array(name, element[0], _IMAGE_KEYS), _select_array(name, element[1], _LABEL_KEYS) if len(
            element
        ) > 1 else None
    return element, None


def _select_array(name: str, structure: Any, keys: tuple[str, ...]) -> Any:
    """Returns the only array in the dict or tuple `structure`, or the first one under `keys`."""
    if isinstance(structure, Mapping):
        key = next(iter(structure)) if len(structure) == 1 else next((key for key in keys if key in structure), None)
        if key is None:
            raise InputError(f"{name} yields the keys {format_list(structure)}. Map it to (image, label) pairs.")
        return structure[key]
    if isinstance(structure, tuple):
        if len(structure) != 1:
            raise InputError(f"{name} yields several inputs or targets at once. Map it to (image, label) pairs.")
        return structure[0]
    return structure


def _is_batch(images: np.ndarray, labels: np.ndarray | None) -> bool:
    """Returns whether the first element of a dataset, with `images` and `labels`, is a batch and not one example."""
    if labels is not None and labels.ndim != 1:
        return labels.ndim > 1
    if labels is not None and images.ndim in (2, 3) and len(labels) != len(images):
        return False
    if images.ndim == 3:
        return images.shape[2] > 4 and (labels is not None or len(images) != 3)
    if images.ndim == 2:  # Flattened squares, unless it is itself a square.
        return (
            images.shape[0] != images.shape[1]
            and images.shape[1] >= 16
            and infer_image_shape(images.shape[1:]) is not None
        )
    return images.ndim == 4


def _iterate_tf_dataset(name: str, dataset: Any, max_count: int | None) -> Iterator[tuple[Any, Any]]:
    import tensorflow as tf

    if max_count is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError(f"{name} is infinite. Pass it without .repeat(), or limit it with .take().")
    image_spec, label_spec = _unpack_element(name, dataset.element_spec)
    is_batched = None  # If the static shapes do not determine it, the first element does.
    if image_spec.shape.is_fully_defined() and label_spec is not None and label_spec.shape.rank == 0:
        dataset = dataset.batch(64)
        is_batched = True
    elif image_spec.shape.rank in (2, 3) and image_spec.shape[0] is None and image_spec.shape[1] is not None:
        is_batched = True
    for element in dataset.as_numpy_iterator():
        images, labels = _unpack_element(name, element)
        images = np.asarray(images)
        labels = None if labels is None else np.asarray(labels)
        if is_batched is None:
            is_batched = _is_batch(images, labels)
        yield (images, labels) if is_batched else (images[None], None if labels is None else labels[None])


def _iterate_py_dataset(name: str, source: Any, max_count: int | None) -> Iterator[tuple[Any, Any]]:
    batch_count = len(source) if hasattr(source, "__len__") else source.num_batches
    if batch_count is None and max_count is None:
        raise InputError(f"{name} has no length. Define __len__ or num_batches.")
    return (_unpack_element(name, source[index]) for index in itertools.islice(itertools.count(), batch_count))


def from_stream(source: Any, options: ReadOptions, max_count: int | None) -> ImageDataset:
    """Reads `source` to its end or to `max_count` images, with the class names that Keras's loaders attach to it."""
    iterate_batches = _iterate_tf_dataset if hasattr(source, "element_spec") else _iterate_py_dataset
    with as_input_error(f"Reading {options.name} failed"):
        dataset = from_batches(iterate_batches(options.name, source, max_count), options, max_count)
    class_indices = getattr(source, "class_indices", None) or {}
    names = list(getattr(source, "class_names", None) or sorted(class_indices, key=class_indices.__getitem__))
    if dataset.labels is None or dataset.class_names or all(str(name).isdecimal() for name in names):
        return dataset
    dataset = with_class_names(dataset, names, allow_invalid=options.is_traffic)
    return dataclasses.replace(dataset, has_directory_labels=list(dataset.class_names) == sorted(names))


def from_batches(batches: Iterable[tuple[Any, Any]], options: ReadOptions, max_count: int | None) -> ImageDataset:
    """Spools `batches` of images and labels to a temporary file, and returns a dataset that reads from it."""
    name = options.name
    spool = DiskArrayList()
    labels = []
    low = math.inf
    high = -math.inf
    for images, batch_labels in batches:
        images = np.asarray(images)
        if images.dtype.kind not in "biuf":
            raise InputError(f"{name} yields {images.dtype} values, not pixels. Decode the images in the dataset.")
        if len(spool) and images.shape[1:] != spool[0].shape:
            raise InputError(f"{name} yields shapes {spool[0].shape} and {images.shape[1:]}. Resize in the dataset.")
        if not images.size:
            continue
        low = np.minimum(low, images.min())
        high = np.maximum(high, images.max())
        for image in images:
            spool.append(image)
        if batch_labels is not None:
            labels.append(np.array(batch_labels))
        if max_count is not None and len(spool) >= max_count:
            break
        if len(spool) > MAX_STREAM_IMAGES:
            raise InputError(f"{name} yields over {MAX_STREAM_IMAGES:,} images, the limit. Limit it with .take().")
    if not len(spool):
        raise InputError(f"{name} contains no images.")

    def fetch_rows(rows: np.ndarray) -> np.ndarray:
        return np.stack([spool[row] for row in rows])

    all_labels = np.concatenate(labels) if labels else None
    return from_rows(fetch_rows, len(spool), (float(low), float(high)), all_labels, options)
