import numpy as np
import pytest
from scipy import ndimage

from tests import kit
from tfrobust.corruptions import rotate


def test_rotate_matches_scipy():
    images, _ = kit.load_digits(count=2)
    assert rotate(images, np.array([90, 90])) == pytest.approx(np.rot90(images, axes=(1, 2)), abs=1e-4)
    expected = ndimage.rotate(images, 25, axes=(2, 1), reshape=False, order=1, mode="nearest")
    assert rotate(images, np.array([25, 25])) == pytest.approx(expected, abs=1e-4)
