"""Fitting and rejection of exports, without the cost of writing files."""

import keras
import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.exporting.exports import IMAGES, LABELS, build_linear_model
from tests.rare_class import build_threshold_model, make_rare_class_data
from tfrobust.config.export import ExportConfig
from tfrobust.data.loading import open_source
from tfrobust.exporting.fitting import ExportFitter
from tfrobust.models.loading import load_model
from tfrobust.models.specs import build_model_specs
from tfrobust.policy.guarantee import Guarantee


def fit_record(model, data, max_error=0.1, per_class=False, **settings):
    config = ExportConfig(**settings)
    source = open_source(data)
    guarantee = Guarantee(max_error=max_error, per_class=per_class)
    test = source.read("test")
    model = load_model(build_model_specs(model, config)[0], test, trust_inputs=True)
    return ExportFitter(source, test, {}, guarantee, config, quiet=True).fit("model", model).record


def build_fixed_predictions(predicted, labels, class_count, logit_scale=9.0):
    """Returns a model and a dataset of distinct images, for which the model predicts exactly `predicted`."""
    images = np.random.default_rng(0).random((len(labels), 4, 4, 1), np.float32)
    images.reshape(len(labels), 16)[:, :class_count] = np.eye(class_count)[predicted]
    return kit.build_fixed_logits_model(logit_scale * np.eye(class_count))[0], (images, labels)


def test_training_images_are_excluded_in_any_order(tmp_path):
    x, y = kit.load_digits("train", 600)
    model = tfrobust.train((x, y), tmp_path, network="mlp", epochs=8, shift=0, precision="float32", quiet=True)
    for trained_model, data in [(tmp_path, (x, y)), (model, (x, y)), (model, (x[:0:-1], y[:0:-1]))]:
        with pytest.raises(tfrobust.InputError, match="excluded as leakage, because they are training images"):
            fit_record(trained_model, data, max_error=0.02)
    record = fit_record(model, (np.r_[x, IMAGES[:200]], np.r_[y, LABELS[:200]]), max_error=0.3)
    assert 160 <= record.images <= 0.8 * (200 + 120)
    assert record.max_distance is not None


def test_training_split_is_leakage_for_model_without_record(keras_model_path):
    record = fit_record(keras_model_path, ((IMAGES[:500], LABELS[:500]), (IMAGES[300:800], LABELS[300:800])))
    assert record.images == 240
    assert "200 of the 500 images were excluded as leakage" in str(record)
    assert record.max_distance is not None
    assert record.reference["images"] == 300


def test_training_split_with_other_classes_gives_no_centroids(keras_model_path):
    assert (
        fit_record(
            keras_model_path, ((IMAGES[:500], LABELS[:500] + 5), (IMAGES[500:800], LABELS[500:800]))
        ).max_distance
        is None
    )


def test_result_is_invariant_to_order_and_duplicates(keras_model_path):
    expected = fit_record(keras_model_path, (IMAGES[:1300], LABELS[:1300]))
    record = fit_record(keras_model_path, (np.r_[IMAGES[1299::-1], IMAGES[:99]], np.r_[LABELS[1299::-1], LABELS[:99]]))
    assert expected.classes == record.classes
    assert expected.max_distance == pytest.approx(record.max_distance, abs=1e-5)


def test_too_few_reference_images_give_no_distance_threshold(keras_model_path):
    record = fit_record(keras_model_path, (IMAGES[:400], LABELS[:400]))
    assert record.max_distance is None
    assert "no distance threshold" in str(record)
    assert "training split" in str(record)


def test_twelve_bit_data_range_is_recorded(keras_model_path):
    data = open_source((np.rint(IMAGES[:200] * 4095).astype(np.uint16), LABELS[:200]), (0, 4095))
    assert fit_record(keras_model_path, data, 0.2, input_range=(0, 1)).data_range == (0, 4095)
    assert fit_record(keras_model_path, (IMAGES[:200], LABELS[:200]), 0.2).data_range is None


def test_model_with_no_errors_needs_374_images():
    labels = np.arange(374) % 3
    assert fit_record(*build_fixed_predictions(labels, labels, 3), max_error=0.01).accepted_share == 1


@pytest.mark.parametrize(
    ("correct_count", "message"), [(0, "class 1 .0 of 25"), (3, "22 of the 25 accepted images of class 1")]
)
def test_rare_class_with_majority_errors_is_rejected(correct_count, message):
    labels = np.repeat([0, 1, 2], [2000, 25, 2000])
    predicted = labels.copy()
    predicted[2000 + correct_count : 2025] = 0
    with pytest.raises(tfrobust.InputError, match=f"{message}.*allow_weak_classes"):
        fit_record(*build_fixed_predictions(predicted, labels, 3), max_error=0.02, trust_inputs=True)
    record = fit_record(
        *build_fixed_predictions(predicted, labels, 3), max_error=0.02, trust_inputs=True, allow_weak_classes=True
    )
    assert record.classes[1].wrong >= 17


def test_per_class_note_names_infeasible_class():
    labels = np.arange(1500) % 3
    predicted = np.where(np.arange(1500) % 12 == 0, 2, labels)
    record = fit_record(
        *build_fixed_predictions(predicted, labels, 3), max_error=0.05, per_class=True, classes="ant,bee,cat"
    )
    assert record.class_min_confidence == [0, 0, None]
    assert "never accepted as predictions: cat" in str(record)
    assert record.classes[2].answers == 0
    assert record.accepted_error == 0


def test_swapped_classes_are_rejected():
    model = build_linear_model()
    order = [1, 0, *range(2, 10)]
    swapped = keras.models.clone_model(model)
    swapped.set_weights([weight[..., order] for weight in model.get_weights()])
    with pytest.raises(tfrobust.InputError, match="another order"):
        fit_record(swapped, (IMAGES[:1000], LABELS[:1000]), max_error=0.4)


def test_per_class_rejects_class_that_is_never_predicted():
    arguments = build_threshold_model(0.59), make_rare_class_data(4000)
    settings = {"max_error": 0.05, "per_class": True, "classes": "ok,defect"}
    with pytest.raises(tfrobust.InputError, match=r"class defect .* never predicted.*allow_weak_classes"):
        fit_record(*arguments, **settings)
    assert fit_record(*arguments, allow_weak_classes=True, **settings).classes[1].answers == 0


def test_per_class_rejects_missed_class_without_significance():
    labels = np.repeat([0, 1, 2], [600, 600, 10])
    predicted = labels.copy()
    predicted[-3:] = 0
    with pytest.raises(tfrobust.InputError, match=r"class 2 .* never predicted"):
        fit_record(*build_fixed_predictions(predicted, labels, 3), max_error=0.05, per_class=True)
