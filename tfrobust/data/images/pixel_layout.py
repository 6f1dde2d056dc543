"""Inference of the axis order of image arrays."""

import math
from typing import NamedTuple

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import Shape


class ArrayLayout(NamedTuple):
    """An image's height, width and channels, and whether the channels are stored first."""

    shape: Shape
    channels_first: bool


def infer_image_shape(shape: tuple[int, ...]) -> ArrayLayout | None:
    """Returns the layout of one image whose array has `shape`, or None if no image has that shape.

    >>> infer_image_shape((3, 32, 48))
    ArrayLayout(shape=(32, 48, 3), channels_first=True)
    """
    match shape:
        case (size,):
            for channels in (1, 3):
                side_length = math.isqrt(size // channels)
                if size and side_length * side_length * channels == size:
                    return ArrayLayout((side_length, side_length, channels), False)
        case (height, width):
            return ArrayLayout((height, width, 1), False)
        case (height, width, channels) if channels <= 4:
            return ArrayLayout((height, width, channels), False)
        case (channels, height, width) if channels <= 4:
            return ArrayLayout((height, width, channels), True)
    return None


def to_channels_last(images: np.ndarray, layout: ArrayLayout) -> np.ndarray:
    """Returns `images`, which are stored in `layout`, as `[N,H,W,C]`."""
    height, width, channels = layout.shape
    if layout.channels_first:
        return images.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    return images.reshape(-1, height, width, channels)


def has_planar_channels(name: str, rows: np.ndarray, shape: Shape) -> bool:
    """Returns whether the flat RGB `rows` are channels-first, as in CIFAR, by the lower total variation.

    Raises:
        InputError: The total variations of the two layouts differ by less than 10%.
    """
    rows = rows.astype(np.float32)
    interleaved, planar = (
        to_channels_last(rows, ArrayLayout(shape, channels_first)) for channels_first in (False, True)
    )
    if np.array_equal(interleaved, planar):
        return False
    total_variations = [
        sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (1, 2)) for images in (interleaved, planar)
    ]
    if min(total_variations) > 0.9 * max(total_variations):
        raise InputError(
            f"{name} has flat rows of {rows.shape[1]:,} values, which may be channels-last or channels-first. "
            "Reshape them to [N,H,W,3] or [N,3,H,W]."
        )
    return bool(total_variations[1] < total_variations[0])
