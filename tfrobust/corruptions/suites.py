"""The two corruption suites, and the sampling of each image's corruption kinds and severities."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfrobust.corruptions.common import COMMON, CommonCorruption
from tfrobust.corruptions.digital import to_uint8
from tfrobust.corruptions.digits import DIGITS, DigitCorruption
from tfrobust.stats.image_random import ImageRandom

SEVERITY_COUNT = 5
SUITES: dict[str, Mapping[str, CommonCorruption | DigitCorruption]] = {"common": COMMON, "digits": DIGITS}
KINDS = tuple({**COMMON, **DIGITS})


def choose_suite(kinds: Sequence[str], preferred: str) -> str:
    """Returns the suite `preferred`, unless only the other one has all of `kinds`.

    >>> choose_suite(["jpeg"], "common"), choose_suite(["jpeg", "shear"], "common")
    ('common', 'digits')
    """
    return next((suite for suite in (preferred, *SUITES) if SUITES[suite].keys() >= set(kinds)), preferred)


def corrupt(images: np.ndarray, suite: str, kind: str, severity: int, random: ImageRandom) -> np.ndarray:
    """Corrupts `images`, and returns them as uint8, as a camera or an image file holds them.

    Args:
        images: float32 `[N,H,W,C]` in [0, 1].
        suite: A key of `SUITES`.
        kind: The corruption's name. If `suite` lacks it, it is taken from the other suite.
        severity: From 1 to 5.
        random: A random stream for each image.

    >>> gray = np.full((1, 32, 32, 1), 0.4, np.float32)
    >>> int(corrupt(gray, "common", "brightness", 4, ImageRandom(np.uint64([0]))).max())
    153
    """
    corruption = SUITES[choose_suite([kind], suite)][kind]
    return to_uint8(corruption.apply(images, severity, random.fork(kind, severity)))


def draw_cells(random: ImageRandom, kind_count: int, draw_count: int) -> np.ndarray:
    """Draws distinct cells `[N,draw_count]` of the kind × severity grid. A cell is kind · 5 + severity − 1.

    Every cell is equally likely in every draw, so the mean over an image's draws is an unbiased estimate of its mean
    over the grid. To lower the variance, an image gets each kind once before any twice, and its severities rotate. A
    larger `draw_count` keeps the earlier draws.

    >>> sorted(draw_cells(ImageRandom(np.uint64([3])), kind_count=2, draw_count=10)[0].tolist())
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    """
    kind_order = random.fork("kinds").draw_uniform(kind_count).argsort(axis=1)
    first_severity = (random.fork("severities").draw_uniform() * SEVERITY_COUNT).astype(int)
    cycle, index = np.divmod(np.arange(draw_count), kind_count)
    # A stride of 2 pairs a low severity with a high one.
    return kind_order[:, index] * SEVERITY_COUNT + (first_severity + 2 * (index + cycle)) % SEVERITY_COUNT
