"""A size-limited disk cache of decoded pixels."""

import shutil
import tempfile
import threading
from collections.abc import Hashable

import numpy as np

from tfrobust.core.runtime.disk_array_list import DiskArrayList

MAX_CACHE_BYTES = 8 * 2**30


class PixelCache:
    """Arrays by row and view in a temporary file, limited to `max_bytes` and to half of the free disk space."""

    def __init__(self, row_count: int, max_bytes: int) -> None:
        self._row_count = row_count
        self._max_bytes = max_bytes
        self._arrays: DiskArrayList | None = None
        self._array_indices: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()

    def contains(self, row: int, view: Hashable) -> bool:
        """Returns whether `view` of `row` is cached."""
        return view in self._array_indices and self._array_indices[view][row] >= 0

    def get(self, row: int, view: Hashable) -> np.ndarray | None:
        """Returns the cached `view` of `row`, or None."""
        with self._lock:
            if self._arrays is None or not self.contains(row, view):
                return None
            return self._arrays[self._array_indices[view][row]]

    def has_capacity(self, byte_count: int, fraction: float = 1) -> bool:
        """Returns whether `byte_count` more bytes fit within `fraction` of the size limit."""
        return (0 if self._arrays is None else self._arrays.size_bytes) + byte_count <= fraction * self._max_bytes

    def put(self, row: int, view: Hashable, pixels: np.ndarray) -> None:
        """Caches `pixels` as `view` of `row`, if they fit."""
        with self._lock:
            if self._arrays is None and self._max_bytes:
                self._max_bytes = min(self._max_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 2)
                self._arrays = DiskArrayList()
            if self._arrays is None or self.contains(row, view) or not self.has_capacity(pixels.nbytes):
                return
            self._arrays.append(pixels)
            if view not in self._array_indices:
                self._array_indices[view] = np.full(self._row_count, -1, np.int32)
            self._array_indices[view][row] = len(self._arrays) - 1
