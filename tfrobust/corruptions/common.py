"""The `common` suite: the 15 corruptions of Hendrycks and Dietterich (2019), for images of any size.

The parameters are those of CIFAR-10-C at 32 pixels, and of ImageNet-C in the `imagecorruptions` package at 224.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrobust.corruptions import blur, digital, noise, weather
from tfrobust.stats.image_random import ImageRandom

_CIFAR_SIZE = 32
_IMAGENET_SIZE = 224


class Strength(NamedTuple):
    """A dimensionless parameter, with its value at each severity for 32 pixels (`small`) and 224 (`large`)."""

    small: tuple[float, ...]
    large: tuple[float, ...]

    def interpolate(self, severity: int, short_side_length: int) -> float:
        """Returns the value at `severity`: linear in log(`short_side_length`) from 32 to 224, and constant outside."""
        values = self.small[severity - 1], self.large[severity - 1]
        return float(np.interp(math.log(short_side_length), np.log([_CIFAR_SIZE, _IMAGENET_SIZE]), values))


class Length(NamedTuple):
    """A parameter in pixels, with its value at each severity for 32 pixels (`small`) and 224 (`large`)."""

    small: tuple[float, ...]
    large: tuple[float, ...]

    def interpolate(self, severity: int, short_side_length: int) -> float:
        """Returns the value at `severity`: linear in `short_side_length` from 32 to 224, and constant below 32.

        Above 224 it is proportional to `short_side_length`.

        >>> [Length((1,), (5,)).interpolate(1, length) for length in (16, 32, 128, 224, 448)]
        [1.0, 1.0, 3.0, 5.0, 10.0]
        """
        values = self.small[severity - 1], self.large[severity - 1]
        return float(np.interp(short_side_length, [_CIFAR_SIZE, _IMAGENET_SIZE], values)) * max(
            1, short_side_length / _IMAGENET_SIZE
        )


def apply_per_image(
    function: Callable[..., np.ndarray], images: np.ndarray, random: ImageRandom, **parameters: float
) -> np.ndarray:
    """Calls `function` on each of `images` with its generator from `random` and `parameters`."""
    pairs = zip(images, random.create_generators(), strict=True)
    return np.stack([function(image, generator, **parameters) for image, generator in pairs])


class CommonCorruption:
    """A `function` of one image and a random generator, with the tables of its keyword `parameters`."""

    def __init__(self, function: Callable[..., np.ndarray], **parameters: Strength | Length) -> None:
        self.function = function
        self.parameters = parameters

    def apply(self, images: np.ndarray, severity: int, random: ImageRandom) -> np.ndarray:
        """Corrupts `images` `[N,H,W,C]` at `severity`, scaled to their short side. The result is not clipped."""
        values = {name: table.interpolate(severity, min(images.shape[1:3])) for name, table in self.parameters.items()}
        return apply_per_image(self.function, images, random, **values)


COMMON = {
    "gaussian_noise": CommonCorruption(
        noise.add_gaussian_noise, sigma=Strength((0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38))
    ),
    "shot_noise": CommonCorruption(
        noise.add_shot_noise, photon_count=Strength((500, 250, 100, 75, 50), (60, 25, 12, 5, 3))
    ),
    "impulse_noise": CommonCorruption(
        noise.add_impulse_noise, fraction=Strength((0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27))
    ),
    "defocus_blur": CommonCorruption(
        blur.apply_defocus_blur,
        # Any radius below 1 gives one pixel. These replace the published 0.3, 0.4 and 0.5 to interpolate better.
        radius=Length((0.6, 0.7, 0.8, 1, 1.5), (3, 4, 6, 8, 10)),
        edge_sigma=Strength((0.4, 0.5, 0.6, 0.2, 0.1), (0.1, 0.5, 0.5, 0.5, 0.5)),
    ),
    "glass_blur": CommonCorruption(
        blur.apply_glass_blur,
        sigma=Length((0.05, 0.25, 0.4, 0.25, 0.4), (0.7, 0.9, 1, 1.1, 1.5)),
        max_offset=Length((1, 1, 1, 1, 1), (1, 2, 2, 3, 4)),
        iteration_count=Strength((1, 1, 1, 2, 2), (2, 1, 3, 2, 2)),
    ),
    "motion_blur": CommonCorruption(
        blur.apply_motion_blur,
        sigma=Length((1, 1.5, 2, 2, 2.5), (3, 5, 8, 12, 15)),
        length=Length((4, 6, 8, 8, 10), (20, 30, 30, 30, 40)),
    ),
    "zoom_blur": CommonCorruption(
        blur.apply_zoom_blur,
        max_zoom=Strength((1.06, 1.11, 1.15, 1.2, 1.25), (1.11, 1.15, 1.2, 1.24, 1.3)),
        zoom_count=Strength((7, 12, 16, 21, 26), (12, 16, 11, 13, 11)),
    ),
    "snow": CommonCorruption(
        weather.add_snow,
        mean=Strength((0.1, 0.1, 0.15, 0.25, 0.3), (0.1, 0.2, 0.55, 0.55, 0.55)),
        std=Strength((0.2, 0.2, 0.3, 0.3, 0.3), (0.3, 0.3, 0.3, 0.3, 0.3)),
        flake_size=Length((1, 1, 1.75, 2.25, 1.25), (3, 2, 4, 4.5, 2.5)),
        threshold=Strength((0.6, 0.5, 0.55, 0.6, 0.65), (0.5, 0.5, 0.9, 0.85, 0.85)),
        sigma=Length((3, 4, 4, 6, 12), (4, 4, 8, 8, 12)),
        length=Length((16, 20, 20, 24, 28), (20, 24, 24, 24, 24)),
        whitening=Strength((0.05, 0.1, 0.1, 0.15, 0.2), (0.2, 0.3, 0.3, 0.35, 0.45)),
    ),
    "frost": CommonCorruption(
        weather.add_frost,
        image_weight=Strength((1, 1, 0.9, 0.85, 0.75), (1, 0.8, 0.7, 0.65, 0.6)),
        frost_weight=Strength((0.2, 0.3, 0.4, 0.4, 0.45), (0.4, 0.6, 0.7, 0.7, 0.75)),
        magnification=Length((0.2,) * 5, (1,) * 5),
    ),
    "fog": CommonCorruption(
        weather.add_fog,
        density=Strength((0.2, 0.5, 0.75, 1, 1.5), (1.5, 2, 2.5, 2.5, 3)),
        decay=Strength((3, 3, 2.5, 2, 1.75), (2, 2, 1.7, 1.5, 1.4)),
        period=Length((32,) * 5, (256,) * 5),
    ),
    "brightness": CommonCorruption(
        weather.adjust_brightness, delta=Strength((0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5))
    ),
    "contrast": CommonCorruption(
        digital.adjust_contrast, factor=Strength((0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05))
    ),
    "elastic": CommonCorruption(
        digital.apply_elastic_transform,
        gain=Length((0, 0.25, 4 / 3, 2.5, 10 / 3), (6.25, 8.125, 10.625, 12.5, 15)),
        sigma=Length((0, 6.4, 1.92, 1.28, 0.96), (2.24,) * 5),
        corner_shift=Length((2.56, 2.24, 1.92, 1.6, 0.96), (0,) * 5),
    ),
    "pixelate": CommonCorruption(
        digital.pixelate,
        block_size=Length((1 / 0.95, 1 / 0.9, 1 / 0.85, 1 / 0.75, 1 / 0.65), (1 / 0.6, 2, 2.5, 1 / 0.3, 4)),
    ),
    "jpeg": CommonCorruption(
        digital.apply_jpeg_compression, quality=Strength((80, 65, 58, 50, 40), (25, 18, 15, 10, 7))
    ),
}
