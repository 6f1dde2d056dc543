"""`ImageCache`: a disk cache of generated images, which the models of one run share."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from tfrobust.core.runtime.disk_array_list import DiskArrayList

DEFAULT_MAX_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class ImageCache:
    """Adds entries to temporary files until they total `max_bytes`. A copy on a cluster worker caches nothing."""

    max_bytes: int = dataclasses.field(default=0, compare=False)
    _entries: dict[Hashable, DiskArrayList] = dataclasses.field(default_factory=dict, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, ()

    def get_or_generate(self, key: Hashable, generate: Callable[[], Iterable[np.ndarray]]) -> Iterator[np.ndarray]:
        """Yields the cached arrays for `key`, or else those of `generate()`, which it caches if there is space."""
        if key in self._entries:
            yield from (self._entries[key][index] for index in range(len(self._entries[key])))
        elif sum(entry.size_bytes for entry in list(self._entries.values())) >= self.max_bytes:
            yield from generate()
        else:
            entry = DiskArrayList()
            for array in generate():
                entry.append(array)
                yield array
            self._entries[key] = entry
