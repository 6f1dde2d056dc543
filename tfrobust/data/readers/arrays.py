"""`ArrayStore`, and datasets of image arrays in any axis order."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, override

import numpy as np

from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry, Shape
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.images.identity import compute_image_ids
from tfrobust.data.images.pixel_layout import ArrayLayout, has_planar_channels, infer_image_shape, to_channels_last
from tfrobust.data.images.pixel_ranges import prepare_for_resizing, to_unit_range
from tfrobust.data.images.resizing import downsample_image, resize
from tfrobust.data.labels import with_labels
from tfrobust.data.options import ReadOptions
from tfrobust.data.stores.image_store import ImageStore

_CHUNK_VALUE_COUNT = 2**20


@dataclasses.dataclass(eq=False)
class ArrayStore(ImageStore):
    """An `ImageStore` of arrays of one shape.

    Attributes:
        fetch: Returns a new array of the stored images at the given rows.
        count: The number of rows.
        layout: The shape and axis order of a stored image.
        data_range: The stored pixel range.
        raw: `read` does not rescale values.
        row_names: The name of each row, if that is not its index.
    """

    fetch: Callable[[np.ndarray], np.ndarray]
    count: int
    layout: ArrayLayout
    data_range: Bounds
    raw: bool = False
    row_names: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._ids = np.zeros(self.count, np.uint64)
        self._has_id = np.zeros(self.count, bool)

    @override
    def read(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        def read_chunk(chunk: np.ndarray) -> np.ndarray:
            stored = self._fetch_channels_last(chunk)
            return resize(
                stored.astype(np.float32) if self.raw else prepare_for_resizing(stored, self.data_range), geometry
            )

        chunks = self._split_rows(rows)
        if len(chunks) == 1:
            return read_chunk(rows)
        images = np.empty((len(rows), *geometry.shape), np.float32)
        offset = 0
        for chunk in chunks:
            images[offset : offset + len(chunk)] = read_chunk(chunk)
            offset += len(chunk)
        return images

    @override
    def read_unresized(self, rows: np.ndarray, short_side_length: int) -> list[np.ndarray]:
        if min(self.layout.shape[:2]) <= short_side_length:
            return list(self.read(rows, Geometry(self.layout.shape)))
        stored = (image for chunk in self._split_rows(rows) for image in self._fetch_channels_last(chunk))
        return [downsample_image(prepare_for_resizing(image, self.data_range), short_side_length) for image in stored]

    @override
    def register_sizes(self, geometries: Iterable[Geometry], short_side_lengths: Iterable[int]) -> None:
        """Does nothing, since arrays need no decoding."""

    @override
    def get_ids(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        for chunk in self._split_rows(rows[~self._has_id[rows]]):
            self.set_cached_ids(chunk, compute_image_ids(self._fetch_channels_last(chunk), self.data_range))
        return self._ids[rows]

    @override
    def set_cached_ids(self, rows: np.ndarray, ids: np.ndarray) -> None:
        self._ids[rows] = ids
        self._has_id[rows] = True

    @override
    def iterate_shapes(self, rows: np.ndarray) -> Iterator[Shape]:
        yield self.layout.shape

    @override
    def get_names(self, rows: np.ndarray) -> list[int]:
        return (rows if self.row_names is None else self.row_names[rows]).tolist()

    @override
    def iterate_stored_bytes(self, rows: np.ndarray) -> Iterator[bytes | memoryview]:
        # Checkpoints store a digest of this text, so it must not change.
        layout = f"ArrayLayout(shape={self.layout.shape}, channels_first={self.layout.channels_first})"
        yield f"({layout}, {self.fetch(np.array([0])).dtype!r})".encode()
        for chunk in self._split_rows(rows):
            yield np.ascontiguousarray(self.fetch(chunk)).reshape(-1).view(np.uint8).data

    @override
    def read_format1_pixels(self, row: int) -> np.ndarray:
        return to_unit_range(self._fetch_channels_last(np.array([row]))[0], self.data_range)

    @override
    def to_picklable(self, rows: np.ndarray) -> "ArrayStore":
        names = np.array(self.get_names(rows))
        store = dataclasses.replace(self, fetch=self.fetch(rows).__getitem__, count=len(rows), row_names=names)
        store._ids = self._ids[rows]
        store._has_id = self._has_id[rows]
        return store

    def _split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        chunk_size = max(_CHUNK_VALUE_COUNT // math.prod(self.layout.shape), 1)
        return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]

    def _fetch_channels_last(self, rows: np.ndarray) -> np.ndarray:
        return to_channels_last(self.fetch(rows), self.layout)


def from_arrays(images: Any, labels: Any, options: ReadOptions) -> ImageDataset:
    """Returns a dataset of the in-memory `images`, with `labels` unless they are None."""
    with as_input_error(f"{options.name} is not one array", "Pass images of one size, or a directory of images."):
        images = np.asarray(images)
    if images.dtype.kind not in "biuf" or images.ndim == 0:
        raise InputError(f"{options.name} has dtype {images.dtype}. Expected a numeric array of pixels.")
    if images.size == 0:
        raise InputError(f"{options.name} contains no images.")
    return from_rows(images.__getitem__, len(images), (float(images.min()), float(images.max())), labels, options)


def from_rows(
    fetch: Callable[[np.ndarray], np.ndarray], count: int, value_range: Bounds, labels: Any, options: ReadOptions
) -> ImageDataset:
    """Returns a dataset of `count` stored images that `fetch` reads by row, with values spanning `value_range`."""
    name = options.name
    first_row = fetch(np.array([0]))
    layout = infer_image_shape(first_row.shape[1:])
    if layout is None:
        raise InputError(
            f"{name} has shape {(count, *first_row.shape[1:])}. Expected images as [N,H,W], [N,H,W,C], [N,C,H,W] "
            "or flattened squares."
        )
    data_range = (0.0, 1.0) if options.raw else options.range_resolver.resolve(name, first_row.dtype, *value_range)
    if first_row.ndim == 2 and layout.shape[2] == 3 and layout.shape[0] > 1 and not options.raw:
        sample_rows = fetch(np.unique(np.linspace(0, count - 1, 64).astype(int)))
        layout = ArrayLayout(layout.shape, has_planar_channels(name, sample_rows, layout.shape))
    dataset = ImageDataset(
        name,
        ArrayStore(fetch, count, layout, data_range, options.raw),
        np.arange(count),
        Geometry(layout.shape),
        data_range=data_range,
        stored_range=data_range if first_row.dtype.kind == "f" else None,
    )
    return with_labels(dataset, labels if options.is_labeled else None, allow_invalid=options.is_traffic)
