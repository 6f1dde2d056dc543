import io

import numpy as np
import pytest
from PIL import Image

from tfrobust.corruptions import digital

PIXELS = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
IMAGE = PIXELS / np.float32(255)


def test_pixelate_repeats_block_means():
    means = IMAGE.reshape(4, 4, 6, 4, 3).mean(axis=(1, 3))
    assert digital.pixelate(IMAGE, None, 4) == pytest.approx(means.repeat(4, 0).repeat(4, 1), abs=1.01 / 255)


def test_contrast_preserves_channel_mean_and_scales_std():
    adjusted = digital.adjust_contrast(IMAGE, None, 0.25)
    assert adjusted.mean(axis=(0, 1)) == pytest.approx(IMAGE.mean(axis=(0, 1)), abs=1e-5)
    assert adjusted.std(axis=(0, 1)) == pytest.approx(0.25 * IMAGE.std(axis=(0, 1)), abs=1e-5)


def test_jpeg_matches_pillow():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG", quality=15)
    assert (digital.to_uint8(digital.apply_jpeg_compression(IMAGE, None, 15)) == np.asarray(Image.open(file))).all()


def test_elastic_displacement_std_matches_formula():
    # Smoothing divides the standard deviation of uniform noise, gain·σ/√3, by 2σ√π.
    ramp = np.tile(np.arange(300, dtype=np.float32), (300, 1))[..., None]
    displacement = (
        digital.apply_elastic_transform(ramp, np.random.default_rng(0), gain=15, sigma=2.24, corner_shift=0) - ramp
    )
    assert displacement[20:-20, 20:-20].std() == pytest.approx(15 / (2 * np.sqrt(3 * np.pi)), rel=0.05)
