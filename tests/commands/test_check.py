"""End-to-end tests of `check`: metrics, pixel ranges, Monte Carlo sampling and temperature scaling."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special
from sklearn import metrics

import tfrobust
from tests import kit

IMAGES, LABELS = kit.load_digits()


def load_with_rescaling(path, scale=1 / 255, offset=0.0):
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(scale, offset), keras.models.load_model(path)])


def test_metrics_match_scikit_learn(keras_model_path):
    probabilities = keras.models.load_model(keras_model_path)(IMAGES).numpy().astype(float)
    probabilities /= probabilities.sum(1, keepdims=True)
    y_pred = probabilities.argmax(1)
    confidences = probabilities.max(1)
    bin_indices = np.ceil(confidences * 15)
    residuals = (y_pred == LABELS) - confidences
    expected = {
        "accuracy": metrics.accuracy_score(LABELS, y_pred),
        "macro_f1": metrics.f1_score(LABELS, y_pred, average="macro"),
        "nll": metrics.log_loss(LABELS, probabilities),
        "brier": np.square(probabilities - np.eye(10)[LABELS]).sum(1).mean(),
        "ece": sum(abs(residuals[bin_indices == index].sum()) for index in set(bin_indices)) / len(LABELS),
        "mean_confidence": confidences.mean(),
    }
    entry = kit.check_model(keras_model_path)
    estimates = {key: entry["metrics"][key] for key in expected}
    assert {key: estimate["value"] for key, estimate in estimates.items()} == pytest.approx(expected, rel=1e-4)
    assert entry["per_class_accuracy"] == pytest.approx(metrics.recall_score(LABELS, y_pred, average=None))
    assert all(estimate["low"] < estimate["value"] < estimate["high"] for estimate in estimates.values())


@pytest.mark.parametrize(("head", "expected"), [(None, special.expit(0.8 - 0.2)), ("sigmoid", special.expit(0.8))])
def test_logits_between_0_and_1_are_not_treated_as_probabilities(head, expected):
    model, images = kit.build_fixed_logits_model([[0.2, 0.8]])
    entry = kit.check_model(model, (images, [1]), head=head)
    assert kit.get_metric_values(entry)["mean_confidence"] == pytest.approx(expected)


@pytest.mark.parametrize("case", ["single_image", "no_errors", "absent_class"])
def test_degenerate_test_set_gives_metrics_or_skip_reasons(case, keras_model_path, tmp_path):
    is_correct = keras.models.load_model(keras_model_path)(IMAGES).numpy().argmax(1) == LABELS
    rows = {"single_image": [0], "no_errors": is_correct, "absent_class": LABELS != 3}[case]
    options = {"ood": kit.load_clothes(1), "input_range": (0, 1), **kit.SMALL_SAMPLE_OPTIONS}
    tfrobust.check({"model": keras_model_path}, (IMAGES[rows], LABELS[rows]), tmp_path, **options)
    entry = kit.read_report(tmp_path)["models"]["model"]
    assert {"accuracy", "macro_f1", "ece", "radius_l2", "ood_auroc"} <= set(entry["metrics"])
    assert entry["metrics"]["accuracy"]["low"] < 0.999
    assert ("coverage" in entry["skipped"]) == (case == "single_image")
    assert (entry["per_class_accuracy"][3] is None) == (3 not in LABELS[rows])


def test_integer_images_require_input_range_unless_model_stores_it(keras_model_path, trained_model_path, tmp_path):
    dataset = kit.load_digits(dtype=np.uint8)
    with pytest.raises(tfrobust.InputError, match=r"(?s)accuracy +NLL.*0:1.*0:255"):
        kit.check_model(keras_model_path, dataset, input_range=None)
    with pytest.raises(tfrobust.InputError, match="input_range"):
        tfrobust.export(keras_model_path, dataset, tmp_path)
    kit.assert_same_metrics(
        kit.check_model(keras_model_path, dataset), kit.check_model(keras_model_path, input_range=None)
    )
    kit.assert_same_metrics(
        kit.check_model(trained_model_path, dataset, input_range=None), kit.check_model(trained_model_path)
    )


def test_incorrect_default_pixel_range_raises(keras_model_path):
    with pytest.raises(tfrobust.InputError, match="far better"):
        kit.check_model(load_with_rescaling(keras_model_path), input_range=None)
    with pytest.raises(tfrobust.InputError, match="far better"):
        kit.check_model(keras_model_path, (IMAGES * 255, LABELS), input_range=None, data_range=(0, 255))
    with pytest.raises(tfrobust.InputError, match="data_range"):
        kit.check_model(keras_model_path, (IMAGES * 255, LABELS))


def test_untrained_model_is_at_chance_instead_of_preprocessing_mismatch():
    keras.utils.set_random_seed(0)
    entry = kit.check_model(kit.build_small_cnn(keras), (IMAGES * 255, LABELS), input_range=None, data_range=(0, 255))
    assert entry["status"] == "at_chance"


def test_equivalent_models_with_different_normalization_tie(keras_model_path):
    models = [keras_model_path, load_with_rescaling(keras_model_path), load_with_rescaling(keras_model_path, 0.3, 0.1)]
    options = {"input_range": "0:1,0:255,0:1", "input_mean": "//0.1", "input_std": "//0.3", **kit.SMALL_SAMPLE_OPTIONS}
    report = tfrobust.check(models, (IMAGES, LABELS), **options)
    reference_entry, *entries = report.models.values()
    for entry in entries:
        kit.assert_same_metrics(reference_entry, entry, 0.02)
    assert [sorted(group) for group in report.ties] == [sorted(report.models)]


def test_monte_carlo_dropout_is_seeded(keras_model_path):
    entry = kit.check_model(keras_model_path, mc_dropout=True, seed=1)
    nll = kit.get_metric_values(entry)["nll"]
    assert entry["facts"]["samples"] == 16
    assert kit.check_model(keras_model_path, mc_dropout=True, seed=1)["metrics"] == entry["metrics"]
    assert kit.get_metric_values(kit.check_model(keras_model_path, mc_dropout=True, seed=2))["nll"] != nll
    assert kit.get_metric_values(kit.check_model(keras_model_path))["nll"] != nll


def test_monte_carlo_dropout_keeps_batch_normalization_in_inference_mode(keras_model_path):
    classifier = keras.models.load_model(keras_model_path)
    classifier.get_layer("drop").rate = 1e-7
    model = keras.Sequential([keras.Input((28, 28, 1)), layers.BatchNormalization(), classifier])
    kit.assert_same_metrics(kit.check_model(model, mc_dropout=True), kit.check_model(model))


def test_temperature_is_fitted_on_neither_scored_nor_training_images(trained_model_path):
    assert kit.check_model(trained_model_path, "sample:mnist", limit=200)["temperature"]["fitted_on"].startswith(
        "400 images held out"
    )
    assert "half" in kit.check_model(trained_model_path)["temperature"]["fitted_on"]


def test_leakage_from_training_run_is_reported(tmp_path):
    training_set = kit.load_digits("train", 400)
    tfrobust.train(training_set, tmp_path, network="mlp", quiet=True)
    leaked_report = tfrobust.check({"model": tmp_path}, training_set, **kit.FAST_CHECK_OPTIONS)
    held_out_report = tfrobust.check({"model": tmp_path}, (IMAGES, LABELS), **kit.FAST_CHECK_OPTIONS)
    assert "380 of the 400 test images are in its training data" in str(leaked_report)
    assert "trained on" in leaked_report.models["model"]["skipped"]["temperature"]
    assert "training data" not in str(held_out_report)
    with pytest.raises(tfrobust.InputError, match="20 distinct calibration images are too few"):
        tfrobust.export(tmp_path, training_set, tmp_path / "export", max_error=0.3)


def test_corrupted_images_are_independent_of_other_models(keras_model_path, trained_model_path):
    options = {"checks": ["corruptions"], "input_range": (0, 1), **kit.SMALL_SAMPLE_OPTIONS}
    entry = tfrobust.check(
        {"first": trained_model_path, "second": keras_model_path}, (IMAGES, LABELS), **options
    ).models["second"]
    assert entry["corruptions"] == kit.check_model(keras_model_path, **options)["corruptions"]
    assert len(entry["corruptions"]["by_kind"]) >= 12


def test_color_model_with_1000_classes(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((96, 80, 3)),
            layers.Conv2D(8, 5, 4, activation="relu", bias_initializer="ones"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(1000),
        ]
    )
    images = np.random.default_rng(0).integers(256, size=(60, 96, 80, 3), dtype=np.uint8)
    options = {"ood": kit.load_clothes(5), "input_range": (-1, 1), **kit.SMALL_SAMPLE_OPTIONS}
    [entry] = tfrobust.check(model, (images, np.arange(60) * 16), tmp_path, **options).models.values()
    assert list(entry["skipped"]) == ["coverage"]
    assert "is always active" in entry["skipped"]["coverage"]
    assert kit.get_metric_values(entry)["coverage_mean"] == 1
    assert len(entry["per_class_accuracy"]) == 1000
