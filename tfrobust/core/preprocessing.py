"""The resizing and normalization that convert an image to a model's input."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.parsers import Bounds

Shape = tuple[int, int, int]
RESIZE_METHODS = ("bilinear", "nearest", "bicubic", "area", "lanczos")
FIT_MODES = ("stretch", "crop", "pad")
DATA_FORMATS = ("channels_last", "channels_first", "flat")


def format_shape(shape: tuple[int | None, ...]) -> str:
    """Returns `shape` formatted for a message.

    >>> format_shape((None, 28, 28))
    'any×28×28'
    """
    return "×".join("any" if length is None else str(length) for length in shape)


class Geometry(NamedTuple):
    """The target shape of an image and the method of resizing to it.

    Attributes:
        shape: The height, width and channel count.
        resize: One of `RESIZE_METHODS`, as implemented by `tf.image.resize` without antialiasing.
        fit: One of `FIT_MODES`, for another aspect ratio: "stretch", center "crop", or "pad" with black.
    """

    shape: Shape
    resize: str = "bilinear"
    fit: str = "stretch"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """An image is resized, scaled to `range`, reordered and standardized, in that order. A field of None is unknown.

    Attributes:
        size: The height and width.
        resize: See `Geometry`. None is treated as "bilinear".
        fit: See `Geometry`. None is treated as "stretch".
        range: The minimum and maximum pixel value before standardization.
        mean: The mean to subtract: one value, or one for each channel in the model's channel order.
        std: The standard deviation to divide by, in the same form as `mean`.
        channel_order: "rgb" or "bgr".
        data_format: The resolved input layout, one of `DATA_FORMATS`. It is stored so that a trained model reopens
            without the flag. A model's digest already covers it, so comparisons and hashes ignore it.
    """

    size: tuple[int, int] | None = None
    resize: str | None = None
    fit: str | None = None
    range: Bounds | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channel_order: str | None = None
    data_format: str | None = dataclasses.field(default=None, compare=False)

    def with_defaults(self, defaults: "Preprocessing") -> "Preprocessing":
        """Returns a copy whose unknown fields are taken from `defaults`.

        The `mean` and `std` of `defaults` are relative to its `range`, so they are dropped if the two ranges differ.
        """
        known_fields = {name: value for name, value in vars(self).items() if value is not None}
        if self.range not in (None, defaults.range):
            defaults = dataclasses.replace(defaults, mean=None, std=None)
        return dataclasses.replace(defaults, **known_fields)

    def to_geometry(self, shape: Shape) -> Geometry:
        """Returns the `Geometry` that resizes images to `shape`."""
        return Geometry(shape, self.resize or "bilinear", self.fit or "stretch")

    def compute_scale_and_offset(self, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the per-channel a and b for which a·x + b is the model's input for a pixel value x from 0 to 1.

        Raises:
            InputError: The length of `mean` or `std` is neither 1 nor `channel_count`.
        """
        mean = np.array(self.mean or [0.0])
        std = np.array(self.std or [1.0])
        for flag, values in (("--input_mean", mean), ("--input_std", std)):
            if len(values) not in (1, channel_count):
                raise InputError(
                    f"{flag} has {len(values)} values, but the model takes {channel_count} channel(s). "
                    "Pass one value, or one for each channel."
                )
        min_value, max_value = self.range or (0, 1)
        scale = np.resize((max_value - min_value) / std, channel_count)
        offset = np.resize((min_value - mean) / std, channel_count)
        return scale.astype(np.float32), offset.astype(np.float32)

    def normalize(self, images: Any) -> Any:
        """Converts an array or tensor of RGB or grayscale `images` `[N,H,W,C]` from 0 to 1 to the model's input values.

        >>> Preprocessing(range=(-1, 1)).normalize(np.full((1, 1, 1, 1), 0.75)).item()
        0.5
        """
        scale, offset = self.compute_scale_and_offset(images.shape[-1])
        if self.channel_order == "bgr":
            images = images[..., ::-1]
        # NumPy broadcasts a scalar much faster than a vector over the short channel axis.
        if (scale != 1).any():
            images = images * (scale[0] if (scale == scale[0]).all() else scale)
        if offset.any():
            images = images + (offset[0] if (offset == offset[0]).all() else offset)
        return images

    def to_flags(self) -> list[str]:
        """Returns the command-line flags that specify the known fields.

        >>> Preprocessing(size=(8, 6), range=(0, 255)).to_flags()
        ['--image_size=8:6', '--input_range=0:255']
        """

        def join_numbers(numbers: tuple[float, ...] | None, separator: str) -> str | None:
            return separator.join(f"{number:g}" for number in numbers) if numbers else None

        values = {
            "image_size": join_numbers(self.size, ":"),
            "resize": self.resize,
            "fit": self.fit,
            "input_range": join_numbers(self.range, ":"),
            "input_mean": join_numbers(self.mean, ","),
            "input_std": join_numbers(self.std, ","),
            "channel_order": self.channel_order,
        }
        return [f"--{name}={value}" for name, value in values.items() if value]
