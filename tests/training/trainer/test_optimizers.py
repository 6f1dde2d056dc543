import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import layers, losses
from tfrobust.config.train import TrainConfig
from tfrobust.training.trainer.optimizers import (
    compile_model,
    compute_schedule_factor,
    get_peak_learning_rate,
    orthogonalize,
)


@pytest.mark.parametrize(
    ("step", "total_step_count", "expected"),
    [(0, 200, 0.1), (4, 200, 0.5), (9, 200, 1), (10, 200, 1), (105, 200, 0.5), (199, 200, 1 / 190), (0, 1, 1)],
)
def test_schedule_warms_up_and_decays_linearly(step, total_step_count, expected):
    assert float(compute_schedule_factor(step, total_step_count)) == pytest.approx(expected, rel=1e-4)


def orthogonalize_by_svd(kernel):
    """Maps each singular value s to 3.4445·s − 4.775·s³ + 2.0315·s⁵ four times, as the Newton-Schulz steps do."""
    u, singular_values, vh = np.linalg.svd(kernel.reshape(-1, kernel.shape[-1]), full_matrices=False)
    singular_values = singular_values / np.linalg.norm(singular_values)
    for _ in range(4):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    return (u * singular_values @ vh).reshape(kernel.shape)


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 2, 5)])
def test_orthogonalize_maps_singular_values_to_about_one(shape):
    kernel = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    actual = orthogonalize(tf.constant(kernel)).numpy()
    assert actual == pytest.approx(orthogonalize_by_svd(kernel), abs=1e-4)
    assert np.linalg.svd(actual.reshape(-1, shape[-1]), compute_uv=False) == pytest.approx(1, abs=0.35)


def compute_updates(model, config, gradients_by_step, new_layer_names=()):
    """Applies each list of `gradients_by_step`, and returns the total change of each trainable variable."""
    compile_model(model, losses.Softmax(), config, new_layer_names)
    variables = model.trainable_variables
    initial_values = [variable.numpy() for variable in variables]
    for gradients in gradients_by_step:
        model.optimizer.apply([tf.constant(gradient, tf.float32) for gradient in gradients], variables)
    return [variable.numpy() - initial for variable, initial in zip(variables, initial_values, strict=True)]


def test_muon_updates_hidden_convolutions_and_adam_the_first_at_a_third_of_the_rate():
    convolutions = [keras.layers.Conv2D(4, 3, use_bias=False) for _ in range(2)]
    model = keras.Sequential([keras.Input((5, 5, 1)), *convolutions])
    rng = np.random.default_rng(0)
    adam_gradient = rng.normal(size=(3, 3, 1, 4))
    gradient_1, gradient_2 = rng.normal(size=(2, 3, 3, 4, 4))
    adam_update, muon_update = compute_updates(
        model, TrainConfig(learning_rate=0.03), [[adam_gradient, gradient_1], [adam_gradient, gradient_2]]
    )
    assert adam_update == pytest.approx(-2 * 0.01 * np.sign(adam_gradient), abs=1e-5)
    direction_1 = orthogonalize_by_svd(1.9 * gradient_1)
    direction_2 = orthogonalize_by_svd(gradient_2 + 0.9 * (0.9 * gradient_1 + gradient_2))
    assert muon_update == pytest.approx(-5 * 0.03 * (direction_1 + direction_2), abs=1e-4)


def test_log_variances_and_new_layers_have_higher_rates_and_only_kernels_decay():
    new_layer = layers.SparseDense(1, train_size=9, name="new")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones"), new_layer])
    new_layer.kernel.assign([[0.0]])
    config = TrainConfig(model="base.keras", learning_rate=1e-3, weight_decay=0.5)
    gradients = [np.ones(variable.shape) for variable in model.trainable_variables]
    updates = [update.item() for update in compute_updates(model, config, [gradients], ["new"])]
    assert updates == pytest.approx([-1.5e-3, -1e-3, -3e-3, -21e-3, -3e-3], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "parameter_count", "expected"),
    [
        ({}, 10**8, 3e-3),
        ({"model": "base.keras"}, 10**4, 1e-3),
        ({"model": "base.keras"}, 10**8, 3.3e-5),
        ({"model": "base.keras", "freeze": True}, 10**8, 3e-3),
    ],
)
def test_fine_tuning_learning_rate_decreases_with_model_size(options, parameter_count, expected):
    assert get_peak_learning_rate(TrainConfig(**options), parameter_count) == pytest.approx(expected)
