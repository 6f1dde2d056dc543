import numpy as np
import pytest

from tfrobust.core.preprocessing import Geometry
from tfrobust.data.loading import open_source
from tfrobust.evaluation.perturbations.image_sizes import classify_image_type

PIXELS = np.random.default_rng(0).integers(256, size=(4, 80, 80, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (PIXELS[:, :28, :28, :1], "small_gray"),
        (PIXELS[:, :28, :28, [0, 0, 0]], "small_gray"),
        (PIXELS[:, :32, :32], "small_color"),
        (PIXELS[..., :1], "large"),
    ],
)
def test_image_type_depends_on_pixels_and_not_on_model_input(images, expected):
    dataset = open_source((images, np.arange(4))).read("test")
    assert classify_image_type(dataset) == expected
    assert classify_image_type(dataset.with_geometry(Geometry((300, 300, 3)))) == expected
