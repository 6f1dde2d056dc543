"""`ImageStore`: the interface to the pixels behind an `ImageDataset`."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from tfrobust.core.preprocessing import Geometry, Shape


class ImageStore(Protocol):
    """The images of one split by row index. Implementations are thread-safe."""

    def read(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        """Returns the images at `rows` as float32 `[N,H,W,C]` from 0 to 1, resized to `geometry`."""

    def read_unresized(self, rows: np.ndarray, short_side_length: int) -> list[np.ndarray]:
        """Returns the images at `rows` in their stored aspect ratio, downsampled to `short_side_length` at most."""

    def register_sizes(self, geometries: Iterable[Geometry], short_side_lengths: Iterable[int]) -> None:
        """Declares the `geometries` and `short_side_lengths` that will be read."""

    def get_ids(self, rows: np.ndarray, geometry: Geometry) -> np.ndarray:
        """Returns the ids of `rows`. They are likely to be read at `geometry` next."""

    def set_cached_ids(self, rows: np.ndarray, ids: np.ndarray) -> None:
        """Sets the `ids` of `rows`, so that they are not computed."""

    def iterate_shapes(self, rows: np.ndarray) -> Iterator[Shape]:
        """Yields each stored shape among `rows` at least once."""

    def get_names(self, rows: np.ndarray) -> list[str] | list[int]:
        """Returns the path or index that names each of `rows`."""

    def iterate_stored_bytes(self, rows: np.ndarray) -> Iterator[bytes | memoryview]:
        """Yields buffers that together determine the images at `rows`, without decoding them."""

    def read_format1_pixels(self, row: int) -> np.ndarray:
        """Returns the image `[H,W,C]` at `row`, from 0 to 1, decoded exactly as for the fingerprint of format 1."""

    def to_picklable(self, rows: np.ndarray) -> "ImageStore":
        """Returns a picklable store of only `rows`, in that order."""
