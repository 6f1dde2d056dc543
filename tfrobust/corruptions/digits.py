"""The `digits` suite: twelve corruptions whose strengths suit small grayscale images.

They differ from MNIST-C's, so scores are not comparable with it. Lengths are fractions of √(height · width).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from tfrobust.corruptions.common import apply_per_image
from tfrobust.corruptions.digital import compress_jpeg
from tfrobust.corruptions.noise import add_gaussian_noise, add_impulse_noise
from tfrobust.corruptions.warping import rotate, warp
from tfrobust.stats.image_random import ImageRandom


def _draw_signs(random: ImageRandom) -> np.ndarray:
    return np.where(random.draw_uniform()[:, 0] < 0.5, -1.0, 1.0)


def _draw_directions(random: ImageRandom) -> np.ndarray:
    angles = 2 * math.pi * random.draw_uniform()
    return np.hstack([np.sin(angles), np.cos(angles)])


def _get_mean_side_length(images: np.ndarray) -> float:
    return math.sqrt(images.shape[1] * images.shape[2])


def _add_gaussian_noise(images: np.ndarray, sigma: float, random: ImageRandom) -> np.ndarray:
    return apply_per_image(add_gaussian_noise, images, random, sigma=sigma)


def _add_impulse_noise(images: np.ndarray, fraction: float, random: ImageRandom) -> np.ndarray:
    return apply_per_image(add_impulse_noise, images, random, fraction=fraction)


def _apply_gaussian_blur(images: np.ndarray, sigma: float, random: ImageRandom) -> np.ndarray:
    return ndimage.gaussian_filter(
        images, sigma * _get_mean_side_length(images), mode="nearest", truncate=3, axes=(1, 2)
    )


def _apply_motion_blur(images: np.ndarray, length: float, random: ImageRandom) -> np.ndarray:
    """Averages `images` over `length` along a random one of the rows, the columns and the two diagonals."""
    result = np.empty_like(images)
    steps = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])
    direction_indices = (random.draw_uniform()[:, 0] * len(steps)).astype(int)
    height, width = images.shape[1:3]
    for index, step in enumerate(steps):
        half_length = length * _get_mean_side_length(images) / np.hypot(*step) / 2
        max_offset = math.ceil(half_length)
        padded = np.pad(
            images[direction_indices == index],
            ((0, 0), (max_offset, max_offset), (max_offset, max_offset), (0, 0)),
            mode="edge",
        )
        offsets = np.arange(-max_offset, max_offset + 1)
        weights = np.clip(half_length + 0.5 - np.abs(offsets), 0, 1).astype(np.float32)
        starts = max_offset + offsets[:, None] * step
        windows = (padded[:, row : row + height, column : column + width] for row, column in starts)
        result[direction_indices == index] = sum(map(np.multiply, weights / weights.sum(), windows))
    return result


def _adjust_brightness(images: np.ndarray, delta: float, random: ImageRandom) -> np.ndarray:
    return images + (delta * _draw_signs(random)).astype(np.float32)[:, None, None, None]


def _adjust_contrast(images: np.ndarray, factor: float, random: ImageRandom) -> np.ndarray:
    means = images.mean(axis=(1, 2), keepdims=True)
    return means + factor * (images - means)


def _occlude(images: np.ndarray, relative_size: float, random: ImageRandom) -> np.ndarray:
    """Covers `relative_size` of the height and width of each image with a box of a random gray level."""
    top, left, gray_level = random.draw_uniform(3).T

    def mask_interval(size: int, relative_start: np.ndarray) -> np.ndarray:
        length = max(1, round(relative_size * size))
        distance = np.arange(size) - (relative_start[:, None] * (size - length + 1)).astype(int)
        return (distance >= 0) & (distance < length)

    box = mask_interval(images.shape[1], top)[:, :, None, None] & mask_interval(images.shape[2], left)[:, None, :, None]
    return np.where(box, gray_level.astype(np.float32)[:, None, None, None], images)


def _compress_jpeg(images: np.ndarray, quality: float, random: ImageRandom) -> np.ndarray:
    return np.stack([compress_jpeg(image, quality) for image in images])


def _shift(images: np.ndarray, distance: float, random: ImageRandom) -> np.ndarray:
    return warp(images, shifts=distance * _get_mean_side_length(images) * _draw_directions(random))


def _scale(images: np.ndarray, factor: float, random: ImageRandom) -> np.ndarray:
    return warp(images, factor ** _draw_signs(random)[:, None, None] * np.eye(2))


def _shear(images: np.ndarray, slope: float, random: ImageRandom) -> np.ndarray:
    return warp(images, np.eye(2) + slope * _draw_signs(random)[:, None, None] * np.array([[0, 0], [1, 0]]))


def _rotate(images: np.ndarray, degrees: float, random: ImageRandom) -> np.ndarray:
    return rotate(images, degrees * _draw_signs(random))


class DigitCorruption(NamedTuple):
    """A `function` of a batch, and the `strengths` that it takes at each severity."""

    function: Callable[[np.ndarray, float, ImageRandom], np.ndarray]
    strengths: tuple[float, float, float, float, float]

    def apply(self, images: np.ndarray, severity: int, random: ImageRandom) -> np.ndarray:
        """Corrupts `images` `[N,H,W,C]` at `severity`. The result is not clipped."""
        return self.function(images, self.strengths[severity - 1], random)


DIGITS = {
    "gaussian_noise": DigitCorruption(_add_gaussian_noise, (0.08, 0.16, 0.24, 0.34, 0.46)),
    "impulse_noise": DigitCorruption(_add_impulse_noise, (0.03, 0.06, 0.11, 0.18, 0.28)),
    "gaussian_blur": DigitCorruption(_apply_gaussian_blur, (0.02, 0.035, 0.05, 0.065, 0.08)),
    "motion_blur": DigitCorruption(_apply_motion_blur, (0.1, 0.16, 0.22, 0.29, 0.36)),
    "brightness": DigitCorruption(_adjust_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": DigitCorruption(_adjust_contrast, (0.7, 0.5, 0.35, 0.22, 0.12)),
    "occlusion": DigitCorruption(_occlude, (0.15, 0.25, 0.33, 0.41, 0.5)),
    "jpeg": DigitCorruption(_compress_jpeg, (30, 18, 10, 6, 3)),
    "shift": DigitCorruption(_shift, (0.04, 0.07, 0.1, 0.14, 0.18)),
    "scale": DigitCorruption(_scale, (1.1, 1.2, 1.32, 1.45, 1.6)),
    "shear": DigitCorruption(_shear, (0.15, 0.3, 0.45, 0.6, 0.75)),
    "rotation": DigitCorruption(_rotate, (8, 16, 24, 34, 45)),
}
