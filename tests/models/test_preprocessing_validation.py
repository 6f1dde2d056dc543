"""An incorrect preprocessing raises an error with the evidence, and a correct one does not."""

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model, fit_numpy_model
from tfrobust.core.model import ModelSpec
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.data.loading import open_source
from tfrobust.models.loading import load_model

IMAGES, LABELS = kit.load_digits(count=1000)


def build_model_for_range(min_value, max_value, stored_range=None):
    """Returns the digit model, reparameterized for pixels from `min_value` to `max_value`."""
    model = build_digit_model()
    hidden = model.hidden / (max_value - min_value)
    offset = model.offset - min_value * hidden.sum(0)
    return model.replace(hidden=hidden, offset=offset, preprocessing=Preprocessing(range=stored_range))


def measure_metrics(model, dataset=(IMAGES, LABELS), **options):
    return tfrobust.check({"model": model}, dataset, checks="coverage", quiet=True, **options).figures("model")


@pytest.fixture(scope="module")
def expected_metrics():
    return measure_metrics(build_digit_model())


@pytest.mark.parametrize(
    ("true_range", "specified_range"),
    [((-1, 1), (0, 1)), ((0, 1), (-1, 1)), ((0, 1), (0, 255)), ((0, 255), (0, 1)), ((0, 255), None)],
)
def test_incorrect_pixel_range_raises_with_correct_range(true_range, specified_range, expected_metrics):
    model = build_model_for_range(*true_range)
    message = f'(?s)far better.*NLL.*input_range="{true_range[0]}:{true_range[1]}".*trust_inputs'
    with pytest.raises(tfrobust.InputError, match=message):
        measure_metrics(model, input_range=specified_range)
    assert measure_metrics(model, input_range=true_range) == pytest.approx(expected_metrics, rel=1e-3)
    assert measure_metrics(model, input_range=specified_range, trust_inputs=True)["nll"] > expected_metrics["nll"]


def test_specified_range_overrides_stored_range(expected_metrics):
    model = build_model_for_range(-1, 1, stored_range=(0, 1))
    assert measure_metrics(model, input_range=(-1, 1)) == pytest.approx(expected_metrics, rel=1e-3)
    with pytest.raises(tfrobust.InputError, match="far better"):
        measure_metrics(model)


def test_integer_images_require_pixel_range():
    with pytest.raises(tfrobust.InputError, match=r'(?s)does not record.*accuracy +NLL.*"0:1".*"0:255"'):
        measure_metrics(build_model_for_range(0, 1), kit.load_digits(dtype=np.uint8), trust_inputs=True)


def test_incorrect_channel_order_raises():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 4
    images = (rng.random((300, 4, 4, 3)) * 0.4 + 0.6 * rng.random((4, 4, 4, 3))[labels]).astype(np.float32)
    model = fit_numpy_model(images[..., ::-1], labels)
    with pytest.raises(tfrobust.InputError, match=r'channel_order="bgr"|another order'):
        measure_metrics(model, (images, labels))
    assert measure_metrics(model, (images, labels), channel_order="bgr")["accuracy"] == 1


def test_interpolation_method_is_validated_and_reported(tmp_path):
    labels = np.arange(80) % 2
    images = np.random.default_rng(0).random((80, 8, 8)) * 0.02 + labels[:, None, None] * np.tile([0, 0.98], (8, 4))
    kit.write_class_directories(tmp_path, images, np.array(["dark", "striped"])[labels])
    model = NumpyModel(np.ones((16, 1)) * [0, 1], [0, -12], shape=(4, 4, 1))
    with pytest.raises(tfrobust.InputError, match='resize="nearest"'):
        measure_metrics(model, tmp_path)
    report = tfrobust.check({"model": model}, tmp_path, resize="nearest", checks="coverage", quiet=True)
    assert report.figures("model")["accuracy"] == 1
    assert "resized to 4×4×1 (nearest, stretch, user-specified)" in str(report)


def test_arrays_of_another_size_require_resize_option(expected_metrics):
    dataset = (IMAGES.repeat(2, axis=1).repeat(2, axis=2), LABELS)
    with pytest.raises(tfrobust.InputError, match="takes images of 28×28×1"):
        measure_metrics(build_digit_model(), dataset)
    assert measure_metrics(build_digit_model(), dataset, resize="area") == pytest.approx(expected_metrics, rel=1e-4)


def test_single_class_test_set_does_not_favor_constant_predictions():
    images = np.random.default_rng(0).random((300, 4, 4, 1))
    model = NumpyModel(np.ones((16, 1)) * [0, 1], [0, -7.5], shape=(4, 4, 1))
    assert measure_metrics(model, (images, np.ones(300, int)))["accuracy"] == np.mean(images.sum((1, 2, 3)) > 7.5)


def test_correct_preprocessing_rarely_raises():
    """Covers undertrained to overfitted models, three pixel ranges, and test sets of 8 to 400 images."""
    rng = np.random.default_rng(0)
    training_images, training_labels = kit.load_digits("train", 600)
    pixel_ranges = np.repeat([(0, 1), (0, 255), (-1, 1)], 5, axis=0)
    false_alarm_count = 0
    for step_count, (min_value, max_value) in zip((3, 8, 20, 60, 200) * 3, pixel_ranges, strict=True):
        inputs = min_value + (max_value - min_value) * training_images
        for targets, test_labels in ((training_labels, LABELS), (training_labels == 9, LABELS == 9)):
            model = fit_numpy_model(inputs, targets, width=16, steps=step_count, preprocessing=Preprocessing())
            spec = ModelSpec(source=model, preprocessing=Preprocessing(range=(min_value, max_value)))
            for image_count in (8, 25, 100, 400):
                rows = rng.permutation(len(IMAGES))[:image_count]
                dataset = open_source((IMAGES[rows], test_labels[rows])).read("test")
                try:
                    load_model(spec, dataset)
                except tfrobust.InputError:
                    false_alarm_count += 1
    assert false_alarm_count <= 1


def test_model_that_asserts_its_pixel_range_is_supported():
    def predict_in_range(images):
        assert images.min() >= 0
        assert images.max() <= 1
        return build_digit_model().compute_class_scores(images)

    assert measure_metrics(predict_in_range)["accuracy"] == np.mean(predict_in_range(IMAGES).argmax(1) == LABELS)
    with pytest.raises(tfrobust.InputError, match=r'(?s)does not record.*"0:1"'):
        measure_metrics(predict_in_range, kit.load_digits(dtype=np.uint8))
