import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.attacks.reference_models import build_thresholding_problem, compute_linear_radius
from tests.numpy_model import NumpyModel, build_digit_model
from tfrobust.attacks import fixed_epsilon
from tfrobust.attacks.fixed_epsilon import attack_at_epsilon


def run_attack(model, images, epsilon, is_nonlinear=False, seeds=None):
    generators = [np.random.default_rng(seed) for seed in seeds or range(len(images))]
    return attack_at_epsilon(model, images, epsilon, generators, is_nonlinear=is_nonlinear)


@given(st.integers(0, 1000), st.sampled_from([2, 3, 10]), st.sampled_from([1e-3, 1, 1e4]), st.booleans())
def test_linear_model_flips_exactly_the_images_within_epsilon(seed, class_count, scale, is_nonlinear):
    generator = np.random.default_rng(seed)
    weights = (scale * generator.normal(size=(30, class_count))).astype(np.float32)
    images = generator.normal(0.4, 0.5, (6, 30)).clip(0, 1).astype(np.float32)
    radii = np.array([compute_linear_radius(image, weights.astype(float), np.inf) for image in images])
    epsilon = float(np.median(radii.clip(max=1)))
    table = run_attack(NumpyModel(weights, shape=(5, 6, 1)), images.reshape(6, 5, 6, 1), epsilon, is_nonlinear)
    np.testing.assert_array_equal(table["radius_linf"] <= epsilon, radii <= epsilon)
    np.testing.assert_array_equal(np.isfinite(table["radius_l2"]), radii <= epsilon)


def test_thresholding_model_flips_exactly_the_images_within_epsilon():
    model, images, radii = build_thresholding_problem(30, class_count=10)
    epsilon = float(np.median(radii))
    table = run_attack(model, images, epsilon, is_nonlinear=True)
    np.testing.assert_array_equal(table["radius_linf"] <= epsilon, radii <= epsilon)


def test_random_restart_escapes_zero_gradient():
    # Class 1 wins where the sum of relu(x - 0.55) is over 1.5. At ε = 0.1 that needs over 30 of the 100 pixels.
    model = NumpyModel(np.ones((100, 1)) * [0, 1], [1.5, 0], np.eye(100), -0.55, shape=(10, 10, 1))
    table = run_attack(model, np.full((3, 10, 10, 1), 0.5, np.float32), 0.1, is_nonlinear=True)
    assert (table["radius_linf"] <= 0.1).all()
    assert table["radius_l2"] == pytest.approx(1.0)


def test_cost_is_independent_of_class_count():
    generator = np.random.default_rng(0)
    model = NumpyModel(generator.normal(size=(16, 1000)), np.eye(1000)[0] * 100, shape=(4, 4, 1))
    table = run_attack(model, generator.random((4, 4, 4, 1), np.float32), 0.01)
    np.testing.assert_array_equal(table["gradients"], 9 + 2 * 10)


def test_result_is_independent_of_batch_and_chunk_size(monkeypatch):
    images, _ = kit.load_digits(count=24)
    expected = run_attack(build_digit_model(), images, 0.04, is_nonlinear=True)
    assert 0 < np.isfinite(expected["radius_l2"]).sum() < 24
    monkeypatch.setattr(fixed_epsilon, "_CHUNK_VALUE_COUNT", 7 * 784)
    actual = run_attack(build_digit_model(), images[:3:-1], 0.04, is_nonlinear=True, seeds=range(23, 3, -1))
    for key, values in actual.items():
        assert values == pytest.approx(expected[key][:3:-1], rel=1e-3)
