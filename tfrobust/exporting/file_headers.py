"""Reads an image file's format, size and EXIF orientation inside a TensorFlow graph, without decoding its pixels."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.data.images.decoding import MAX_CHUNK_COUNT

_ORIENTATION_TAG = 0x0112
_EXIF_LONG_TYPE = 4


class ImageFormat(enum.IntEnum):
    """The image formats that TensorFlow decodes."""

    JPEG = 0
    PNG = 1
    WEBP = 2
    GIF = 3
    BMP = 4


_MAGIC_BYTES = {
    ImageFormat.JPEG: b"\xff\xd8\xff",
    ImageFormat.PNG: b"\x89PNG",
    ImageFormat.WEBP: b"RIFF",
    ImageFormat.GIF: b"GIF8",
    ImageFormat.BMP: b"BM",
}


def require(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Returns `value` with a control dependency that raises at run time if `condition` is false."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=["The image cannot be served."])]):
        return tf.identity(value)


class ImageFile:
    """The header parser for one encoded image. Its operations raise at run time if the format is unsupported."""

    def __init__(self, content: tf.Tensor) -> None:
        self.content = content
        self.bytes = tf.io.decode_raw(content, tf.uint8)
        self._size = tf.size(self.bytes, tf.int64)
        matches = tf.stack([self.has_bytes(0, _MAGIC_BYTES[image_format]) for image_format in ImageFormat])
        self._format = require(tf.reduce_any(matches), tf.argmax(matches, output_type=tf.int32))

    def dispatch_by_format(self, branches: dict[ImageFormat, Callable[[], Any]]) -> Any:
        """Returns the result of the function in `branches` for this file's format."""
        return tf.switch_case(self._format, [branches[image_format] for image_format in ImageFormat])

    def read_uint(self, offset: Any, byte_count: int, big_endian: Any = True) -> tf.Tensor:
        """Returns the unsigned integer of `byte_count` bytes at each `offset`. Offsets are clamped to the file."""
        offsets = tf.minimum(tf.cast(offset, tf.int64)[..., None] + np.arange(byte_count), self._size - 1)
        weights = 256 ** np.arange(byte_count, dtype=np.int64)
        if tf.is_tensor(big_endian):
            weights = tf.where(big_endian, weights[::-1], weights)
        elif big_endian:
            weights = weights[::-1]
        return tf.reduce_sum(tf.cast(tf.gather(self.bytes, offsets), tf.int64) * weights, axis=-1)

    def has_bytes(self, offset: Any, expected_bytes: bytes) -> tf.Tensor:
        """Returns whether `expected_bytes`, at most 7 of them, are at `offset`."""
        return self.read_uint(offset, len(expected_bytes)) == int.from_bytes(expected_bytes, "big")

    def is_16_bit(self) -> tf.Tensor:
        """Returns whether the image has 16 bits per channel."""
        return (self._format == int(ImageFormat.PNG)) & self.has_bytes(24, b"\x10")

    def read_size(self) -> tf.Tensor:
        """Returns the width and height that the header declares, as int64 `[2]`."""
        return self.dispatch_by_format(
            {
                ImageFormat.JPEG: lambda: tf.io.extract_jpeg_shape(self.content, tf.int64)[1::-1],
                ImageFormat.PNG: lambda: self.read_uint([16, 20], 4),
                ImageFormat.WEBP: self._read_webp_size,
                ImageFormat.GIF: lambda: self.read_uint([6, 8], 2, False),
                ImageFormat.BMP: lambda: tf.abs((self.read_uint([18, 22], 4, False) + 2**31) % 2**32 - 2**31),
            }
        )

    def read_orientation(self) -> tf.Tensor:
        """Returns the EXIF orientation, from 1 to 8. It is 1 (upright) if the file has no valid one."""
        start = self.dispatch_by_format(
            {
                ImageFormat.JPEG: lambda: self._find_exif_chunk(2, self._parse_jpeg_segment) + 4,
                ImageFormat.PNG: lambda: self._find_exif_chunk(8, self._parse_png_chunk) + 8,
                ImageFormat.WEBP: lambda: self._find_exif_chunk(12, self._parse_webp_chunk) + 8,
                ImageFormat.GIF: lambda: self._size,
                ImageFormat.BMP: lambda: self._size,
            }
        )
        start += 6 * tf.cast(self.has_bytes(start, b"Exif"), tf.int64)
        big_endian = self.has_bytes(start, b"MM")
        ifd_offset = start + self.read_uint(start + 4, 4, big_endian)
        entry_count = self.read_uint(ifd_offset, 2, big_endian) * tf.cast(ifd_offset < self._size, tf.int64)
        entry_offsets = ifd_offset + 2 + 12 * tf.range(entry_count)
        is_long = self.read_uint(entry_offsets + 2, 2, big_endian) == _EXIF_LONG_TYPE
        values = tf.where(
            is_long, self.read_uint(entry_offsets + 8, 4, big_endian), self.read_uint(entry_offsets + 8, 2, big_endian)
        )
        is_valid = (self.read_uint(entry_offsets, 2, big_endian) == _ORIENTATION_TAG) & (values <= 8)
        return tf.maximum(tf.reduce_max(values * tf.cast(is_valid, tf.int64)), 1)

    def _read_webp_size(self) -> tf.Tensor:
        extended = self.read_uint([24, 27], 3, False) + 1
        lossy = self.read_uint([26, 28], 2, False) % 2**14
        lossless = self.read_uint(21, 4, False) // np.array([1, 2**14]) % 2**14 + 1
        return tf.where(self.has_bytes(12, b"VP8X"), extended, tf.where(self.has_bytes(12, b"VP8L"), lossless, lossy))

    def _find_exif_chunk(
        self, start_offset: int, parse_chunk: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    ) -> tf.Tensor:
        """Returns the offset of the EXIF chunk, or an offset past the end if there is none.

        Args:
            start_offset: Offset of the first chunk.
            parse_chunk: Maps a chunk's offset to whether it holds EXIF data, and to the next chunk's offset.
        """

        def advance(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            is_exif, next_offset = parse_chunk(offset)
            return tf.where(is_exif, offset, next_offset), is_exif | (next_offset >= self._size)

        initial_state = tf.constant(start_offset, tf.int64), tf.constant(False)
        offset, is_done = tf.while_loop(
            lambda _, is_done: ~is_done, advance, initial_state, maximum_iterations=MAX_CHUNK_COUNT
        )
        return require(is_done, offset)

    def _parse_jpeg_segment(self, offset: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marker = self.read_uint(offset, 2)
        has_length = (marker >= 0xFFC0) & (marker < 0xFFFF) & ((marker < 0xFFD0) | (marker > 0xFFD9))
        next_offset = tf.where(has_length, offset + 2 + self.read_uint(offset + 2, 2), offset + 1)
        is_exif = (marker == 0xFFE1) & self.has_bytes(offset + 4, b"Exif")
        return is_exif, tf.where(marker == 0xFFDA, self._size, next_offset)  # 0xFFDA starts the scan data.

    def _parse_png_chunk(self, offset: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        next_offset = tf.where(self.has_bytes(offset + 4, b"IEND"), self._size, offset + 12 + self.read_uint(offset, 4))
        return self.has_bytes(offset + 4, b"eXIf"), next_offset

    def _parse_webp_chunk(self, offset: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = self.read_uint(offset + 4, 4, False)
        return self.has_bytes(offset, b"EXIF"), offset + 8 + length + length % 2
