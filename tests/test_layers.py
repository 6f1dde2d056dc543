"""Tests the variational layers against values derived from their formulas."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tests import kit
from tfrobust import layers, losses

# KL(N(0.5, ln²2) ‖ N(0, 1)), for a Flipout weight with kernel 0.5 and rho 0.
FLIPOUT_KL = 0.23173943


def build_layer(layer, input_shape, kernel, spread, bias=0.0):
    layer.build(input_shape)
    for variable, value in ((layer.kernel, kernel), (layer.spread, spread), (layer.bias, bias)):
        value = np.array(value, np.float32)
        variable.assign(np.broadcast_to(value.reshape(variable.shape) if value.ndim else value, variable.shape))
    return layer


def estimate_output_moments(layer, example):
    outputs = layer(np.repeat(np.array([example], np.float32), 200_000, axis=0), training=True).numpy().astype(float)
    return outputs.mean(0).ravel(), outputs.var(0).ravel()


def build_kl_only_model(train_size):
    """Returns a model with one constant Flipout weight, whose loss is only the KL term."""
    layer = build_layer(layers.FlipoutDense(1, train_size=train_size), (None, 1), 0.5, 0)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.0), lambda y_true, y_pred: 0 * y_pred)
    return model


@pytest.mark.parametrize(
    ("log_alpha", "expected"),
    [(-8, 4.6358995), (-3, 2.1155902), (0, 0.43123895), (3, 0.025420043), (8, 0.00016836935)],
)
def test_sparse_kl_divergence(log_alpha, expected):
    layer = build_layer(layers.SparseDense(1, train_size=1), (None, 1), 1, log_alpha)
    assert float(layer.compute_kl_divergence()) == pytest.approx(expected, rel=1e-5, abs=1e-7)


def test_sparse_dense_moments_and_pruning():
    layer = build_layer(layers.SparseDense(2, train_size=1, seed=0), (None, 2), [[0.5, -0.1], [0.001, 0]], -10)
    mean, variance = estimate_output_moments(layer, [1, 2])
    assert float(layer.compute_kl_divergence()) == pytest.approx(7.9814946, rel=1e-5)
    assert mean == pytest.approx([0.502, -0.1], abs=2e-4)
    assert variance == pytest.approx([2.6366736e-4, 4.5399884e-5], rel=0.02)
    assert layer(np.array([[1.0, 2]])).numpy()[0] == pytest.approx([0.5, -0.1])


def test_sparse_conv2d_moments_and_pruning():
    layer = layers.SparseConv2D(1, 2, train_size=1, seed=0)
    build_layer(layer, (None, 2, 2, 1), [[1, -1], [0.5, 0.1]], [[-2, -2], [0, 0]])
    image = [[[1.0], [2]], [[3], [4]]]
    mean, variance = estimate_output_moments(layer, image)
    assert float(layer.compute_kl_divergence()) == pytest.approx(3.2099097, rel=1e-5)
    assert mean == pytest.approx(0.9, abs=0.05)
    assert variance == pytest.approx(25.67666, rel=0.02)
    assert layer(np.array([image])).numpy().item() == pytest.approx(0.5)


def test_sparse_conv2d_variance_excludes_the_bias():
    layer = build_layer(layers.SparseConv2D(2, 3, train_size=1), (None, 5, 5, 1), 0.3, -2, bias=-1)
    with tf.GradientTape() as tape:
        outputs = layer(tf.zeros((2, 5, 5, 1)), training=True)
    assert outputs.numpy() == pytest.approx(-1, abs=1e-3)
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(outputs, layer.trainable_variables))


@pytest.mark.parametrize(("mean", "rho", "expected"), [(0, -3, 2.5255724), (0.5, 0, FLIPOUT_KL)])
def test_flipout_kl_divergence(mean, rho, expected):
    layer = build_layer(layers.FlipoutDense(1, train_size=1), (None, 1), mean, rho)
    assert float(layer.compute_kl_divergence()) == pytest.approx(expected, rel=1e-5)


def test_flipout_outputs_have_the_posterior_moments():
    layer = build_layer(layers.FlipoutDense(4000, train_size=1, seed=0), (None, 2), 0.5, 0)
    outputs = layer(np.tile([[1.0, 2]], (8, 1)), training=True).numpy()
    assert outputs.mean() == pytest.approx(1.5, abs=0.05)
    assert outputs.var() == pytest.approx(5 * np.log(2) ** 2, rel=0.06)
    assert not np.allclose(outputs[0], outputs[1])


@pytest.mark.parametrize("batch_size", [2, 50])
def test_kl_term_is_divided_by_train_size_at_any_batch_size(batch_size):
    model = build_kl_only_model(train_size=100)
    history = model.fit(np.ones((100, 1)), np.ones(100), batch_size=batch_size, verbose=0)
    assert history.history["loss"][0] == pytest.approx(FLIPOUT_KL / 100, rel=1e-4)


def test_annealing_changes_the_kl_weight_in_a_compiled_step():
    model = build_kl_only_model(train_size=1)
    history = model.fit(np.ones((4, 1)), np.ones(4), epochs=4, callbacks=[tfrobust.Annealing()], verbose=0)
    assert history.history["loss"] == pytest.approx(FLIPOUT_KL * np.array([0, 0.5, 1, 1]), rel=1e-4)


def test_layers_and_losses_work_with_keras_fit(tmp_path):
    images, labels = kit.load_digits("train", 3000)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.SparseConv2D(8, 5, strides=2, activation="relu", train_size=len(images), kl_weight=0.1),
            keras.layers.Flatten(),
            layers.FlipoutDense(10, train_size=len(images), kl_weight=0.01),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), losses.Evidential())
    model.fit(images, labels, epochs=3, callbacks=[tfrobust.Annealing()], verbose=0)
    model.save(tmp_path / "model.keras")
    in_memory_result = kit.check_model(model)
    saved_result = kit.check_model(tmp_path / "model.keras")
    assert saved_result["facts"]["head"] == "evidential"
    assert saved_result["facts"]["samples"] == 16
    assert kit.get_metric_values(saved_result)["accuracy"] > 0.85
    assert len(saved_result["facts"]["sparsity"]) == 1
    kit.assert_same_metrics(in_memory_result, saved_result)
