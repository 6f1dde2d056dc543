import numpy as np
import pytest

from tests import kit
from tfrobust.corruptions import SUITES, corrupt
from tfrobust.stats.image_random import ImageRandom


@pytest.mark.parametrize("kind", SUITES["digits"])
def test_distortion_increases_with_severity(kind):
    images = kit.load_digits(count=100)[0]
    random = ImageRandom(np.arange(100, dtype=np.uint64))
    squared_errors = [
        np.square(corrupt(images, "digits", kind, severity, random) / 255 - images).mean() for severity in range(1, 6)
    ]
    assert squared_errors[0] > 0
    assert (np.diff(squared_errors) > 0).all()
