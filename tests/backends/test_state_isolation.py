"""Every image starts from a model's initial state, and is quantized by its own range."""

import importlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.backends.models import assert_close, open_test_model
from tests.backends.onnx_files import save_onnx
from tfrobust.backends.inputs import DataInfo

IMAGES = np.random.default_rng(0).random((9, 4, 4, 1), np.float32)
KERNEL = np.random.default_rng(1).normal(size=(16, 80)).astype(np.float32)
DATA = DataInfo((4, 4), 1)


def build_lstm(library, batch_size, stateful):
    layers = [library.layers.LSTM(8, stateful=stateful), library.layers.Dense(2)]
    return library.Sequential([library.Input((4, 4), batch_size=batch_size), *layers])


class Accumulator(tf.Module):
    """Adds each input to a variable, and classifies the sum."""

    def __init__(self):
        self.total = tf.Variable(tf.ones((1, 16)))

    @tf.function(input_signature=[tf.TensorSpec([1, 4, 4, 1])], autograph=False)
    def serve(self, images):
        self.total.assign(2 * self.total)
        self.total.assign_add(tf.reshape(images, [1, 16]))
        return self.total @ KERNEL


def test_tflite_lstm_state_is_reset(tmp_path):
    model = build_lstm(tf_keras, 1, stateful=False)
    (tmp_path / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    expected = np.concatenate([model(image[None, ..., 0]) for image in IMAGES])
    assert_close(open_test_model(tmp_path / "model.tflite", DATA).compute_class_scores(IMAGES), expected)


@pytest.mark.parametrize("is_tflite", [False, True])
def test_updated_variables_are_reset(is_tflite, tmp_path):
    module = Accumulator()
    tf.saved_model.save(module, str(path := tmp_path / "saved"), module.serve)
    if is_tflite:
        content = tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
        (path := tmp_path / "model.tflite").write_bytes(content)
    assert_close(open_test_model(path, DATA).compute_class_scores(IMAGES), (2 + IMAGES.reshape(-1, 16)) @ KERNEL)


@pytest.mark.parametrize("library_name", ["keras", "tf_keras"])
def test_stateful_keras_layer_starts_from_zero(library_name):
    library = importlib.import_module(library_name)
    model = build_lstm(library, 3, stateful=True)
    reference = build_lstm(library, None, stateful=False)
    reference.set_weights(model.get_weights())
    model(IMAGES[:3, ..., 0])
    assert_close(open_test_model(model, DATA).compute_class_scores(IMAGES), reference(IMAGES[..., 0]))
    assert model.layers[0].stateful


@pytest.mark.parametrize("batch_size", ["N", 4])
def test_dynamically_quantized_onnx_uses_per_image_range(batch_size, tmp_path):
    body = """flat = Flatten(images) codes, scale, zero = DynamicQuantizeLinear(flat)
        rounded = DequantizeLinear(codes, scale, zero) logits = MatMul(rounded, kernel)"""
    model = open_test_model(save_onnx(tmp_path / "model.onnx", f"{batch_size},4,4,1", body, kernel=KERNEL), DATA)
    images = IMAGES * np.float32(3 ** np.arange(9) % 50)[:, None, None, None]
    rows = images.reshape(-1, 16)
    steps = rows.max(axis=1, keepdims=True) / 255
    assert_close(model.compute_class_scores(images), np.rint(rows / steps) * steps @ KERNEL)


def test_dynamically_quantized_tflite_with_fixed_batch_runs_unbatched(tmp_path):
    function = tf.function(lambda images: tf.reshape(images, [4, 16]) @ KERNEL, autograph=False)
    concrete_function = function.get_concrete_function(tf.TensorSpec([4, 4, 4, 1]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete_function])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    model = open_test_model(tmp_path / "model.tflite", DATA)
    assert model.info.layout.is_unbatched
    assert_close(model.compute_class_scores(IMAGES), IMAGES.reshape(-1, 16) @ KERNEL, 0.02)
