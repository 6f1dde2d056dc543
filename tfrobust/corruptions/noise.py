"""The noise corruptions of Hendrycks and Dietterich (2019). Each takes one float32 image `[H,W,C]` in [0, 1]."""

import functools
import math

import numpy as np
from numpy.random import Generator
from scipy import special

_QUANTILE_COUNT = 1024


def add_gaussian_noise(image: np.ndarray, generator: Generator, sigma: float) -> np.ndarray:
    """Returns `image` + `sigma` · N(0, 1), with independent noise for every value."""
    return image + sigma * generator.standard_normal(image.shape, np.float32)


@functools.lru_cache(maxsize=16)
def _compute_poisson_quantiles(photon_count: int) -> np.ndarray:
    """Returns evenly spaced quantiles of Poisson(x · `photon_count`) / `photon_count`, for 256 intensities x."""
    means = np.linspace(0, photon_count, 256)[:, None]
    counts = np.arange(photon_count + 6 * math.isqrt(photon_count) + 6)
    cumulative = np.exp(special.xlogy(counts, means) - means - special.gammaln(counts + 1)).cumsum(axis=1)
    probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    return (np.array([np.searchsorted(row, probabilities) for row in cumulative]) / photon_count).astype(np.float32)


def add_shot_noise(image: np.ndarray, generator: Generator, photon_count: float) -> np.ndarray:
    """Returns Poisson(`image` · `photon_count`) / `photon_count`, from a lookup table for speed."""
    intensities = np.rint(image.clip(0, 1) * 255).astype(np.int32)
    return _compute_poisson_quantiles(round(photon_count)).take(
        intensities * _QUANTILE_COUNT + generator.integers(_QUANTILE_COUNT, size=image.shape, dtype=np.uint16)
    )


def add_impulse_noise(image: np.ndarray, generator: Generator, fraction: float) -> np.ndarray:
    """Sets a random `fraction` of the values in `image` to 0 or 1, with equal probability."""
    draws = generator.random(image.shape, np.float32)
    return np.where(draws < fraction, draws < fraction / 2, image)
