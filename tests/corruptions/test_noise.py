import numpy as np
import pytest

from tfrobust.corruptions import noise

GRAY = np.full((200, 200, 3), 0.4, np.float32)


def test_shot_noise_has_poisson_mean_and_variance():
    noisy = noise.add_shot_noise(GRAY, np.random.default_rng(0), photon_count=25)
    assert noisy.mean() == pytest.approx(0.4, rel=0.02)
    assert noisy.var() == pytest.approx(0.4 / 25, rel=0.02)


def test_impulse_noise_is_half_zeros_and_half_ones():
    noisy = noise.add_impulse_noise(GRAY, np.random.default_rng(0), fraction=0.2)
    assert [(noisy == value).mean() for value in (0, GRAY.max(), 1)] == pytest.approx([0.1, 0.8, 0.1], abs=0.005)
