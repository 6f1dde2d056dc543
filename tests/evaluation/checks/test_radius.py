import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.attacks.reference_models import NORMS, build_thresholding_problem, compute_linear_radius
from tests.numpy_model import NumpyModel, build_digit_model, run_check
from tfrobust.evaluation.checks.radius import CHECK

IMAGES, LABELS = DATASET = kit.load_digits(count=40)
SETTINGS = {"checks": ["radius"], "radius_images": 40}


def get_metrics(check_result):
    return {key: estimate.value for key, estimate in check_result.estimates.items()}


def build_model_with_gradient(transform):
    """Returns the digit model, with `transform(gradient, images)` in place of its gradient."""
    model = build_digit_model(digest=None)
    original = model.compute_margin_gradient

    def compute_gradient(images, predicted, target):
        scores, gradient = original(images, predicted, target)
        return scores, transform(gradient, images).astype(np.float32)

    model.compute_margin_gradient = compute_gradient
    return model


def test_metrics_of_linear_model_match_closed_form():
    train_images, train_labels = kit.load_digits("train", 2000)
    design = train_images.reshape(2000, -1)
    weights = np.linalg.solve(design.T @ design + 50 * np.eye(784), design.T @ np.eye(10)[train_labels])
    actual = run_check(CHECK, NumpyModel(weights), DATASET, epsilon=0.05)
    metrics = get_metrics(actual)

    rows = IMAGES.reshape(40, -1).astype(float)
    radii = {name: np.array([compute_linear_radius(row, weights, NORMS[name]) for row in rows]) for name in NORMS}
    for name in NORMS:
        median = np.median(radii[name])
        assert median <= metrics[f"radius_{name}"] <= 1.03 * median < metrics[f"noise_radius_{name}"]
    assert metrics["radius_l2_per_pixel"] == pytest.approx(metrics["radius_l2"] / 28)

    runner_up, predicted = np.argsort(rows @ weights)[:, -2:].T
    gradients = (weights[:, predicted] - weights[:, runner_up]).T
    margins = (rows * gradients).sum(axis=1)
    feasible = gradients * np.where(gradients > 0, rows > 0, rows < 1)
    assert metrics["margin_l2"] == pytest.approx(np.median(margins / np.linalg.norm(feasible, axis=1)), rel=1e-4)
    assert metrics["margin_linf"] == pytest.approx(np.median(margins / np.abs(feasible).sum(axis=1)), rel=1e-4)

    expected_accuracy = np.mean((predicted == LABELS) & (radii["linf"] > 0.05))
    assert 0.1 < metrics["robust_accuracy"] == pytest.approx(expected_accuracy, abs=0.03)
    assert actual.details["radius"]["epsilon"] == 0.05
    assert not actual.validity_issues
    assert not actual.notes


def test_default_epsilon_for_gray_images():
    assert run_check(CHECK, build_digit_model(), DATASET).details["radius"]["epsilon"] == 0.1


def test_default_epsilon_for_color_images():
    model = NumpyModel(np.eye(28 * 28 * 3, 10), shape=(28, 28, 3))
    dataset = (IMAGES * np.float32([1, 0.9, 0.8]), LABELS)
    assert run_check(CHECK, model, dataset, trust_inputs=True).details["radius"]["epsilon"] == 8 / 255


def test_robust_accuracy_at_zero_epsilon_is_clean_accuracy():
    expected = np.mean(build_digit_model().compute_class_scores(IMAGES).argmax(axis=1) == LABELS)
    assert get_metrics(run_check(CHECK, build_digit_model(), DATASET, epsilon=0))["robust_accuracy"] == expected


@pytest.mark.parametrize("settings", [{}, {"radius_steps": 2}])
def test_robust_accuracy_of_thresholding_model_is_exact(settings):
    model, images, radii = build_thresholding_problem(100, class_count=10)
    epsilon = float(np.median(radii))
    dataset = (images, model.compute_class_scores(images).argmax(axis=1))
    table = run_check(CHECK, model, dataset, epsilon=epsilon, trust_inputs=True, **settings).table
    np.testing.assert_array_equal(table["robust_accuracy"], radii > epsilon)
    np.testing.assert_array_equal(table["radius_linf"] > epsilon, radii > epsilon)


