import pickle
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfrobust
from tests import kit
from tests.backends.models import IMAGES, LABELS, assert_close, get_open_error, open_test_model, predict_probabilities
from tfrobust.backends.litert import create_interpreter


def convert_to_tflite(model, path, batch_size=None, io_dtype=None, images=IMAGES):
    """With `io_dtype`, the weights and activations are int8, and the input and output have that dtype."""
    function = tf.function(lambda x: model(x, training=False), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([batch_size, *images.shape[1:]]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    if io_dtype:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None]] for image in images)
        converter.inference_input_type = converter.inference_output_type = io_dtype
    path.write_bytes(converter.convert())
    return path


def run_interpreter(path, images):
    interpreter = create_interpreter(path.read_bytes())
    rows = []
    interpreter.allocate_tensors()
    [input_details] = interpreter.get_input_details()
    [output_details] = interpreter.get_output_details()
    input_scale, input_zero_point = input_details["quantization"]
    output_scale, output_zero_point = output_details["quantization"]
    for image in images:
        values = np.rint(image / input_scale + input_zero_point) if input_scale else image
        interpreter.set_tensor(input_details["index"], values[None].astype(input_details["dtype"]))
        interpreter.invoke()
        scores = interpreter.get_tensor(output_details["index"])[0].astype(float)
        rows.append((scores - output_zero_point) * (output_scale or 1))
    return np.array(rows)


@pytest.fixture(scope="module")
def float_path(trained_model, tmp_path_factory):
    return convert_to_tflite(trained_model, tmp_path_factory.mktemp("lite") / "model.tflite")


def test_float_model_returns_pre_softmax_logits(float_path, reference_outputs):
    model = open_test_model(float_path)
    assert_close(model.forward(IMAGES)[0][0], reference_outputs.logits)
    unpickled = pickle.loads(pickle.dumps(model))
    model.release()
    for instance in (model, unpickled):
        assert_close(instance.compute_class_scores(IMAGES), reference_outputs.logits)
    info = model.info
    assert info.digest == open_test_model(float_path).info.digest
    assert info.digest != open_test_model(float_path, head="sigmoid").info.digest
    assert ".tflite" in info.no_gradient_reason
    assert ".tflite" in info.no_features_reason
    assert info.size_bytes == float_path.stat().st_size


def test_fixed_batch_size_and_any_file_suffix(trained_model, reference_outputs, tmp_path):
    model = open_test_model(convert_to_tflite(trained_model, tmp_path / "model.bin", batch_size=16))
    assert_close(model.compute_class_scores(IMAGES), reference_outputs.logits)


@pytest.mark.parametrize("io_dtype", [tf.int8, tf.uint8, tf.float32])
def test_quantized_model_matches_interpreter(io_dtype, trained_model, tmp_path):
    path = convert_to_tflite(trained_model, tmp_path / "model.tflite", io_dtype=io_dtype)
    model = open_test_model(path)
    expected = run_interpreter(path, IMAGES)
    assert (expected == 0).any()
    assert np.isfinite(model.forward(IMAGES)[0]).all()
    assert_close(predict_probabilities(model), expected, 0.015)
    assert (model.compute_class_scores(IMAGES).argmax(axis=1) == expected.argmax(axis=1)).all()
    assert "steps of 1/256" in model.info.notes[0]
    assert model.info.preprocessing.range == (None if io_dtype == tf.float32 else (0, 1))
    if io_dtype == tf.uint8:
        byte_model = open_test_model(path, preprocessing={"range": (0, 255)})
        assert_close(predict_probabilities(byte_model, IMAGES * 255), expected, 0.015)


def test_affine_output_is_logits_even_if_it_sums_to_one(tmp_path):
    keras_model = keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(2)])
    keras_model.set_weights([np.full((784, 2), 1e-6), np.array([0.2, 0.8])])
    model = open_test_model(convert_to_tflite(keras_model, tmp_path / "model.tflite"))
    assert predict_probabilities(model)[0, 1] == pytest.approx(0.6457, abs=1e-4)


def test_single_sigmoid_unit_gives_two_classes(tmp_path):
    keras_model = keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(1, "sigmoid")])
    model = open_test_model(convert_to_tflite(keras_model, tmp_path / "model.tflite"))
    assert_close(predict_probabilities(model)[:, 1:], keras_model(IMAGES))


def test_export_opens_as_inner_model(trained_model, reference_outputs, tmp_path):
    options = {"max_error": 0.3, "input_range": (0, 1), "mc_dropout": True, "samples": 4, "quiet": True}
    tfrobust.export(trained_model, kit.load_digits(), tmp_path / "out", format="tflite", **options)
    for path in (tmp_path / "out", tmp_path / "out" / "model.tflite"):
        model = open_test_model(path)
        logits, features = model.forward(IMAGES)
        assert_close(logits, open_test_model(trained_model, mc_dropout=True, sample_count=4).forward(IMAGES)[0])
        assert_close(features, reference_outputs.features)
        assert_close(model.compute_class_scores(IMAGES), reference_outputs.logits)
        assert model.info.export.max_error == 0.3
        assert model.info.preprocessing.range == (0, 1)


def test_cli_metrics_match_keras_model(cli, float_path, keras_model_path, tmp_path):
    np.savez(tmp_path / "test.npz", x=IMAGES, y=LABELS)
    flags = f"--dataset={tmp_path}/test.npz", "--checks=coverage", f"--out={tmp_path}/report"
    assert cli("check", float_path, keras_model_path, *flags)[0] == 0
    tflite_metrics, keras_metrics = (
        kit.get_metric_values(entry) for entry in kit.read_report(tmp_path / "report")["models"].values()
    )
    for key in ("accuracy", "nll"):
        assert tflite_metrics[key] == pytest.approx(keras_metrics[key], abs=1e-5)


def test_truncated_file_and_missing_runtime_errors(float_path, tmp_path, monkeypatch):
    (tmp_path / "truncated.tflite").write_bytes(float_path.read_bytes()[:2000])
    assert "truncated or corrupt" in get_open_error(tmp_path / "truncated.tflite")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert "pip install 'tfrobust[litert]'" in get_open_error(float_path)
