"""Random augmentation of training images `[N,H,W,C]` with values in [0, 1].

No augmentation reuses the corruptions that `check` applies. `Augmentation.similar_corruptions` lists those that it
nevertheless resembles.
"""

import dataclasses
from typing import Self

import cv2
import numpy as np

from tfrobust.config.train import TrainConfig
from tfrobust.core.preprocessing import Shape

# `--augment=robust` applies its three distortions independently, so some images get none.
_FILTER_PROBABILITY = 0.4
_COLOR_CURVE_PROBABILITY = 0.35
_NOISE_PROBABILITY = 0.35
_KERNEL_SIZE = 5
_MAX_ENVELOPE_STDDEV = 1.3
_KERNEL_TAP_STDDEV = 0.6
_COLOR_CURVE_STDDEV = 0.15
_MIN_COLOR_CURVE_SPAN = 0.15
_MAX_ROBUST_NOISE_STDDEV = 0.13
_NOISE_CORRUPTIONS = ("gaussian_noise", "shot_noise", "impulse_noise")
_ROBUST_CORRUPTIONS = (*_NOISE_CORRUPTIONS, "defocus_blur", "gaussian_blur", "motion_blur", "brightness", "contrast")


def _pad_and_crop(images: np.ndarray, offsets: np.ndarray, padding: int, border_type: int) -> np.ndarray:
    """Pads `images` by `padding` pixels with an OpenCV `border_type`, and crops at (top, left) `offsets` `[N,2]`."""
    height, width = images.shape[1:3]
    crops = np.empty(images.shape, np.float32)
    for index, (top, left) in enumerate(offsets.tolist()):
        padded_image = cv2.copyMakeBorder(images[index], padding, padding, padding, padding, border_type)
        crops[index] = padded_image[top : top + height, left : left + width].reshape(images.shape[1:])
    return crops


