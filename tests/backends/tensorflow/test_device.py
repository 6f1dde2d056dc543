"""Batch sizes and graphs on a GPU host. The device queries are mocked, except in the tests marked `gpu`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests import kit
from tests.backends.models import IMAGES, PHOTOS, assert_close, compute_gradient, open_test_model, save_function
from tests.mock_gpu import mock_gpu
from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.tensorflow import device
from tfrobust.backends.tensorflow.graph.frozen_graph import list_all_nodes
from tfrobust.backends.tensorflow.network import compile_batched

GIB = 2**30


@pytest.fixture(scope="module")
def resnet50_network():
    return open_test_model(keras.applications.ResNet50(weights=None), PHOTOS).network


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"name": None}, (16, 2)), ({"limit_bytes": 14 * GIB}, (32, 32)), ({"used_bytes": 14 * GIB}, (8, 2))],
)
def test_batch_sizes_follow_the_free_memory(resnet50_network, options, expected):
    with mock_gpu(**options):
        assert (resnet50_network.batch_size, resnet50_network.gradient_batch_size) == expected


def test_specified_batch_size_limits_both_passes(keras_model_path):
    network = open_test_model(keras_model_path, batch_size=5).network
    assert (network.batch_size, network.gradient_batch_size) == (5, 5)


def test_resource_exhausted_error_halves_the_batch():
    def allocate(images):
        # More than 4 images request an exabyte, which no allocator can provide.
        length = tf.where(tf.shape(images)[0] > 4, tf.constant(2**58), 1)
        return {"sum": tf.reduce_sum(images, (1, 2, 3)) + 0 * tf.reduce_sum(tf.random.uniform([length]))}

    run = compile_batched(allocate, resolve_layout((None, 28, 28, 1), None, 1), 8)
    assert_close(run(IMAGES)["sum"], IMAGES.sum(axis=(1, 2, 3)))


def test_memory_limit_is_read_from_the_session(monkeypatch):
    devices = [
        type("Device", (), {"device_type": device_type, "memory_limit_bytes": limit_bytes})
        for device_type, limit_bytes in [("CPU", GIB), ("GPU", 3 * GIB), ("GPU", 5 * GIB)]
    ]
    monkeypatch.setattr(tf.compat.v1.Session, "list_devices", lambda self: devices)
    assert device._read_gpu_memory_limit.__wrapped__() == 3 * GIB


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("layer_name", ["LSTM", "GRU"])
def test_recurrent_layers_run_on_a_cpu(library, layer_name):
    layers = library.layers
    recurrent_layers = [
        layers.Bidirectional(getattr(layers, layer_name)(3, return_sequences=True)),
        getattr(layers, layer_name)(4),
    ]
    model = library.Sequential([library.Input((28, 28)), *recurrent_layers, layers.Dense(3)])
    with mock_gpu():
        backend = open_test_model(model)
    assert not [node.op for node in list_all_nodes(backend.network.graph.read().definition) if "Cudnn" in node.op]
    assert_close(backend.forward(IMAGES)[0][0], model(IMAGES[..., 0]), 2e-3)


def test_tracing_restores_use_cudnn():
    layer = keras.layers.LSTM(4)
    open_test_model(keras.Sequential([keras.Input((28, 28)), layer, keras.layers.Dense(3)]))
    assert layer.use_cudnn == "auto"


def test_device_placement_in_a_loop_is_removed(tmp_path):
    def add_row(index, total, images):
        with tf.device("GPU:0"):
            return index + 1, total + images[:, index, 10:13, 0], images

    def sum_rows(images):
        return tf.while_loop(lambda index, *_: index < 28, add_row, (0, images[:, 0, :3, 0], images))[1]

    graph = open_test_model(save_function(tmp_path, sum_rows)).network.graph.read()
    assert {node.device for node in list_all_nodes(graph.definition)} == {""}


@pytest.mark.gpu
def test_gpu_has_a_name_and_free_memory():
    assert device.get_device_name().startswith("GPU (")
    initial_bytes = device.read_free_gpu_memory()
    tensor = tf.ones([2**26])
    assert initial_bytes - device.read_free_gpu_memory() == pytest.approx(4 * tensor.shape[0], rel=0.5)


@pytest.mark.gpu
def test_gpu_gets_larger_batches(resnet50_network):
    assert resnet50_network.gradient_batch_size > 2


@pytest.mark.gpu
def test_gpu_logits_and_gradients_have_float32_precision():
    model = kit.build_small_cnn(keras)
    noise = np.random.default_rng(0).random(IMAGES.shape, np.float32)  # Max pooling has no ties in noise.
    with tf.device("CPU"), tf.GradientTape() as tape:
        images = tf.constant(noise)
        tape.watch(images)
        log_probabilities = tf.math.log(model(images))
        margins = log_probabilities[:, 0] - log_probabilities[:, 1]
        expected_gradient = tape.gradient(margins, images)
    backend = open_test_model(model)
    assert_close(np.subtract(*backend.forward(noise)[0][0, :, :2].T), margins)
    assert_close(compute_gradient(backend, noise), expected_gradient)
