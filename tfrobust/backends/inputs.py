"""The shape and dtype with which images are fed to a model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.core.preprocessing import Shape


class DataInfo(NamedTuple):
    """Properties of the images, which fill in the dynamic dimensions of a model's input.

    Attributes:
        size: The height and width of all images, or None if they have mixed sizes.
        channel_count: 1 or 3.
        sample: Returns a few images at a given shape, as float32 `[N,H,W,C]` in [0, 1]. If None, noise is used.
    """

    size: tuple[int, int] | None
    channel_count: int
    sample: Callable[[Shape], np.ndarray] | None = None

    def get_sample_images(self, shape: Shape) -> np.ndarray:
        """Returns a few images of `shape` in [0, 1], with which to probe a model."""
        return self.sample(shape) if self.sample else np.random.default_rng(0).random((8, *shape), np.float32)


def require_one_input(input_names: Sequence[str]) -> None:
    """Raises `InputError` unless `input_names` has exactly one entry."""
    if len(input_names) != 1:
        raise InputError(
            f"The model takes {len(input_names)} inputs ({format_list(input_names)}), and only images can be supplied. "
            "Wrap it in a model whose one input is the images."
        )


def cast_with_saturation(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Casts `values` to `dtype`, rounding and clipping them if it is an integer type.

    >>> cast_with_saturation(np.array([-3.0, 0.6, 300.0]), np.uint8)
    array([  0,   1, 255], dtype=uint8)
    """
    if np.issubdtype(dtype, np.integer):
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)