def sample_kernels(rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns filter kernels `[count,5,5]` that sum to 1: signed random taps under a random Gaussian envelope."""
    offsets = np.arange(_KERNEL_SIZE) - _KERNEL_SIZE // 2
    axis_envelopes = np.exp(-0.5 * (offsets / rng.uniform(0.3, _MAX_ENVELOPE_STDDEV, (2, count, 1))) ** 2)
    envelopes = axis_envelopes[0, :, :, None] * axis_envelopes[1, :, None, :]
    envelopes /= envelopes.sum(axis=(1, 2), keepdims=True)
    taps = envelopes * rng.normal(1, _KERNEL_TAP_STDDEV, envelopes.shape)
    return (taps + envelopes * (1 - taps.sum(axis=(1, 2), keepdims=True))).astype(np.float32)


def sample_color_curves(rng: np.random.Generator, count: int, channel_count: int) -> np.ndarray:
    """Returns the coefficients `[count,4,channel_count]` of random cubic tone curves, highest degree first.

    Each curve is offset + span·(x + a·x(1 − x) + b·x(1 − x)(1 − 2x)), so it maps 0 to offset and 1 to offset + span
    for any a and b. The channels of an image have the same offset and span, and correlated a and b.
    """
    channel_terms = rng.normal(0, _COLOR_CURVE_STDDEV, (2, count, channel_count))
    image_terms = rng.normal(0, 2 * _COLOR_CURVE_STDDEV, (2, count, 1))
    a, b = channel_terms + image_terms
    span = _MIN_COLOR_CURVE_SPAN ** rng.random((count, 1))
    offset = np.broadcast_to(rng.random((count, 1)) * (1 - span), a.shape)
    return np.stack([span * (2 * b), span * (-a - 3 * b), span * (1 + a + b), offset], axis=1).astype(np.float32)


def apply_color_curves(images: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Evaluates the polynomials `curves` `[N,degree+1,C]` on each channel of `images` by Horner's method."""
    image_count, height, width, channel_count = images.shape
    # NumPy broadcasts much faster over an axis of length W·C than over one of length C.
    rows = images.reshape(image_count, height, width * channel_count)
    coefficients = np.tile(curves, width)
    result = np.zeros_like(rows)
    for index in range(curves.shape[1]):
        result *= rows
        result += coefficients[:, index, None]
    return result.reshape(images.shape)


def _filter_image(image: np.ndarray, kernel: np.ndarray, kernel_scale: float) -> np.ndarray:
    """Filters `image` with `kernel`, which is first upsampled to an odd size if `kernel_scale` exceeds 1."""
    if kernel_scale > 1:
        kernel = cv2.resize(kernel, (round(len(kernel) * kernel_scale) | 1,) * 2)
        kernel = kernel / kernel.sum()
    return cv2.filter2D(image, -1, kernel).reshape(image.shape)


def _distort_images(images: np.ndarray, rng: np.random.Generator, batch_size: int, shard: slice) -> np.ndarray:
    """Applies random filters, color curves and noise to `images`, the slice `shard` of a batch of `batch_size`."""
    images = np.array(images, order="C")
    probabilities = np.array([[_FILTER_PROBABILITY], [_COLOR_CURVE_PROBABILITY], [_NOISE_PROBABILITY]])
    filter_mask, curve_mask, noise_mask = (rng.random((3, batch_size)) < probabilities)[:, shard]
    kernels = sample_kernels(rng, batch_size)[shard]
    curves = sample_color_curves(rng, batch_size, images.shape[-1])[shard]
    kernel_scales = (min(images.shape[1:3]) / 48) ** rng.random(batch_size)[shard]  # Larger images get wider filters.
    noise_stddevs = _MAX_ROBUST_NOISE_STDDEV * rng.random(batch_size)[shard]
    noise_seeds = rng.integers(2**63, size=batch_size)[shard]
    for index in np.flatnonzero(filter_mask):
        images[index] = _filter_image(images[index], kernels[index], kernel_scales[index])
    images[curve_mask] = apply_color_curves(images[curve_mask], curves[curve_mask])
    for index in np.flatnonzero(noise_mask):
        noise = np.random.default_rng(noise_seeds[index]).standard_normal(images.shape[1:], np.float32)
        images[index] += np.float32(noise_stddevs[index]) * noise
    return np.clip(images, 0, 1, out=images)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The random transformations of each training image, applied in the order of the attributes.

    Attributes:
        shift: Maximum translation in pixels, along each axis.
        border_type: OpenCV border type that fills the pixels which a translation uncovers.
        flip: Whether to flip images horizontally, with probability 0.5.
        robust: Whether to apply random filters, color curves and noise, following PRIME (Modas et al. 2022).
        noise: Maximum standard deviation of additive Gaussian noise.
    """

    shift: int = 0
    border_type: int = cv2.BORDER_REPLICATE
    flip: bool = False
    robust: bool = False
    noise: float = 0.0

    @classmethod
    def from_config(cls, config: TrainConfig, image_shape: Shape) -> Self:
        """Returns the augmentation that `config` specifies for images of `image_shape`."""
        shift = min(image_shape[:2]) // 8 if config.shift is None else config.shift
        if config.augment == "shift":
            return cls(shift, noise=config.noise)
        return cls(shift, cv2.BORDER_REFLECT_101, config.flip, config.augment == "robust", config.noise)

    @property
    def similar_corruptions(self) -> tuple[str, ...]:
        """The corruptions that resemble this augmentation, and on which `check` therefore overestimates robustness."""
        names = _ROBUST_CORRUPTIONS if self.robust else _NOISE_CORRUPTIONS if self.noise else ()
        return (*names, "shift") if self.shift > 1 else names

    def apply(self, images: np.ndarray, rng: np.random.Generator, batch_size: int, shard: slice) -> np.ndarray:
        """Returns augmented `images`, which are the slice `shard` of a global batch of `batch_size` images.

        Random numbers are drawn from `rng` for the global batch, so the result does not depend on the sharding.
        """
        if self.shift:
            offsets = rng.integers(2 * self.shift + 1, size=(2, batch_size)).T[shard]
            images = _pad_and_crop(images, offsets, self.shift, self.border_type)
        if self.flip:
            flip_mask = (rng.random(batch_size) < 0.5)[shard]
            images = np.stack(
                [
                    cv2.flip(image, 1).reshape(image.shape) if is_flipped else image
                    for image, is_flipped in zip(images, flip_mask, strict=True)
                ]
            )
        if self.robust:
            images = _distort_images(images, rng, batch_size, shard)
        if self.noise:
            noise_stddevs = rng.random((batch_size, 1, 1, 1), np.float32) * self.noise
            noise = noise_stddevs * rng.standard_normal((batch_size, *images.shape[1:]), np.float32)
            images = np.clip(images + noise[shard], 0, 1)
        return images
