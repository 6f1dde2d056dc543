"""A list of arrays backed by a temporary file, so that memory use does not grow with their total size."""

import array
import tempfile
import threading
import weakref

import numpy as np


class DiskArrayList:
    """An append-only list of arrays. Its file is deleted when the list is garbage collected."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = array.array("q", [0])
        self._layouts: list[tuple[tuple[int, ...], np.dtype]] = []

    def __len__(self) -> int:
        return len(self._layouts)

    @property
    def size_bytes(self) -> int:
        """The total size of the arrays in bytes."""
        return self._offsets[-1]

    def append(self, values: np.ndarray) -> None:
        """Appends the array `values`."""
        layout = (values.shape, values.dtype)
        self._file.seek(self.size_bytes)
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._offsets.append(self.size_bytes + values.nbytes)
        # Consecutive arrays with the same shape and dtype reference one tuple, which saves memory.
        self._layouts.append(self._layouts[-1] if self._layouts[-1:] == [layout] else layout)

    def __getitem__(self, index: int) -> np.ndarray:
        shape, dtype = self._layouts[index]
        with self._lock:
            self._file.seek(self._offsets[index])
            buffer = self._file.read(self._offsets[index + 1] - self._offsets[index])
        return np.frombuffer(buffer, dtype).reshape(shape)