def test_robust_accuracy_is_at_most_that_of_targeted_pgd():
    model = build_digit_model()
    images, labels = kit.load_digits(count=250)
    is_robust = np.ones(250, bool)
    for targets in np.argsort(-model.compute_class_scores(images), axis=1).T[1:]:
        perturbed = images
        for step_size in np.linspace(0.05, 0, 40, dtype=np.float32):
            scores, gradient = model.compute_margin_gradient(perturbed, labels, targets)
            is_robust &= scores.argmax(axis=1) == labels
            perturbed = (perturbed - step_size * np.sign(gradient)).clip(images - 0.05, images + 0.05).clip(0, 1)
    assert (
        0.1
        < get_metrics(run_check(CHECK, model, (images, labels), epsilon=0.05))["robust_accuracy"]
        <= is_robust.mean()
    )


def add_gradient_noise(gradient, images):
    return gradient + 50 * np.abs(gradient).max() * np.sin(1e4 * images + np.arange(784).reshape(28, 28, 1) ** 2)


@pytest.mark.parametrize(
    ("transform", "symptom"),
    [
        (lambda gradient, _: 0 * gradient, "no gradient on 40 of 40"),
        (lambda gradient, _: -gradient, "found a smaller radius"),
        (lambda gradient, _: gradient[:, ::-1, ::-1], "do not change as the gradient predicts"),
        (add_gradient_noise, "images"),
    ],
)
def test_gradient_masking_invalidates_only_gradient_based_metrics(transform, symptom):
    masked = run_check(CHECK, build_model_with_gradient(transform), DATASET)
    unmasked = run_check(CHECK, build_digit_model(), DATASET)
    [issue] = masked.validity_issues
    assert issue.kind == "hidden_gradients"
    assert symptom in issue.reason
    assert not unmasked.validity_issues
    assert set(CHECK.metrics) - set(issue.metrics) == {"noise_radius_l2", "noise_radius_linf"}
    metrics = get_metrics(masked)
    assert metrics["radius_l2"] < metrics["noise_radius_l2"] == get_metrics(unmasked)["noise_radius_l2"]


def test_gradient_vanishing_at_images_invalidates_only_margins():
    def shrink_gradient_at_byte_values(gradient, images):
        is_quantized = np.abs(images * 255 - np.rint(images * 255)).max(axis=(1, 2, 3), keepdims=True) < 1e-3
        return gradient * np.where(is_quantized, 1e-4, 1)

    [issue] = run_check(CHECK, build_model_with_gradient(shrink_gradient_at_byte_values), DATASET).validity_issues
    assert issue.metrics == ("margin_l2", "margin_linf")


def test_masked_model_neither_ranks_first_nor_passes_gate():
    models = {"plain": build_digit_model(), "masked": build_model_with_gradient(lambda gradient, _: 0 * gradient)}
    settings = SETTINGS | {"input_range": (0, 1), "quiet": True}
    report = tfrobust.check(models, kit.load_digits(), rank_by="radius_l2", require="radius_l2.low>=0.1", **settings)
    assert report.figures("masked")["radius_l2"] > 2 * report.figures("plain")["radius_l2"]
    assert report.ranking[0] == "plain"
    assert len(report.failures) == 1
    assert "masked" in str(report.failures)


def test_line_search_is_independent_of_batch_size_and_order():
    def compute_radii(rows, batch_size):
        model = build_model_with_gradient(lambda gradient, _: 0 * gradient)
        model.info = model.replace(batch_size=batch_size).info
        return run_check(CHECK, model, (IMAGES[rows], LABELS[rows])).table["radius_l2"]

    assert compute_radii(np.arange(40), 256) == pytest.approx(compute_radii(np.arange(40)[::-1], 3)[::-1])


