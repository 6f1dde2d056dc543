"""Exports made on a GPU host. The device queries are mocked where the host has no GPU."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests import kit
from tests.mock_gpu import mock_gpu
from tfrobust.backends.served_model import open_export

LABELS = np.arange(400) % 2
IMAGES = np.float32(np.random.default_rng(0).random((400, 8, 8, 3)) * 0.4 + 0.6 * LABELS[:, None, None, None])
SERVER_CODE = """
import sys, tensorflow as tf
for path in sys.argv[1:]:
    served = tf.saved_model.load(path)
    images = tf.stack([tf.fill([8, 8, 3], 0.2), tf.fill([8, 8, 3], 0.8)])
    print(*served.signatures["serving_default"](images=images)["label"].numpy())
"""


def build_brightness_model(input_shape, *layers):
    """Returns a model that separates the dark from the bright `IMAGES`, with `layers` as its feature extractor."""
    keras.utils.set_random_seed(0)
    extractor = keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Flatten()])
    model = keras.Sequential([keras.Input(input_shape), extractor, keras.layers.Dense(2)])
    dark, bright = extractor(np.stack([np.full(input_shape, 0.2), np.full(input_shape, 0.8)])).numpy()
    weights = 10 * (bright - dark) / np.square(bright - dark).sum()
    model.layers[-1].set_weights([np.stack([0 * weights, weights], 1), np.array([0, -weights @ (dark + bright) / 2])])
    return model


def build_recurrent_model(layer_class):
    return build_brightness_model((8, 8, 3), keras.layers.Reshape((8, 24)), layer_class(4))


def export_model(model, directory, **options):
    tfrobust.export(model, (IMAGES, LABELS), directory, input_range=(0, 1), max_error=0.1, quiet=True, **options)
    return directory


@pytest.fixture(scope="module")
def linear_export(tmp_path_factory):
    return export_model(build_brightness_model((8, 8, 3)), tmp_path_factory.mktemp("linear"))


def test_export_from_a_gpu_host_runs_on_a_plain_cpu(tmp_path):
    models = {
        "channels_first": build_brightness_model((3, 8, 8), keras.layers.Conv2D(2, 3, data_format="channels_first")),
        "lstm": build_recurrent_model(keras.layers.LSTM),
        "gru": build_recurrent_model(keras.layers.GRU),
    }
    with mock_gpu():
        paths = [export_model(model, tmp_path / name) for name, model in models.items()]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1"}
    assert kit.run_python(SERVER_CODE, *paths, env=environment).splitlines() == ["0 1"] * 3


def test_saved_model_with_cudnn_operations_is_not_exported(tmp_path):
    model = build_recurrent_model(keras.layers.LSTM)
    with mock_gpu():
        model.export(str(tmp_path / "saved"), verbose=False)
    with pytest.raises(tfrobust.InputError, match="use_cudnn=False"):
        export_model(tmp_path / "saved", tmp_path / "export")


def record_batches(monkeypatch):
    """Returns a list that receives the size of each image batch, and whether TensorFloat-32 was enabled for it."""
    batches = []
    create_constant = tf.constant

    def record_constant(value, *arguments, **options):
        if isinstance(value, np.ndarray) and value.shape[1:] == IMAGES.shape[1:]:
            batches.append((len(value), tf.config.experimental.tensor_float_32_execution_enabled()))
        return create_constant(value, *arguments, **options)

    monkeypatch.setattr(tf, "constant", record_constant)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    return batches


@pytest.mark.parametrize("command", ["check", "monitor"])
def test_export_runs_without_tf32_at_the_specified_batch_size(linear_export, monkeypatch, command):
    batches = record_batches(monkeypatch)
    options = {"checks": "served"} if command == "check" else {}
    getattr(tfrobust, command)(linear_export, (IMAGES, LABELS), batch_size=50, quiet=True, **options)
    batch_sizes, tf32_states = zip(*batches, strict=True)
    assert max(batch_sizes) == 50
    assert set(tf32_states) == {False}
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.gpu
def test_gpu_serves_float32_logits(linear_export):
    kernel, bias = build_brightness_model((8, 8, 3)).get_weights()
    expected = IMAGES.reshape(len(IMAGES), -1).astype(float) @ kernel + bias
    np.testing.assert_allclose(open_export(linear_export).decide(IMAGES)["logits"], expected, atol=2e-5)
