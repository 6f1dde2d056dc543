"""The weather corruptions of Hendrycks and Dietterich (2019). Each takes one float32 image `[H,W,C]` in [0, 1]."""

import functools
import math

import cv2
import numpy as np
from numpy.random import Generator

from tfrobust.corruptions.blur import apply_directional_blur, apply_gaussian_blur, zoom_center

_ICE_TILE_SIZE = 512
_ICE_WEIGHTS = (0.45, 0.45, 0.3, 0.3, 0.55)
_FROST_MEANS = (0.35, 0.85)
_FROST_STDS = (0.05, 0.16)
_MAX_BLUE_TINT = np.array([-0.18, 0.03, 0.15], np.float32)


def _compute_luminance(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if image.shape[2] == 3 else image


def _crop_periodic(tile: np.ndarray, height: int, width: int, top: int = 0, left: int = 0) -> np.ndarray:
    """Returns a window `[height,width,1]` of `tile`, which repeats in both directions."""
    rows = tile.take(np.arange(top, top + height), axis=0, mode="wrap")
    return rows.take(np.arange(left, left + width), axis=1, mode="wrap")[..., None]


def adjust_brightness(image: np.ndarray, generator: Generator, delta: float) -> np.ndarray:
    """Adds `delta` to the HSV value of `image`, which is its largest channel, preserving hue and saturation."""
    positive_image = image + np.float32(1e-6)  # Black has no hue, and becomes gray.
    value = functools.reduce(np.maximum, positive_image.transpose(2, 0, 1))
    return positive_image * (np.minimum(value + delta, 1) / value)[..., None]


def add_snow(
    image: np.ndarray,
    generator: Generator,
    mean: float,
    std: float,
    flake_size: float,
    threshold: float,
    sigma: float,
    length: float,
    whitening: float,
) -> np.ndarray:
    """Whitens `image` by `whitening` and adds a layer of flakes twice, once rotated by 180°.

    The flakes are N(`mean`, `std`²) noise, magnified by `flake_size`, set to 0 below `threshold`, and blurred by
    `sigma` and `length` at an angle within 45° of vertical.
    """
    flakes = zoom_center(mean + std * generator.standard_normal(image.shape[:2], np.float32), flake_size)
    layer = apply_directional_blur(
        np.where(flakes < threshold, 0, flakes.clip(0, 1)), sigma, length, generator.uniform(-135, -45)
    )
    whitened = image + whitening * np.maximum(1.5 * _compute_luminance(image) + 0.5 - image, 0)
    return whitened + (layer + layer[::-1, ::-1])[..., None]


def generate_plasma(level_count: int, decay: float, generator: Generator) -> np.ndarray:
    """Returns a periodic fractal in [0, 1] of size 2^`level_count`, by diamond-square (Fournier et al. 1982).

    Each level doubles the grid. A new point is the mean of its four neighbors plus uniform noise, whose amplitude is
    divided by `decay`² at each level.
    """
    corners = np.zeros((1, 1), np.float32)
    for level in range(level_count):
        size = len(corners)
        next_indices = (np.arange(size) + 1) % size
        previous_indices = np.arange(size) - 1
        noise = (2 * generator.random((3, size, size), np.float32) - 1) * decay ** (-2 * level)
        horizontal_sums = corners + corners[:, next_indices]
        vertical_sums = corners + corners[next_indices]
        centers = (horizontal_sums + horizontal_sums[next_indices]) / 4 + noise[0]
        refined = np.empty((2 * size, 2 * size), np.float32)
        refined[::2, ::2] = corners
        refined[1::2, 1::2] = centers
        refined[::2, 1::2] = (horizontal_sums + centers + centers[previous_indices]) / 4 + noise[1]
        refined[1::2, ::2] = (vertical_sums + centers + centers[:, previous_indices]) / 4 + noise[2]
        corners = refined
    return (corners - corners.min()) / np.ptp(corners)


def add_fog(image: np.ndarray, generator: Generator, density: float, decay: float, period: float) -> np.ndarray:
    """Returns (x + `density` · plasma) · max(x) / (max(x) + `density`) for image x. `period` is in pixels."""
    size = round(period)
    tile = cv2.resize(generate_plasma(min(8, math.ceil(math.log2(size))), decay, generator), (size, size))
    return (image + density * _crop_periodic(tile, *image.shape[:2])) * (image.max() / (image.max() + density))


@functools.cache
def _generate_ice_tile() -> np.ndarray:
    """Returns an ice texture with mean 0 and standard deviation 1: needles of three sizes over two plasma layers."""
    generator = np.random.default_rng(0)
    layers = []
    for count, length, thickness in ((150, 70, 2), (1500, 24, 1), (9000, 7, 1)):
        starts = generator.uniform(0, _ICE_TILE_SIZE, (count, 2))
        angles = generator.uniform(0, 2 * math.pi, count)
        ends = starts + generator.exponential(length, (count, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
        needles = np.zeros((_ICE_TILE_SIZE, _ICE_TILE_SIZE), np.uint8)
        cv2.polylines(
            needles, list(np.stack([starts, ends], 1).astype(np.int32)), False, (255,), thickness, cv2.LINE_AA
        )
        layers.append(apply_gaussian_blur(needles.astype(np.float32), 0.4 * thickness))
    layers += [generate_plasma(9, decay, generator) for decay in (1.0, 1.2)]
    ice = sum(weight * (layer - layer.mean()) / layer.std() for weight, layer in zip(_ICE_WEIGHTS, layers, strict=True))
    return np.asarray(ice / np.std(ice))


def add_frost(
    image: np.ndarray, generator: Generator, image_weight: float, frost_weight: float, magnification: float
) -> np.ndarray:
    """Returns `image_weight` · `image` + `frost_weight` · frost, with the frost texture scaled by `magnification`.

    The published frost is cropped from photographs. This one is synthetic, with similar statistics.
    """
    height, width = image.shape[:2]
    top, left = generator.integers(_ICE_TILE_SIZE, size=2)
    window = _crop_periodic(
        _generate_ice_tile(), math.ceil(height / magnification), math.ceil(width / magnification), top, left
    )
    texture = generator.uniform(*_FROST_MEANS) + generator.uniform(*_FROST_STDS) * cv2.resize(window, (width, height))
    tint = generator.random() ** 1.5 * _MAX_BLUE_TINT if image.shape[2] == 3 else 0
    return image_weight * image + frost_weight * (texture[..., None] + tint).clip(0, 1)
