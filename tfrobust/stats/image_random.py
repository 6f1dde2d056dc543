"""`ImageRandom`: random numbers that depend on an image's id, and not on its index in a batch."""

import dataclasses
import zlib
from collections.abc import Iterator

import numpy as np


def splitmix64(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64 (Steele et al. 2014) to `values`: a bijection of uint64 with full avalanche.

    Examples:
        >>> hex(splitmix64(np.uint64([0]))[0])
        '0xe220a8397b1dcdaf'
    """
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclasses.dataclass(frozen=True, eq=False)
class ImageRandom:
    """A stateless random stream for each image. Repeated calls return the same numbers; `fork` gives independent ones.

    Attributes:
        keys: The uint64 seeds `[N]` of the streams.

    Examples:
        >>> batch = ImageRandom(np.uint64([7, 8]))
        >>> single = ImageRandom(np.uint64([8]))
        >>> bool(batch.fork("angle").draw_uniform()[1, 0] == single.fork("angle").draw_uniform()[0, 0])
        True
    """

    keys: np.ndarray

    def fork(self, *salts: int | str) -> "ImageRandom":
        """Returns independent streams for the same images, derived from `salts` such as a seed or a name."""
        keys = self.keys
        for salt in salts:
            keys = splitmix64(splitmix64(keys) ^ np.uint64(zlib.crc32(str(salt).encode())))
        return ImageRandom(keys)

    def draw_uniform(self, count: int = 1) -> np.ndarray:
        """Draws uniform numbers `[N,count]` in [0, 1)."""
        bits = splitmix64(splitmix64(self.keys)[:, None] ^ np.arange(count, dtype=np.uint64))
        return (bits >> np.uint64(11)) * 2.0**-53

    def create_generators(self) -> Iterator[np.random.Generator]:
        """Creates a NumPy generator for each image, for drawing whole arrays."""
        return map(np.random.default_rng, self.keys.tolist())
