import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust import InputError
from tfrobust.core.preprocessing import Preprocessing

IMAGENET = Preprocessing(range=(0, 1), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@given(st.integers(0, 99), st.sampled_from(["rgb", "bgr"]))
def test_normalize_scales_then_reorders_then_standardizes(seed, channel_order):
    rng = np.random.default_rng(seed)
    images = rng.random((2, 3, 4, 3), np.float32)
    mean = rng.normal(size=3)
    std = 0.5 + rng.random(3)
    preprocessing = Preprocessing(range=(-2, 5), mean=tuple(mean), std=tuple(std), channel_order=channel_order)
    scaled_images = -2 + 7 * images[..., [2, 1, 0] if channel_order == "bgr" else [0, 1, 2]]
    assert preprocessing.normalize(images) == pytest.approx((scaled_images - mean) / std, abs=1e-4)


def test_with_defaults_drops_mean_and_std_of_another_range():
    assert Preprocessing(range=(-1, 1)).with_defaults(IMAGENET) == Preprocessing(range=(-1, 1))


def test_with_defaults_keeps_mean_and_std_of_the_same_range():
    assert Preprocessing(range=(0, 1), fit="crop").with_defaults(IMAGENET) == dataclasses.replace(IMAGENET, fit="crop")


def test_mean_length_must_match_channel_count():
    with pytest.raises(InputError, match=r"input_mean.* has 3 values, but the model takes 1 channel"):
        IMAGENET.compute_scale_and_offset(1)
