import numpy as np
import pytest
from scipy import ndimage

from tfrobust.corruptions import corrupt
from tfrobust.corruptions.common import COMMON
from tfrobust.stats.image_random import ImageRandom


def apply_corruption(images, kind, severity):
    return corrupt(images, "common", kind, severity, ImageRandom(np.arange(len(images), dtype=np.uint64))) / 255


@pytest.mark.parametrize(("size", "sigma"), [(16, 0.08), (32, 0.08), (85, 0.13), (224, 0.18), (300, 0.18)])
def test_noise_has_published_sigma_for_short_side(size, sigma):
    gray = np.full((1, size, 400, 3), 0.5, np.float32)
    assert apply_corruption(gray, "gaussian_noise", 3).std() == pytest.approx(sigma, rel=0.02)


@pytest.mark.parametrize(("size", "radius"), [(32, 1), (224, 8), (448, 16)])
def test_blur_radius_scales_with_image_size(size, radius):
    point = np.zeros((1, size, size, 1), np.float32)
    point[0, size // 2, size // 2] = 1
    disk = COMMON["defocus_blur"].apply(point, 4, ImageRandom(np.zeros(1, np.uint64)))
    assert (disk > disk.max() / 2).sum() == pytest.approx(np.pi * radius**2, rel=0.03, abs=2)


@pytest.mark.parametrize("kind", COMMON)
@pytest.mark.parametrize("size", [64, 224])
def test_max_severity_distorts_more_than_min_severity(kind, size):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, size, size, 3)), (0, 1.5, 1.5, 0.5))
    images = (0.4 + 0.2 * texture / texture.std()).clip(0, 1).astype(np.float32)
    min_severity_mse, max_severity_mse = (
        np.square(apply_corruption(images, kind, severity) - images).mean() for severity in (1, 5)
    )
    # As published, small images trade a large affine shift for a finer displacement, and frost darkens as it adds.
    assert min_severity_mse > 1e-5
    assert max_severity_mse > min_severity_mse or kind == "frost" or (kind, size) == ("elastic", 64)
