import itertools

import numpy as np
import pytest
from scipy import ndimage

from tfrobust.corruptions import blur

IMAGE = np.random.default_rng(0).random((20, 26, 3), np.float32)


@pytest.mark.parametrize("max_offset", [1, 3])
def test_glass_blur_matches_sequential_definition(max_offset):
    rows = range(max_offset + 1, 21 - max_offset)
    columns = range(max_offset + 1, 27 - max_offset)
    row_offsets, column_offsets = np.random.default_rng(1).integers(
        -max_offset, max_offset, (2, len(rows), len(columns)), np.int32
    )
    expected = IMAGE.copy()
    for (i, row), (j, column) in reversed(list(itertools.product(enumerate(rows), enumerate(columns)))):
        expected[row, column] = expected[row + row_offsets[i, j], column + column_offsets[i, j]]
    assert (
        blur.apply_glass_blur(IMAGE, np.random.default_rng(1), 0.01, max_offset, iteration_count=1) == expected
    ).all()


def test_directional_blur_is_one_sided_gaussian():
    weights = np.exp(-(np.arange(7) ** 2) / (2 * 2.0**2))
    expected = ndimage.correlate1d(IMAGE, np.pad(weights / weights.sum(), (6, 0)), axis=1, mode="nearest")
    assert blur.apply_directional_blur(IMAGE, sigma=2, length=6, degrees=0) == pytest.approx(expected, abs=1e-5)


def test_zoom_center_matches_scipy():
    expected = ndimage.zoom(IMAGE[5:15, 6:19], (2, 2, 1), order=1)
    assert blur.zoom_center(IMAGE, 2) == pytest.approx(expected, abs=0.03)
