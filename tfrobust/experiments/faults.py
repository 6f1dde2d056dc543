"""Fault injection for Nakajima's experiment.

The paper does not disclose its fault, so this module defines three. Each simulates a bug in a handwritten backward
pass and leaves the forward pass unchanged. Only the study uses them.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def _apply_relu_without_gradient_mask(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Returns relu(`inputs`), but propagates gradients through inactive neurons too."""
    return tf.stop_gradient(tf.nn.relu(inputs)) + (inputs - tf.stop_gradient(inputs))


def _apply_relu_with_summed_bias_gradient(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Returns relu(`inputs`), but sums the bias gradient of `layer` over the batch instead of averaging it."""
    bias = tf.convert_to_tensor(layer.bias)
    return tf.nn.relu(inputs + tf.cast(tf.shape(inputs)[0] - 1, inputs.dtype) * (bias - tf.stop_gradient(bias)))


def _apply_relu_with_half_frozen(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Returns relu(`inputs`), but stops the gradients of the second half of the units, as a short loop would."""
    unit_count = inputs.shape[-1]
    return tf.nn.relu(tf.where(tf.range(unit_count) < unit_count // 2, inputs, tf.stop_gradient(inputs)))


FAULTS: dict[str, Callable[[keras.Layer, tf.Tensor], tf.Tensor]] = {
    "no_relu_mask": _apply_relu_without_gradient_mask,
    "summed_bias": _apply_relu_with_summed_bias_gradient,
    "half_frozen": _apply_relu_with_half_frozen,
}


class FaultInjector(keras.callbacks.Callback):
    """Injects a fault into every ReLU layer of the training model. The model that `train` returns is unaffected.

    Args:
        fault: A key of `FAULTS`.
    """

    def __init__(self, fault: str) -> None:
        super().__init__()
        self._faulty_activation = FAULTS[fault]

    def on_train_begin(self, logs: Any = None) -> None:
        """Replaces each ReLU activation with the faulty one."""
        for layer in self.model.layers:
            if getattr(layer, "activation", None) is keras.activations.relu:
                layer.activation = functools.partial(self._faulty_activation, layer)
