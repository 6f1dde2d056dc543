"""Exports for 6% of defects. The mean pixel is N(0.4, 0.08²) for `ok`, and N(0.6, 0.08²) for `defect`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy import stats

import tfrobust
from tests.exporting.exports import load_signatures
from tests.rare_class import build_threshold_model, make_rare_class_data
from tfrobust.config.export import ExportConfig
from tfrobust.storage.export_record import read_export_record

_IMAGES, _LABELS = make_rare_class_data(24_000)
IMAGES, LABELS = _IMAGES[:4000], _LABELS[:4000]
NEW_IMAGES, NEW_LABELS = _IMAGES[4000:], _LABELS[4000:]
BAYES_THRESHOLD = 0.5 + 0.08**2 / 0.2 * np.log(0.94 / 0.06)


def export_model(directory, model=None, dataset=(IMAGES, LABELS), **options):
    options = {"classes": ["ok", "defect"], "input_range": (0, 1), "known_share": 1, "quiet": True} | options
    return tfrobust.export(model or build_threshold_model(BAYES_THRESHOLD), dataset, directory, **options)


def serve_images(directory, images=NEW_IMAGES):
    if (directory / "model.tflite").exists():
        return Interpreter(str(directory / "model.tflite")).get_signature_runner()(images=images)
    return load_signatures(directory)(images)


def compute_miss_rate(outputs, labels=NEW_LABELS, label=1):
    return (outputs["accept"] & (outputs["label"] != label))[labels == label].mean()


def get_max_miss_count(image_count, max_rate):
    return int(stats.binom.ppf(0.05, image_count, max_rate)) - 1


@pytest.fixture(scope="module")
def miss_rate_export(tmp_path_factory):
    """An export of a model whose argmax is never `defect`."""
    directory = tmp_path_factory.mktemp("miss_rate")
    return directory, export_model(directory, build_threshold_model(0.95), max_miss_rate="defect:0.05")


def test_threshold_uses_every_defect_and_misses_as_many_as_the_bound_allows(miss_rate_export):
    outputs = serve_images(miss_rate_export[0], IMAGES)
    assert np.sum(outputs["label"][LABELS == 1] == 0) == get_max_miss_count(LABELS.sum(), 0.05)


def test_miss_rate_holds_on_new_images(miss_rate_export):
    directory, record = miss_rate_export
    outputs = serve_images(directory)
    assert compute_miss_rate(outputs) <= 0.05
    assert outputs["accept"].mean() > 0.99
    assert outputs["label"][NEW_LABELS == 0].mean() == pytest.approx(record.flagged_share, abs=0.03)


def test_every_signature_applies_the_threshold(miss_rate_export):
    directory, record = miss_rate_export
    serve = load_signatures(directory)
    pixels = np.rint(255 * NEW_IMAGES[:200]).astype(np.uint8)
    expected = 31 * (pixels.mean(axis=(1, 2, 3)) / 255 - 0.95) >= record.min_log_odds["defect"]
    assert 0.1 < expected.mean() < 0.5
    assert (serve(np.float32(pixels / 255))["label"] == expected).all()
    assert (serve(pixels, "serve_uint8")["label"] == expected).all()
    assert (serve([tf.io.encode_png(image).numpy() for image in pixels], "serve_bytes")["label"] == expected).all()


def test_record_states_the_miss_rate_and_no_error_bound(miss_rate_export):
    directory, record = miss_rate_export
    assert read_export_record(directory) == record
    assert record.max_miss_rate == {"defect": 0.05}
    assert record.max_error is None
    assert "With 95% confidence, the miss rate of class defect is at most 5.00%." in str(record)


@pytest.mark.parametrize("options", [{}, {"format": "tflite"}, {"format": "tflite", "quantize": True}])
def test_miss_rate_holds_with_saturated_probabilities_and_ties(tmp_path, options):
    """The logits are in the thousands, and a ReLU gives the same ones to every image with a mean below 0.5."""
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.set_weights([np.ones((1, 1)), np.array([-0.5]), np.array([[0, 1e5]]), np.array([0, -2e4])])
    export_model(tmp_path, model, max_miss_rate={"defect": 0.3}, **options)
    outputs = serve_images(tmp_path, IMAGES)
    max_miss_count = get_max_miss_count(LABELS.sum(), 0.3)
    assert max_miss_count - 8 <= np.sum(outputs["label"][LABELS == 1] == 0) <= max_miss_count


def test_miss_rates_of_both_classes_hold_by_abstaining(tmp_path):
    export_model(tmp_path, max_miss_rate="defect:0.05,ok:0.02")
    outputs = serve_images(tmp_path)
    assert compute_miss_rate(outputs) <= 0.05
    assert compute_miss_rate(outputs, label=0) <= 0.02
    assert b"conflicting_classes" in outputs["reason"]
    assert outputs["accept"].mean() > 0.6


def test_miss_rate_holds_together_with_max_error(tmp_path):
    export_model(tmp_path, max_miss_rate="defect:0.05", max_error=0.02)
    outputs = serve_images(tmp_path)
    assert compute_miss_rate(outputs) <= 0.05
    assert (outputs["label"] != NEW_LABELS)[outputs["accept"]].mean() <= 0.02
    assert outputs["accept"].mean() > 0.6


@pytest.mark.parametrize(("options", "min_count"), [({}, 59), ({"max_error": 0.1}, 72)])
def test_too_few_images_of_the_class_raises_with_the_required_count(tmp_path, options, min_count):
    end = np.flatnonzero(LABELS)[58]
    message = f"needs at least {min_count} distinct calibration images of class defect, but there are 58"
    with pytest.raises(tfrobust.InputError, match=message):
        export_model(tmp_path, dataset=(IMAGES[:end], LABELS[:end]), max_miss_rate="defect:0.05", **options)


def test_59_images_of_the_class_suffice(tmp_path):
    end = np.flatnonzero(LABELS)[59]
    export_model(tmp_path, dataset=(IMAGES[:end], LABELS[:end]), max_miss_rate="defect:0.05")
    assert compute_miss_rate(serve_images(tmp_path, IMAGES[:end]), LABELS[:end]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_miss_rate": "defekt:0.05"}, "defekt.*defect"),
        ({"max_miss_rate": "0.05"}, "expected NAME:VALUE"),
        ({"max_miss_rate": "defect:5"}, "below 1"),
        ({"max_miss_rate": "defect:0.05", "per_class": True}, "applies to `max_error`"),
        ({"costs": "defect:20", "dataset": (IMAGES[LABELS == 0], LABELS[LABELS == 0])}, "no calibration image: defect"),
        ({"abstain_cost": 1e-12}, "would abstain on all"),
        ({"costs": "defect:20", "dataset": (IMAGES, NEW_LABELS[:4000])}, "ROC AUC"),
    ],
)
def test_invalid_request_raises(tmp_path, options, message):
    with pytest.raises(tfrobust.InputError, match=message):
        export_model(tmp_path, **options)


@pytest.mark.parametrize("options", [{"max_miss_rate": "a:0.1"}, {"costs": "a:2"}, {"abstain_cost": 0.5}])
def test_max_error_has_a_default_only_without_another_objective(options):
    assert ExportConfig().max_error == 0.01
    assert ExportConfig(**options).max_error is None


@pytest.mark.parametrize(("export_format", "abstain_cost"), [("saved_model", None), ("tflite", 0.3)])
def test_costs_reach_the_bayes_risk_despite_shifted_priors(tmp_path, export_format, abstain_cost):
    """The model's threshold of 0.5 is that of training with balanced class weights."""
    options = {"costs": "defect:20", "abstain_cost": abstain_cost, "format": export_format}
    record = export_model(tmp_path, build_threshold_model(0.5), **options)
    # The risk is integrated over the known distribution. On 20,000 images, sampling error alone is about 3%.
    means = np.linspace(0, 1, 2001)
    outputs = serve_images(tmp_path, np.tile(np.float32(means)[:, None, None, None], (1, 8, 8, 1)))
    masses = stats.norm.pdf(means[:, None], [0.4, 0.6], 0.08) * [0.94, 0.06] / 2000
    label_risks = masses @ np.array([[0, 1], [20, 0]])
    abstention_risks = masses.sum(axis=1) * (abstain_cost or np.inf)
    is_abstention = outputs["reason"] == b"high_expected_cost"
    risk = np.where(is_abstention, abstention_risks, label_risks[np.arange(len(means)), outputs["label"]]).sum()
    bayes_risk = np.minimum(label_risks.min(axis=1), abstention_risks).sum()
    assert is_abstention.any() == (abstain_cost is not None)
    assert risk == pytest.approx(bayes_risk, rel=0.03)
    assert record.expected_cost == pytest.approx(bayes_risk, rel=0.25)


