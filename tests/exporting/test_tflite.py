import shutil

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import tfrobust
from tests import kit
from tests.exporting.exports import CLASS_NAMES, IMAGES, LABELS, build_linear_model
from tfrobust.backends.served_model import open_export
from tfrobust.data.loading import open_source
from tfrobust.exporting.held_out import sample_fitting_indices


def export_tflite(model, directory, image_count, **settings):
    record = tfrobust.export(
        model, (IMAGES[:image_count], LABELS[:image_count]), directory, format="tflite", quiet=True, **settings
    )
    interpreter = Interpreter(str(directory / "model.tflite"))
    return record, interpreter, interpreter.get_signature_runner()


def test_quantized_file_matches_its_record(keras_model_path, tmp_path):
    settings = {"max_error": 0.05, "per_class": True, "set_coverage": 0.9, "classes": CLASS_NAMES}
    record, interpreter, run = export_tflite(keras_model_path, tmp_path / "out", 2000, quantize=True, **settings)
    assert [tensor["dtype"] for tensor in interpreter.get_tensor_details() if tensor["shape"].prod() > 9000] == [
        np.int8
    ]
    dataset = open_source((IMAGES, LABELS)).read("test")
    testing = dataset.exclude(sample_fitting_indices(dataset, 400, 0))
    outputs = run(images=testing.read())
    is_accepted = outputs["accept"]
    is_error = outputs["label"] != testing.y_true
    assert is_accepted.mean() == pytest.approx(record.accepted_share)
    assert is_error[is_accepted].mean() == pytest.approx(record.accepted_error)
    is_changed = (
        keras.models.load_model(keras_model_path)(testing.read()[::2]).numpy().argmax(1) != outputs["label"][::2]
    )
    assert f"Quantization changes {is_changed.mean():.1%} of the predictions on 800 images" in str(record)
    assert outputs["plausible"].sum(axis=1).mean() == record.mean_set_size
    assert [name.decode() for name in outputs["class_name"]] == [CLASS_NAMES[label] for label in outputs["label"]]
    assert set(run(images=IMAGES[:3] * 255)["reason"]) == {b"pixels_out_of_range"}

    copied_path = shutil.copy(tmp_path / "out/model.tflite", tmp_path / "phone.tflite")
    for path in (tmp_path / "out", copied_path):
        metrics = kit.get_metric_values(
            kit.check_model(path, (testing.read(), testing.y_true), input_range=None, checks=["clean", "served"])
        )
        assert metrics["accuracy"] == pytest.approx(1 - is_error.mean())
        assert metrics["accepted_share"] == pytest.approx(is_accepted.mean())


@pytest.mark.parametrize("settings", [{}, {"format": "tflite", "quantize": True}])
def test_bgr_model_with_byte_range_preserves_probabilities(keras_model_path, tmp_path, settings):
    """The digit is in the red channel, which the model takes last, and its first layers scale the pixels back."""
    base_model = keras.models.load_model(keras_model_path)
    red_images = IMAGES[:300] * np.float32([1, 0, 0])
    channel_selector = keras.layers.Conv2D(1, 1, use_bias=False)
    model = keras.Sequential(
        [keras.Input((28, 28, 3)), keras.layers.Normalization(None, 0, 255**2), channel_selector, base_model]
    )
    channel_selector.set_weights([np.float32([0, 0, 1]).reshape(1, 1, 3, 1)])
    settings |= {"input_range": (0, 255), "channel_order": "bgr", "trust_inputs": True, "max_error": 0.2}
    tfrobust.export(model, (red_images, LABELS[:300]), tmp_path, quiet=True, **settings)
    outputs = open_export(tmp_path).decide(red_images)
    assert np.abs(keras.ops.softmax(outputs["logits"]) - base_model(IMAGES[:300])).max(axis=1).mean() < 0.01


def test_mc_dropout_model_converts(keras_model_path, tmp_path):
    _, _, run = export_tflite(keras_model_path, tmp_path, 400, max_error=0.1, mc_dropout=True, samples=4)
    outputs = run(images=IMAGES[:8])
    expected = np.log(keras.models.load_model(keras_model_path)(IMAGES[:8]).numpy())
    assert np.asarray(keras.ops.log_softmax(outputs["logits"])) == pytest.approx(expected, abs=1e-3)
    assert outputs["samples"].shape == (8, 4, 10)
    assert outputs["samples"].std(axis=1).min() > 0
    assert run(images=IMAGES[5:6])["confidence"] == pytest.approx(outputs["confidence"][5:6], abs=1e-5)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_linear_model_converts(tmp_path, batch_size):
    model = build_linear_model(batch_size=batch_size)
    _, _, run = export_tflite(model, tmp_path, 300, max_error=0.25)
    assert run(images=IMAGES[:4])["logits"] == pytest.approx(model(IMAGES[:4]).numpy(), abs=1e-4)


def test_size_agnostic_network_rejects_other_sizes(tmp_path):
    layers = [keras.Input((8, 8, 1)), keras.layers.Conv2D(2, 1), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential(layers)
    labels = np.arange(100) % 2
    model.set_weights([np.float32([[[[-9, 9]]]]), np.float32([4.5, -4.5])])
    images = (np.random.default_rng(0).random((100, 8, 8, 1), np.float32) + np.float32(labels)[:, None, None, None]) / 2
    tfrobust.export(model, (images, labels), tmp_path, format="tflite", max_error=0.1, quiet=True)
    run = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    assert run(images=images[:4])["accept"].all()
    assert set(run(images=images[:4].repeat(2, axis=1))["reason"]) == {b"wrong_size"}
