import numpy as np
import pytest
from matplotlib import colors

from tfrobust.corruptions import weather


def test_brightness_adds_to_hsv_value():
    image = np.random.default_rng(0).random((9, 9, 3), np.float32)
    image[0, 0] = 0
    expected = colors.hsv_to_rgb((colors.rgb_to_hsv(image) + np.array([0, 0, 0.3])).clip(0, 1))
    assert weather.adjust_brightness(image, np.random.default_rng(0), 0.3) == pytest.approx(expected, abs=1e-4)


def test_fog_range_matches_formula():
    foggy = weather.add_fog(
        np.full((32, 70, 1), 0.5, np.float32), np.random.default_rng(0), density=1.5, decay=2, period=32
    )
    assert foggy.min() == pytest.approx(0.5 * 0.5 / 2)
    assert foggy.max() == pytest.approx(2 * 0.5 / 2)


def test_plasma_is_periodic_and_rougher_with_lower_decay():
    rough, smooth = (weather.generate_plasma(6, decay, np.random.default_rng(0)) for decay in (1.2, 3))
    assert np.abs(np.diff(rough)).mean() > 1.5 * np.abs(np.diff(smooth)).mean()
    assert np.abs(smooth[:, 0] - smooth[:, -1]).max() < 1.5 * np.abs(np.diff(smooth)).max()


def test_snow_without_flakes_only_whitens():
    flakes = {"mean": 0, "std": 0.1, "flake_size": 2, "threshold": 0.9, "sigma": 4, "length": 8}
    snowy = weather.add_snow(np.full((8, 8, 3), 0.2, np.float32), np.random.default_rng(0), **flakes, whitening=0.25)
    assert snowy == pytest.approx(0.75 * 0.2 + 0.25 * (1.5 * 0.2 + 0.5))


def test_frost_is_blue_tinted_and_additive():
    frosted_zeros, frosted_gray = (
        weather.add_frost(np.full((40, 40, 3), value, np.float32), np.random.default_rng(0), 0.6, 0.75, 1)
        for value in (0, 0.5)
    )
    assert frosted_gray - frosted_zeros == pytest.approx(0.3, abs=1e-6)
    assert frosted_zeros[..., 2].mean() > frosted_zeros[..., 0].mean() > 0
    assert frosted_zeros.max() <= 0.75
    assert frosted_zeros.std(axis=(0, 1)).min() > 0.01