def test_model_without_gradients_gets_only_noise_radii():
    actual = run_check(CHECK, build_digit_model(no_gradient_reason="it is a function"), DATASET)
    expected = get_metrics(run_check(CHECK, build_digit_model(), DATASET))
    assert get_metrics(actual) == {key: expected[key] for key in ("noise_radius_l2", "noise_radius_linf")}
    assert "it is a function" in actual.skip_reason


def test_infinite_noise_radii_rank_highest():
    # The class is 1 where the mean is above 0.15. Random signs of amplitude t ≥ m take a mean m to (m + t)/2.
    means = np.r_[np.full(15, 0.1), np.full(10, 0.9)] + np.linspace(0, 1e-2, 25)
    images = np.tile(means[:, None, None, None], (1, 60, 60, 1)).astype(np.float32)
    images[:, 0, 0, 0] = np.linspace(0, 1, 25)
    model = NumpyModel(np.full((3600, 1), 1 / 3600) * [0, 1], [0.15, 0], shape=(60, 60, 1))
    actual = run_check(CHECK, model, (images, (means > 0.15).astype(int)))
    assert actual.details["radius"]["none_found"]["noise_radius_linf"] == 10
    assert actual.estimates["noise_radius_linf"].value == pytest.approx(0.2, rel=0.06)
    assert actual.estimates["noise_radius_linf"].high == 1


def test_constant_model_is_skipped_and_ranks_last():
    models = {
        "constant": build_digit_model(weights=np.zeros((64, 10)), bias=np.arange(10)),
        "trained": build_digit_model(),
    }
    report = tfrobust.check(models, kit.load_digits(), rank_by="radius_l2", input_range=(0, 1), quiet=True, **SETTINGS)
    assert report.ranking == ["trained", "constant"]
    assert "none found" in report.models["constant"]["skipped"]["radius"]


class TestTensorFlowModels:
    @pytest.fixture(scope="class")
    def baseline(self, keras_model_path):
        return kit.get_metric_values(kit.check_model(keras_model_path, **SETTINGS))

    @staticmethod
    def load_with_preprocessing(path, preprocess):
        import keras

        layers = [keras.Input((28, 28, 1)), keras.layers.Lambda(preprocess), keras.models.load_model(path)]
        return keras.Sequential(layers)

    def test_radii_are_invariant_to_saturation_pixel_range_and_sampling(self, keras_model_path, baseline):
        import keras

        model = keras.models.load_model(keras_model_path)
        model.layers[-1].set_weights([1000 * weights for weights in model.layers[-1].get_weights()])
        saturated = kit.get_metric_values(kit.check_model(model, **SETTINGS))
        byte_model = self.load_with_preprocessing(keras_model_path, lambda images: images / 255)
        rescaled = kit.get_metric_values(kit.check_model(byte_model, input_range=(0, 255), **SETTINGS))
        sampled = kit.get_metric_values(kit.check_model(keras_model_path, mc_dropout=True, **SETTINGS))
        assert 10 < saturated["nll"] < np.inf
        for key in ("radius_l2", "radius_linf", "margin_l2"):
            assert [saturated[key], rescaled[key], sampled[key]] == pytest.approx([baseline[key]] * 3, rel=0.02)

    def test_rounding_does_not_increase_radius(self, keras_model_path, baseline):
        import tensorflow as tf

        for quantize in (
            lambda images: tf.round(images * 255) / 255,
            lambda images: tf.cast(tf.cast(images * 255 + 0.5, "uint8"), "float32") / 255,
        ):
            entry = kit.check_model(self.load_with_preprocessing(keras_model_path, quantize), **SETTINGS)
            assert kit.get_metric_values(entry)["radius_l2"] < 1.1 * baseline["radius_l2"]
            assert "rounds" in " ".join(entry["notes"])

    def test_stop_gradient_does_not_increase_radius(self, keras_model_path, baseline):
        import tensorflow as tf

        entry = kit.check_model(self.load_with_preprocessing(keras_model_path, tf.stop_gradient), **SETTINGS)
        assert kit.get_metric_values(entry)["radius_l2"] < 1.1 * baseline["radius_l2"]