def test_miss_rate_holds_together_with_class_ood_and_set_guarantees(tmp_path):
    ood_images = np.float32(BAYES_THRESHOLD + np.random.default_rng(0).normal(0, 0.1, (1000, 8, 8, 1))).clip(0, 1)
    options = {"max_error": 0.1, "per_class": True, "max_unknown_accepted": 0.2, "set_coverage": 0.9}
    export_model(tmp_path, max_miss_rate="defect:0.1", ood=ood_images[:500], format="tflite", **options)
    outputs = serve_images(tmp_path)
    assert compute_miss_rate(outputs) <= 0.1
    assert NEW_LABELS[outputs["accept"] & (outputs["label"] == 0)].mean() <= 0.1
    assert (outputs["accept"] & (outputs["label"] == 1) & (NEW_LABELS == 0)).mean() < 0.005
    assert serve_images(tmp_path, ood_images[500:])["accept"].mean() <= 0.2


def test_miss_rate_overrides_costs(tmp_path):
    export_model(tmp_path, costs="defect:2", max_miss_rate="defect:0.05")
    assert compute_miss_rate(serve_images(tmp_path)) <= 0.05


@pytest.mark.parametrize("options", [{"max_miss_rate": "defect:0.05"}, {"costs": "defect:20"}])
def test_model_that_ranks_the_class_best_is_selected(tmp_path, options):
    noisy_model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    kernel = np.zeros((64, 2))
    kernel[:3, 1] = [111, -100, 20]
    noisy_model.set_weights([kernel, np.array([0, -18.0])])
    record = export_model(tmp_path, {"noisy": noisy_model, "exact": build_threshold_model(0.7)}, **options)
    assert record.model == "exact"
    assert record.compared["exact"] < record.compared["noisy"]
    assert "exact has the lowest" in str(record)


def test_prediction_sets_cover_the_rare_class_and_contain_the_label(tmp_path):
    record = export_model(tmp_path, max_error=0.05, set_coverage=0.95, allow_weak_classes=True)
    outputs = serve_images(tmp_path)
    counts = record.classes[1]
    assert outputs["plausible"][NEW_LABELS == 1, 1].mean() > 0.92
    assert outputs["plausible"][NEW_LABELS == 0, 0].mean() > 0.94
    assert outputs["plausible"][np.arange(len(NEW_LABELS)), outputs["label"]].all()
    assert counts.covered >= 0.95 * counts.images
    assert "Set coverage" in str(record)


def test_class_with_too_few_images_for_prediction_sets_is_named(tmp_path):
    options = {"max_error": 0.2, "set_coverage": 0.95, "allow_weak_classes": True}
    record = export_model(tmp_path, dataset=(IMAGES[:300], LABELS[:300]), **options)
    assert "fewer than 19 tested images, so the prediction sets may cover them less often than 95.0%: defect." in str(
        record
    )
