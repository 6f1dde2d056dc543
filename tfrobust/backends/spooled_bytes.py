"""`SpooledBytes`: keeps a model's content out of memory while other models are evaluated."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any


class SpooledBytes:
    """Blocks of bytes in a temporary file. They are pickled by value, so that they can be sent to another host."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(2**16)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._extents = [(self._file.tell(), self._file.write(block)) for block in blocks]

    def __getitem__(self, index: int) -> bytes:
        start, length = self._extents[index]
        with self._lock:
            self._file.seek(start)
            return self._file.read(length)

    def __iter__(self) -> Iterator[bytes]:
        return (self[index] for index in range(len(self._extents)))

    def __reduce__(self) -> tuple[Any, ...]:
        return SpooledBytes, (list(self),)
