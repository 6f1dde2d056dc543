"""Decodes and resizes encoded files and uint8 images inside a TensorFlow graph, matching `tfrobust.data`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Geometry
from tfrobust.data.images.decoding import MAX_PIXELS
from tfrobust.data.images.resizing import MAX_PADDED_PIXELS, resize_tensor
from tfrobust.exporting.file_headers import ImageFile, ImageFormat, require

DECODABLE_CHANNEL_COUNTS = (1, 3)
_Pair = tuple[Any, Any]


def _resize(pixels: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    if geometry.fit == "pad":
        image_size = tf.cast(tf.shape(pixels)[1:3], tf.float32)
        padded_pixel_count = tf.reduce_max(image_size / geometry.shape[:2]) ** 2 * (
            geometry.shape[0] * geometry.shape[1]
        )
        pixels = require(padded_pixel_count <= MAX_PADDED_PIXELS, pixels)
    return resize_tensor(pixels, geometry)


def _rescale(pixels: tf.Tensor, data_range: Bounds | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns integer `pixels` in a form that `resize_tensor` accepts, and whether each image is within `data_range`.

    `data_range` applies only if the dtype of `pixels` can represent it.
    """
    if not data_range or data_range == (0, pixels.dtype.max) or data_range[1] > pixels.dtype.max + 1:
        return pixels, tf.ones(tf.shape(pixels)[:1], tf.bool)
    min_value, max_value = data_range
    rescaled = (tf.cast(pixels, tf.float32) - min_value) / (max_value - min_value)
    return rescaled, tf.reduce_all((rescaled >= 0) & (rescaled <= 1), axis=[1, 2, 3])


def preprocess_uint8(
    pixels: tf.Tensor, geometry: Geometry, data_range: Bounds | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts uint8 `pixels` `[N,H,W,C]` of any size to float32 images at `geometry`.

    A model with 1 or 3 channels accepts grayscale, RGB and RGBA.

    Returns:
        The images, and whether each is within `data_range`.
    """

    def preprocess_channels(channel_count: int) -> tuple[tf.Tensor, tf.Tensor]:
        scaled, is_in_range = _rescale(
            tf.ensure_shape(pixels[..., :channel_count], [None, None, None, channel_count]), data_range
        )
        return _resize(scaled, geometry), is_in_range

    if geometry.shape[2] not in DECODABLE_CHANNEL_COUNTS:
        return preprocess_channels(geometry.shape[2])
    return tf.cond(tf.shape(pixels)[3] >= 3, lambda: preprocess_channels(3), lambda: preprocess_channels(1))


def _decode_bmp(file: ImageFile) -> tf.Tensor:
    """Decodes a BMP `file`. TensorFlow ignores palettes, which are applied here, and compression, which is rejected."""
    bits_per_pixel = file.read_uint(28, 2, False)
    compression = file.read_uint(30, 4, False)
    content = require((compression == 0) | ((compression == 3) & (bits_per_pixel == 32)), file.content)
    pixels = tf.io.decode_bmp(content)
    palette = file.read_uint(14 + file.read_uint(14, 4, False) + 4 * np.arange(256)[:, None] + np.array([2, 1, 0]), 1)
    return tf.cond(
        bits_per_pixel == 8,
        lambda: tf.gather(tf.cast(palette, tf.uint8), tf.cast(pixels[..., 0], tf.int32)),
        lambda: pixels[..., :3],
    )


def _decode_8_bit(file: ImageFile) -> tf.Tensor:
    def decode_first_frame() -> tf.Tensor:
        return tf.io.decode_image(file.content, expand_animations=False)[..., :3]

    return file.dispatch_by_format(
        {
            ImageFormat.JPEG: lambda: tf.io.decode_jpeg(file.content, 3),
            ImageFormat.PNG: lambda: tf.io.decode_png(file.content, 3),
            ImageFormat.WEBP: decode_first_frame,
            ImageFormat.GIF: decode_first_frame,
            ImageFormat.BMP: lambda: _decode_bmp(file),
        }
    )


def _apply_orientation(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def transpose_and_flip() -> tf.Tensor:
        flips = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], orientation - 1)
        return tf.reverse(tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2])), tf.where(flips)[:, 0])

    return tf.ensure_shape(tf.cond(orientation == 1, lambda: pixels, transpose_and_flip), [None, None, 3])


@functools.lru_cache(maxsize=4)
def _build_decoder(geometry: Geometry, data_range: Bounds | None) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function from one encoded file to its image at `geometry`, which raises if the file is unreadable."""

    def preprocess(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
        pixels, is_in_range = _rescale(_apply_orientation(pixels, orientation)[None], data_range)
        return _resize(require(is_in_range[0], pixels), geometry)[0]

    def decode_file(content: tf.Tensor) -> tf.Tensor:
        file = ImageFile(content)
        declared_pixel_count = tf.reduce_prod(tf.cast(file.read_size(), tf.float64))
        file.content = require(declared_pixel_count <= MAX_PIXELS, content)
        orientation = file.read_orientation()
        return tf.cond(
            file.is_16_bit(),
            lambda: preprocess(tf.io.decode_png(file.content, 3, tf.uint16), orientation),
            lambda: preprocess(_decode_8_bit(file), orientation),
        )

    return tf.function(decode_file, [tf.TensorSpec([], tf.string)], autograph=False)


def decode_files(files: tf.Tensor, geometry: Geometry, data_range: Bounds | None = None) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes `files` to float32 images at `geometry`, without failing the batch for an unreadable file.

    A graph cannot catch exceptions, but a `tf.data` pipeline can skip an element that raises.

    Args:
        files: Encoded images `[N]`.
        geometry: Target shape and resizing method.
        data_range: Pixel range of the files whose dtype can represent it, as for 12-bit images in 16-bit files.

    Returns:
        The images, and whether each file was readable. The image of an unreadable file is all zeros.
    """
    decode_file = _build_decoder(geometry, data_range)
    file_count = tf.size(files)

    @tf.autograph.experimental.do_not_convert
    def decode_indexed(index: tf.Tensor, content: tf.Tensor) -> _Pair:
        return index, decode_file(content)

    @tf.autograph.experimental.do_not_convert
    def accumulate(state: _Pair, decoded: _Pair) -> _Pair:
        images, is_readable = state
        index, image = decoded
        return images.write(index, image), is_readable.write(index, True)

    initial_state = (
        tf.TensorArray(tf.float32, file_count, element_shape=geometry.shape),
        tf.TensorArray(tf.bool, file_count, element_shape=[]),
    )
    pipeline = tf.data.Dataset.from_tensor_slices((tf.range(file_count), files)).map(decode_indexed).ignore_errors()
    images, is_readable = pipeline.reduce(initial_state, accumulate)
    return images.stack(), is_readable.stack()
