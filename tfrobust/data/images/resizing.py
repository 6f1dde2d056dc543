"""Resizing of images to a model's height, width and channels, as `keras.ops.image.resize` does it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import Geometry

MAX_PADDED_PIXELS = 200_000_000
_MAX_COPIED_VALUE_COUNT = 150_000_000
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)


def resize(images: np.ndarray | Sequence[np.ndarray], geometry: Geometry) -> np.ndarray:
    """Resizes `images` to `geometry`. TensorFlow is imported only if the size changes.

    Args:
        images: An array `[N,H,W,C]`, or a list of `[H,W,C]` of any sizes. Floats run from 0 to 1. Unsigned integers
            span their dtype's range and are rescaled after resizing, so a large photo is never held as floats.
        geometry: The output shape, the interpolation method and the aspect ratio handling.

    Returns:
        float32 `[N,H,W,C]` from 0 to 1.

    >>> resize(np.full((1, 2, 2, 1), 51, np.uint8), Geometry((2, 2, 3)))[0, 0, 0]
    array([0.2, 0.2, 0.2], dtype=float32)
    """
    if len(images) == 0:
        return np.empty((0, *geometry.shape), np.float32)
    if not isinstance(images, np.ndarray):
        runs = [list(run) for _, run in itertools.groupby(images, lambda image: (image.shape, image.dtype))]
        return np.concatenate([resize(np.stack(run) if len(run) > 1 else run[0][None], geometry) for run in runs])
    return Resizer(images).resize(geometry)


class Resizer:
    """Resizes one batch `[N,H,W,C]` to several sizes, converting it to a tensor at most once."""

    def __init__(self, images: np.ndarray) -> None:
        self._images = images if images.dtype.kind == "u" else images.astype(np.float32, copy=False)
        self._tensor: Any = None

    def resize(self, geometry: Geometry) -> np.ndarray:
        """Returns the images resized to `geometry`, as the function `resize` does."""
        images = self._images
        channels = geometry.shape[2]
        if images.shape[1:3] == geometry.shape[:2]:
            if images.dtype.kind == "u":
                images = np.divide(images, 256**images.itemsize - 1, dtype=np.float32)
            return images if images.shape[3] == channels else _convert_channels(images, channels).clip(0, 1)
        _validate_padded_size(images.shape[1:3], geometry)

        import tensorflow as tf

        with tf.device("CPU"):
            if self._tensor is None:
                self._tensor = tf.raw_ops.Identity(input=images)  # Unlike `convert_to_tensor`, it shares the memory.
            if geometry.fit == "stretch" or images[0].size <= _MAX_COPIED_VALUE_COUNT:
                return resize_tensor(self._tensor, geometry).numpy()
            # Cropping and padding copy their input, so a huge image goes through them a channel at a time.
            plane_geometry = geometry._replace(shape=(*geometry.shape[:2], 1))
            planes = [
                resize_tensor(self._tensor[..., channel : channel + 1], plane_geometry)
                for channel in range(images.shape[3])
            ]
        return resize(np.concatenate(planes, axis=3), geometry)

    def downsample(self, short_side_length: int) -> np.ndarray:
        """Returns the images as float32, area-averaged to a short side of at most `short_side_length`."""
        _, height, width, channels = self._images.shape
        scale = min(short_side_length / min(height, width), 1)
        geometry = Geometry((round(height * scale), round(width * scale), channels), "area")
        if scale >= 1 / 4:
            return self.resize(geometry)
        # Averaging every pixel of a large photo is slow, so 36 pixels are sampled for each output pixel.
        return resize(self.resize(Geometry((3 * geometry.shape[0], 3 * geometry.shape[1], channels))), geometry)


def resize_tensor(images: Any, geometry: Geometry) -> Any:
    """Resizes the tensor `images` `[N,H,W,C]` to `geometry`, eagerly or in a graph. Only C must be static.

    Bicubic and Lanczos filters overshoot at edges, so the result is clipped to 0 to 1, as Keras clips uint8 images.
    """
    import tensorflow as tf

    max_value = images.dtype.max if images.dtype.is_unsigned else 1
    size = geometry.shape[:2]
    if tuple(images.shape[1:3]) != size:
        if geometry.fit != "stretch":
            images = _fit_aspect_ratio(images, geometry)
        images = tf.image.resize(images, size, "lanczos3" if geometry.resize == "lanczos" else geometry.resize)
    images = _convert_channels(tf.cast(images, tf.float32) / max_value, geometry.shape[2])
    return tf.clip_by_value(images, 0.0, 1.0)


def downsample_image(image: np.ndarray, short_side_length: int) -> np.ndarray:
    """Applies `Resizer.downsample` to one `image` `[H,W,C]`."""
    return Resizer(image[None]).downsample(short_side_length)[0]


def _convert_channels(images: Any, channels: int) -> Any:
    """Drops alpha, and converts RGB to grayscale by ITU-R 601 or the reverse. `images` is an array or a tensor."""
    if images.shape[3] == channels:
        return images
    images = images[..., :3] if images.shape[3] >= 3 else images[..., :1]
    if images.shape[3] == 3 and channels not in (1, 3):
        raise InputError(f"The model takes {channels} channels, but the images are RGB. Pass arrays with that count.")
    return images @ _LUMA_WEIGHTS if images.shape[3] > channels else images * np.ones(channels, np.float32)


def _fit_aspect_ratio(images: Any, geometry: Geometry) -> Any:
    """Center-crops or zero-pads `images` to the aspect ratio of `geometry`, rounding as Keras does."""
    import tensorflow as tf

    height = tf.shape(images)[1]
    width = tf.shape(images)[2]
    fitting_height = tf.cast(tf.cast(width * geometry.shape[0], tf.float32) / geometry.shape[1], tf.int32)
    fitting_width = tf.cast(tf.cast(height * geometry.shape[1], tf.float32) / geometry.shape[0], tf.int32)
    if geometry.fit == "pad":
        rows = tf.maximum(fitting_height - height, 0) // 2
        columns = tf.maximum(fitting_width - width, 0) // 2
        return tf.pad(images, [[0, 0], [rows, rows], [columns, columns], [0, 0]])
    rows = tf.maximum(tf.minimum(fitting_height, height), 1)
    columns = tf.maximum(tf.minimum(fitting_width, width), 1)
    top = (height - rows) // 2
    left = (width - columns) // 2
    return images[:, top : top + rows, left : left + columns]


def _validate_padded_size(size: tuple[int, ...], geometry: Geometry) -> None:
    aspect = geometry.shape[0] / geometry.shape[1]
    if geometry.fit == "pad" and max(size[0] ** 2 / aspect, size[1] ** 2 * aspect) > MAX_PADDED_PIXELS:
        raise InputError(
            f"An image of {size[0]}×{size[1]} would be padded to over {MAX_PADDED_PIXELS:,} pixels, the limit. "
            "Store it smaller, or pass --fit=crop."
        )
