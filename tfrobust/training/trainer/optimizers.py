"""Optimizers, their default learning rates, and the learning rate schedule."""

import math
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from tfrobust.backends.tensorflow.private_api import get_momentum, get_variable_key, list_layers
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import PEAK_LEARNING_RATES
from tfrobust.layers import SparseLayer, VariationalLayer

_WARMUP_FRACTION = 0.05
# Log variances must change by about 10 in a short run, for which the kernels' learning rate is too low.
_LOG_VARIANCE_MULTIPLIER = 7.0
_MAX_NEW_LAYER_MULTIPLIER = 30.0
# Adversarial robustness requires large weights, which Muon's default learning rate reaches only late in a run.
_PGD_MUON_LEARNING_RATE = 0.01
_ADAM_BETA_2 = 0.99
_MUON_MOMENTUM = 0.9
_MUON_MULTIPLIER = 5
_NEWTON_SCHULZ_STEP_COUNT = 4


def compute_schedule_factor(step: Any, total_step_count: int) -> tf.Tensor:
    """Returns the learning rate at `step` relative to its peak: a linear warmup over 5% of the run, then linear decay.

    >>> [round(float(compute_schedule_factor(step, 200)), 2) for step in (0, 9, 105)]
    [0.1, 1.0, 0.5]
    """
    step = tf.cast(step, tf.float32)
    warmup_factor = (step + 1) / max(1.0, _WARMUP_FRACTION * total_step_count)
    decay_factor = (1 - step / total_step_count) / (1 - _WARMUP_FRACTION)
    return tf.minimum(warmup_factor, decay_factor)


def get_peak_learning_rate(config: TrainConfig, parameter_count: int) -> float:
    """Returns `config.learning_rate`, or the default for a model with `parameter_count` parameters.

    Fine-tuning scales the default by min(1/3, 110/√`parameter_count`). With Adam that gives 0.001 for a small CNN,
    0.0001 for ResNet-18 and 0.00004 for ViT-B.
    """
    default_rate = PEAK_LEARNING_RATES[str(config.optimizer)]
    if (config.adversarial_steps or 0) > 1 and config.optimizer == "muon" and config.network not in (None, "mlp"):
        default_rate = _PGD_MUON_LEARNING_RATE
    if config.model is not None and not config.freeze:
        default_rate *= min(1 / 3, 110 / math.sqrt(parameter_count))
    return config.learning_rate or default_rate


def orthogonalize(kernel: tf.Tensor) -> tf.Tensor:
    """Maps the singular values of `kernel` to about 1 by Newton-Schulz iteration (Jordan et al. 2024).

    `kernel` is treated as a matrix X with a column for each output channel, scaled to unit Frobenius norm. Each step
    computes X ← 3.4445·X − 4.775·X(XᵀX) + 2.0315·X(XᵀX)².
    """
    matrix = tf.reshape(kernel, [-1, kernel.shape[-1]])
    matrix /= tf.norm(matrix) + 1e-7
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = 3.4445 * matrix + matrix @ (2.0315 * gram @ gram - 4.775 * gram)
    return tf.reshape(matrix, kernel.shape)


class _AdamWithMuon(keras.optimizers.Adam):
    """Adam with per-variable learning rates, and Muon updates for selected kernels.

    Args:
        multipliers: Pairs of a trainable variable and the multiplier of its Adam learning rate.
        muon_variables: The kernels that are updated with orthogonalized Nesterov momentum instead.
        **kwargs: Arguments of `keras.optimizers.Adam`.
    """

    def __init__(self, multipliers: list[tuple[Any, float]], muon_variables: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._multipliers = {get_variable_key(self, variable): multiplier for variable, multiplier in multipliers}
        self._muon_keys = {get_variable_key(self, variable) for variable in muon_variables}

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        key = get_variable_key(self, variable)
        if key in self._muon_keys:
            momentum = get_momentum(self, variable)
            updated_momentum = _MUON_MOMENTUM * momentum + gradient
            self.assign(momentum, updated_momentum)
            direction = orthogonalize(gradient + _MUON_MOMENTUM * updated_momentum)
            self.assign_sub(variable, _MUON_MULTIPLIER * learning_rate * direction)
        else:
            super().update_step(gradient, variable, self._multipliers[key] * learning_rate)


def _create_adam(
    config: TrainConfig, model: keras.Model, new_layer_names: Collection[str], options: dict[str, Any]
) -> _AdamWithMuon:
    """Creates the optimizer of `--optimizer=adam` or `muon`. Muon updates the convolutions after the first layer."""
    weight_indices = {id(variable): index for index, variable in enumerate(model.weights)}
    layers = [layer for layer in list_layers(model) if hasattr(layer, "kernel") and id(layer.kernel) in weight_indices]
    layers.sort(key=lambda layer: weight_indices[id(layer.kernel)])
    convolutions = [layer for layer in layers[1:] if len(layer.kernel.shape) == 4 and hasattr(layer, "filters")]
    muon_variables = [layer.kernel for layer in convolutions if config.optimizer == "muon" and layer.trainable]
    # Muon's updates are larger than Adam's, and the output layer tracks them best at a lower learning rate.
    multipliers = {id(variable): 1 / 3 if muon_variables else 1.0 for variable in model.trainable_variables}
    multipliers |= {id(layer.spread): _LOG_VARIANCE_MULTIPLIER for layer in layers if isinstance(layer, SparseLayer)}
    if not config.freeze:  # In fine-tuning, new layers get about the learning rate of a new network.
        rate_ratio = PEAK_LEARNING_RATES["adam"] / options["learning_rate"]
        for name in new_layer_names:
            for variable in model.get_layer(name).trainable_variables:
                multipliers[id(variable)] *= min(max(rate_ratio, 1), _MAX_NEW_LAYER_MULTIPLIER)
    variable_multipliers = [(variable, multipliers[id(variable)]) for variable in model.trainable_variables]
    return _AdamWithMuon(variable_multipliers, muon_variables, **options)


def compile_model(
    model: keras.Model, loss: keras.losses.Loss, config: TrainConfig, new_layer_names: Collection[str] = ()
) -> None:
    """Compiles a model with a built optimizer, whose `learning_rate` is the peak learning rate.

    The compile config names a standard Keras optimizer with the same variables, so a model that a callback saves
    loads without tfrobust's optimizer class.

    Args:
        model: The model to compile.
        loss: The training loss.
        config: The resolved configuration.
        new_layer_names: The untrained layers of a fine-tuned model, which get a higher learning rate.
    """
    learning_rate = get_peak_learning_rate(config, model.count_params())
    options: dict[str, Any] = {"learning_rate": learning_rate, "weight_decay": config.weight_decay or None}
    if config.optimizer == "sgd":
        serialized_optimizer = keras.optimizers.SGD(momentum=0.9, **options)
        optimizer = serialized_optimizer
    else:
        options |= {"beta_2": _ADAM_BETA_2, "name": "adam"}
        serialized_optimizer = keras.optimizers.Adam(**options)
        optimizer = _create_adam(config, model, new_layer_names, options)
    scale_variables = [layer.spread for layer in list_layers(model) if isinstance(layer, VariationalLayer)]
    optimizer.exclude_from_weight_decay(scale_variables, ["bias", "gamma", "beta"])
    optimizer.build(model.trainable_variables)
    model.compile(serialized_optimizer, loss, jit_compile=False)
    model.optimizer = optimizer
