import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.attacks.reference_models import NORMS, build_thresholding_problem, compute_linear_radius
from tests.numpy_model import NumpyModel, build_digit_model
from tfrobust.attacks.minimum_norm import search_radii


@given(st.integers(0, 1000), st.integers(2, 4), st.sampled_from([1e-3, 1, 1e4]), st.sampled_from([None, 13]))
def test_radius_of_linear_model_is_a_tight_upper_bound(seed, class_count, scale, step_count):
    generator = np.random.default_rng(seed)
    weights = (scale * generator.normal(size=(30, class_count))).astype(np.float32)
    images = generator.normal(0.4, 0.5, (9, 30)).clip(0, 1).astype(np.float32)
    table = search_radii(NumpyModel(weights, shape=(5, 6, 1)), images.reshape(9, 5, 6, 1), step_count)
    for name, norm in NORMS.items():
        expected = np.array([compute_linear_radius(image, weights.astype(float), norm) for image in images])
        assert (table[f"radius_{name}"] >= expected - 1e-5).all()
        assert np.median(table[f"radius_{name}"] / expected) < 1.03


def test_result_is_independent_of_batch():
    images, _ = kit.load_digits(count=24)
    expected = search_radii(build_digit_model(), images)
    for key, values in search_radii(build_digit_model(), images[5:8]).items():
        assert values == pytest.approx(expected[key][5:8], rel=1e-3)


def test_smooth_model_converges_in_few_gradients():
    images, _ = kit.load_digits(count=64)
    adaptive = search_radii(build_digit_model(), images)
    fixed = search_radii(build_digit_model(), images, step_count=40)
    assert adaptive["gradients"].mean() < 10
    assert fixed["gradients"].min() >= 82
    assert fixed["gradients"].max() <= 86
    for key in ("radius_l2", "radius_linf"):
        assert np.median(adaptive[key]) < 1.02 * np.median(fixed[key])


def test_model_that_is_flat_near_images_gets_projected_descent():
    model, images, expected = build_thresholding_problem(30, class_count=2)
    table = search_radii(model, images)
    assert (table["radius_linf"] >= expected - 1e-5).all()
    assert np.median(table["radius_linf"] / expected) < 1.02
    assert np.median(table["gradients"]) > 30


def test_nan_gradients_give_infinite_radii():
    class NanGradientModel(NumpyModel):
        def compute_margin_gradient(self, images, predicted, target):
            return self.compute_class_scores(images), np.full_like(images, np.nan)

    table = search_radii(NanGradientModel(np.eye(4), shape=(2, 2, 1)), np.eye(4, dtype=np.float32).reshape(4, 2, 2, 1))
    assert not table["has_gradient"].any()
    assert np.isinf(table["radius_l2"]).all()
    assert np.isinf(table["margin_l2"]).all()


def test_incorrect_top_classes_do_not_change_result():
    images, _ = kit.load_digits(count=24)
    actual = search_radii(build_digit_model(), images, top_classes=np.tile([3, 5], (24, 1)))
    for key, expected in search_radii(build_digit_model(), images).items():
        assert actual[key] == pytest.approx(expected, rel=1e-3)
