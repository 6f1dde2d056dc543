"""`ImageDataset`: a random-access view of images with their labels, names and ids."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from tfrobust.core.errors import InputError
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry, Shape
from tfrobust.core.runtime.prefetch import prefetch_map
from tfrobust.data.images.decoding import UnreadableImageError
from tfrobust.data.images.identity import hash_ids
from tfrobust.data.images.resizing import resize
from tfrobust.data.stores.image_store import ImageStore

Indices = np.ndarray | slice


def compute_batch_size(shape: Shape) -> int:
    """Returns the default batch size for images of `shape`: 256 at 28×28, and 16 at 224×224."""
    return int(np.clip(2 ** math.floor(math.log2(900_000 / (shape[0] * shape[1]))), 1, 256))


class ReadableBatch(NamedTuple):
    """The readable images of a batch with their indices, and the failure reason for each other index."""

    indices: np.ndarray
    images: np.ndarray
    unreadable: dict[int, str]


@dataclasses.dataclass(frozen=True, eq=False)
class ImageDataset:
    """A view of an image store. Subsets share the store and copy no pixels.

    Attributes:
        name: The source's name in reports and messages.
        store: The source's images.
        rows: The rows of `store` that are in this view.
        geometry: The output shape of `read`, and the resize method that produces it.
        labels: The class index of each image, or None.
        class_names: The name of each class index, if the source has names.
        data_range: The stored pixel range `(min_value, max_value)` that `read` maps to 0 to 1.
        stored_range: `data_range` for float arrays. None for other images, whose values do not indicate the input range
            of a model.
        is_resizable: The images are encoded files, whose size is unrelated to any model's input.
        has_directory_labels: Class indices come from sorting the names, so a missing class shifts the others.
    """

    name: str
    store: ImageStore
    rows: np.ndarray
    geometry: Geometry
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] = ()
    data_range: Bounds = (0.0, 1.0)
    stored_range: Bounds | None = None
    is_resizable: bool = False
    has_directory_labels: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> Shape:
        """The height, width and channel count of the images that `read` returns."""
        return self.geometry.shape

    @property
    def stored_shape(self) -> Shape | None:
        """The stored height, width and `channels` if all images have one size, and else None."""
        sizes = set()
        for shape in self.store.iterate_shapes(self.rows):
            sizes.add(shape[:2])
            if len(sizes) > 1:
                return None
        return (*sizes.pop(), self.channels) if sizes else None

    @property
    def channels(self) -> int:
        """The stored channel count: 1 if every image is grayscale, and else 3. Only arrays can have 2 or 4."""
        return next((shape[2] for shape in self.store.iterate_shapes(self.rows) if shape[2] > 1), 1)

    @property
    def y_true(self) -> np.ndarray:
        """`labels`. Raises `InputError` if the dataset is unlabeled."""
        if self.labels is None:
            raise InputError(
                f"{self.name} has no labels. Expected (images, labels), an .npz file with x and y, a directory of "
                "class directories, or a CSV of file names and labels."
            )
        return self.labels

    @property
    def class_count(self) -> int:
        """The number of classes that the names or the labels imply."""
        return max(len(self.class_names), int(self.y_true.max()) + 1)

    @property
    def names(self) -> list[str] | list[int]:
        """Each image's path relative to the source, or its row index if it is not a file."""
        return self.store.get_names(self.rows)

    @property
    def ids(self) -> np.ndarray:
        """uint64 `[N]`: each image's content hash at its stored size, which is independent of the storage format."""
        return self.store.get_ids(self.rows, self.geometry)

    def set_cached_ids(self, ids: np.ndarray) -> None:
        """Sets the `ids` of this view without decoding. They must come from a view with the same `compute_digest`."""
        self.store.set_cached_ids(self.rows, ids)

    def compute_digest(self) -> str:
        """Returns a hash of the view's stored bytes, pixel range, names, labels and classes, without decoding."""
        hasher = xxhash.xxh3_128(
            ascii((self.data_range, self.class_names, self.has_directory_labels, self.names)).encode()
        )
        if self.labels is not None:
            hasher.update(self.labels.astype("<i8").data)
        for content in self.store.iterate_stored_bytes(self.rows):
            hasher.update(content)
        return hasher.hexdigest()

    def read(self, indices: Indices = slice(None)) -> np.ndarray:
        """Returns the images at `indices` as float32 `[N,H,W,C]` from 0 to 1, resized to `geometry`."""
        return self.store.read(self.rows[indices], self.geometry)

    def iterate_batches(self, batch_size: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields the slice and the images of each batch, prefetching the next one."""
        return prefetch_map(
            lambda batch_slice: (batch_slice, self.read(batch_slice)), self._iterate_slices(batch_size), thread_count=1
        )

    def iterate_readable_batches(self, batch_size: int | None = None) -> Iterator[ReadableBatch]:
        """Yields batches as `iterate_batches` does, but skips unreadable files. A batch may be empty."""
        return prefetch_map(self._read_skipping_unreadable, self._iterate_slices(batch_size), thread_count=1)

    def read_unresized(self, indices: Indices, short_side_length: int) -> list[np.ndarray]:
        """Returns the images at `indices` as float32 `[H,W,C]`, in their stored aspect ratio and channels.

        An image whose short side exceeds `short_side_length` is downsampled to it.
        """
        return self.store.read_unresized(self.rows[indices], short_side_length)

    def register_sizes(self, geometries: Iterable[Geometry] = (), short_side_lengths: Iterable[int] = ()) -> None:
        """Declares the sizes that `read` and `read_unresized` will request, so that each file is decoded once."""
        self.store.register_sizes(geometries, short_side_lengths)

    def with_geometry(self, geometry: Geometry) -> "ImageDataset":
        """Returns a view of the same images that resizes them to `geometry` when they are read."""
        return dataclasses.replace(self, geometry=geometry)

    def take(self, indices: Indices) -> "ImageDataset":
        """Returns a view of the images at `indices`."""
        labels = None if self.labels is None else self.labels[indices]
        return dataclasses.replace(self, rows=self.rows[indices], labels=labels)

    def iterate_chunks(self, chunk_size: int) -> Iterator["ImageDataset"]:
        """Yields consecutive views of at most `chunk_size` images, without reading them."""
        return map(self.take, self._iterate_slices(chunk_size))

    def exclude(self, indices: np.ndarray) -> "ImageDataset":
        """Returns a view without the images at `indices`."""
        return self.take(np.setdiff1d(np.arange(len(self)), indices))

    def to_picklable(self) -> "ImageDataset":
        """Returns the same view with its own copy of the stored images, which can be pickled for another machine."""
        return dataclasses.replace(self, store=self.store.to_picklable(self.rows), rows=np.arange(len(self)))

    def find_unique(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted indices of the first image with each id and label, and each image's index among those."""
        _, keys = np.unique(self.ids, return_inverse=True)
        if self.labels is not None:
            keys = keys * (self.labels.max(initial=0) + 1) + self.labels
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        indices = np.sort(first_indices)
        return indices, np.searchsorted(indices, first_indices)[inverse]

    def choose_indices(self, count: int, seed: int, min_class_size: int = 0) -> np.ndarray:
        """Returns the sorted indices of a seeded stratified subset, with every class present if `count` allows.

        Args:
            count: The size of the subset.
            seed: The seed of the permutation.
            min_class_size: The minimum number of images of each class, or all of a smaller class. It applies only if
                `count` allows it for every class, and then overrepresents rare classes.
        """
        order = np.random.default_rng(seed).permutation(len(self))
        return self._select_stratified(order, count, np.zeros(len(self)), min_class_size)

    def draw_indices(self, count: int, seed: int) -> np.ndarray:
        """Returns the sorted indices of a seeded stratified sample of `count` images. Computes all `ids`.

        Unlike in `choose_indices`, every image has the same inclusion probability, so estimates are unbiased. The
        sample is independent of the order and storage of the data, and a larger `count` gives a superset.
        """
        hashes = hash_ids(self.ids, seed)
        return self._select_stratified(np.argsort(hashes, kind="stable"), count, hash_ids(hashes, seed + 1) / 2.0**64)

    def sample(self, count: int | None, seed: int, min_class_size: int = 0) -> "ImageDataset":
        """Returns the subset that `choose_indices` selects, or all images if `count` is None."""
        return (
            self if count is None or count >= len(self) else self.take(self.choose_indices(count, seed, min_class_size))
        )

    def compute_fingerprint(self) -> str:
        """Returns the hash by which format 1 identifies training data: of all labels and 16 evenly spaced images."""
        hasher = hashlib.sha256(self.y_true.astype("<i8").tobytes())
        for row in self.rows[np.linspace(0, len(self) - 1, 16).astype(int)]:
            image = self.store.read_format1_pixels(row)[None]
            image = resize(
                resize(image, Geometry((image.shape[1], image.shape[2], self.shape[2]))), Geometry(self.shape)
            )
            content = np.rint(image * 255).astype(np.uint8).tobytes()
            hasher.update(hashlib.sha1(content, usedforsecurity=False).digest()[:8])
        return hasher.hexdigest()[:32]

    def _select_stratified(
        self, order: np.ndarray, count: int, offsets: np.ndarray, min_class_size: int = 0
    ) -> np.ndarray:
        """Returns the first `count` indices after spreading each class evenly over `order`.

        The phase of a class, from 0 to 1, is the value in `offsets` of its first image in `order`.
        """
        if self.labels is not None:
            _, first_indices, labels, class_sizes = np.unique(
                self.labels[order], return_index=True, return_inverse=True, return_counts=True
            )
            rank = np.empty(len(labels))
            rank[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
                class_sizes.cumsum() - class_sizes, class_sizes
            )
            priorities = (rank + offsets[order[first_indices]][labels]) / class_sizes[labels]
            if np.minimum(class_sizes, min_class_size).sum() <= count:
                priorities[rank < min_class_size] = -1
            order = order[np.argsort(priorities, kind="stable")]
        return np.sort(order[:count])

    def _iterate_slices(self, batch_size: int | None) -> Iterator[slice]:
        batch_size = batch_size or compute_batch_size(self.shape)
        return (slice(start, min(start + batch_size, len(self))) for start in range(0, len(self), batch_size))

    def _read_skipping_unreadable(self, batch_slice: slice) -> ReadableBatch:
        indices = np.arange(batch_slice.start, batch_slice.stop)
        try:
            return ReadableBatch(indices, self.read(batch_slice), {})
        except UnreadableImageError:
            images = [self.read(slice(0))]
            unreadable = {}
        for index in indices.tolist():
            try:
                images.append(self.read(slice(index, index + 1)))
            except UnreadableImageError as error:
                unreadable[index] = error.reason
        return ReadableBatch(np.setdiff1d(indices, list(unreadable)), np.concatenate(images), unreadable)
