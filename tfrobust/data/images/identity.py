"""Image ids: 64-bit hashes of all pixels that are independent of the storage format."""

import numpy as np
import xxhash

from tfrobust.core.parsers import Bounds
from tfrobust.data.images.pixel_ranges import to_unit_range
from tfrobust.stats.image_random import splitmix64

# The levels of 8-bit and of 12-bit images all fall on this grid, and 16-bit levels stay apart on it.
_FINE_MAX_LEVEL = 255 * 273
_CHUNK_VALUE_COUNT = 2**16
_STRIP_PIXEL_COUNT = 2**18


def compute_image_ids(images: np.ndarray, data_range: Bounds) -> np.ndarray:
    """Returns the uint64 ids `[N]` of stored `images` `[N,H,W,C]` with the pixel range `data_range`.

    Models record these ids, so the result for an image must never change.

    >>> gray = np.arange(4, dtype=np.uint8).reshape(1, 2, 2, 1)
    >>> bool(compute_image_ids(gray, (0, 255)) == compute_image_ids(gray.repeat(3, axis=3) / 127.5 - 1, (-1, 1)))
    True
    """
    count, height, width, channels = images.shape
    strip_height = max(_STRIP_PIXEL_COUNT // width, 1)
    if height > strip_height:
        ids_by_strip = [
            compute_image_ids(images[:, top : top + strip_height], data_range) for top in range(0, height, strip_height)
        ]
        return np.array(
            [xxhash.xxh3_64_intdigest(strip_ids) for strip_ids in np.stack(ids_by_strip, 1).astype("<u8")], np.uint64
        )
    chunk_size = max(_CHUNK_VALUE_COUNT // (height * width * channels), 1)
    ids: list[int] = []
    for start in range(0, count, chunk_size):
        ids += _hash_images(images[start : start + chunk_size], data_range)
    return np.array(ids, np.uint64)


def hash_ids(ids: np.ndarray, seed: int) -> np.ndarray:
    """Returns a pseudorandom uint64 for each of `ids`, which depends only on that id and `seed`."""
    return splitmix64(ids + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64))


def _hash_images(images: np.ndarray, data_range: Bounds) -> list[int]:
    """Hashes each of `images` on the 8-bit grid if its values lie on it, and else on the fine grid."""
    if images.dtype == np.uint8 and data_range == (0, 255):
        return _hash_levels(images, 255)
    unit_images = to_unit_range(images, data_range)
    error = unit_images * np.float32(255)
    levels = np.rint(error)
    error -= levels
    tolerance = 0.13 if images.dtype == np.float16 else 0.0015
    is_8_bit = np.abs(error, out=error).reshape(len(images), -1).max(axis=1) < tolerance
    coarse_hashes = _hash_levels(levels.astype(np.uint8), 255)
    if is_8_bit.all():
        return coarse_hashes
    fine_hashes = _hash_levels(np.rint(unit_images * np.float32(_FINE_MAX_LEVEL)).astype("<u4"), _FINE_MAX_LEVEL)
    return [
        coarse_hash if is_exact else fine_hash
        for coarse_hash, fine_hash, is_exact in zip(coarse_hashes, fine_hashes, is_8_bit, strict=True)
    ]


def _hash_levels(levels: np.ndarray, max_level: int) -> list[int]:
    count, height, width, channels = levels.shape
    seed = (height << 36) + (width << 4) + levels.itemsize
    if channels == 1:
        return [xxhash.xxh3_64_intdigest(image, seed) for image in np.ascontiguousarray(levels).reshape(count, -1)]
    canonical_images = (_drop_redundant_channels(image, max_level) for image in levels)
    return [xxhash.xxh3_64_intdigest(np.ascontiguousarray(image).data, seed) for image in canonical_images]


def _drop_redundant_channels(image: np.ndarray, max_level: int) -> np.ndarray:
    """Returns `image` without an opaque alpha channel, and with one channel if it is grayscale."""
    if image.shape[2] in (2, 4) and (image[..., -1] == max_level).all():
        image = image[..., :-1]
    if image.shape[2] == 3:
        middle_row = image[len(image) // 2]  # One row cheaply identifies most color images.
        if all((region[..., 0] == region[..., channel]).all() for region in (middle_row, image) for channel in (1, 2)):
            return image[..., 0]
    return image
