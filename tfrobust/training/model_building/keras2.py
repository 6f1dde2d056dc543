"""Converts a Keras 2 model to Keras 3 layers, which training and saving require."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.core.errors import InputError

_BASE_CONFIG_KEYS = ("name", "trainable")
# The TensorFlow ops that Keras 2 wraps as layers in `preprocess_input` and in the Keras Applications.
_OPERATIONS_BY_SYMBOL: dict[str, Callable[..., Any]] = {
    "__operators__.add": lambda x, y, **_: keras.ops.add(x, _convert_operand(y)),
    "math.add": lambda x, y, **_: keras.ops.add(x, _convert_operand(y)),
    "math.subtract": lambda x, y, **_: keras.ops.subtract(x, _convert_operand(y)),
    "math.multiply": lambda x, y, **_: keras.ops.multiply(x, _convert_operand(y)),
    "math.truediv": lambda x, y, **_: keras.ops.divide(x, _convert_operand(y)),
    "nn.bias_add": lambda value, bias, **_: keras.ops.add(value, _convert_operand(bias)),
    "__operators__.getitem": lambda tensor, slice_spec, **_: tensor[_convert_slice_spec(slice_spec)],
}


def _convert_operand(value: Any) -> Any:
    return np.array(value, np.float32) if isinstance(value, list | tuple) else value


def _convert_slice_spec(slice_spec: Any) -> tuple[Any, ...]:
    """Returns the index tuple of `slice_spec`, in which Keras 2 stores each slice as a dictionary."""
    indices = slice_spec if isinstance(slice_spec, tuple | list) else [slice_spec]
    return tuple(
        slice(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else index for index in indices
    )


def _convert_layer(keras2_layer: Any) -> Any:
    """Returns the Keras 3 layer or operation that is equivalent to `keras2_layer`, without its weights."""
    layer_class = getattr(keras.layers, type(keras2_layer).__name__, None)
    if getattr(keras2_layer, "symbol", None) in _OPERATIONS_BY_SYMBOL:
        return _OPERATIONS_BY_SYMBOL[keras2_layer.symbol]
    if layer_class is None or not type(keras2_layer).__module__.startswith("tf_keras."):
        raise InputError(
            f"Layer {keras2_layer.name} ({type(keras2_layer).__name__}) is a Keras 2 layer with no equivalent in "
            "Keras 3, which training requires. Build the model with Keras 3, load its weights, and save it as .keras."
        )
    supported_keys = {*inspect.signature(layer_class.__init__).parameters, *_BASE_CONFIG_KEYS}
    config = {
        key: value
        for key, value in keras2_layer.get_config().items()
        if key in supported_keys and "initializer" not in key
    }
    if layer_class is keras.layers.BatchNormalization:
        config["axis"] = int(np.squeeze(config["axis"]))
    if layer_class is keras.layers.Lambda:
        return layer_class(keras2_layer.function, arguments=keras2_layer.arguments, name=keras2_layer.name)
    return layer_class.from_config(config)


class _GraphConverter:
    """Replays Keras 2 graphs on Keras 3 tensors. Each layer is converted once, which preserves layer sharing."""

    def __init__(self) -> None:
        self._layers_by_keras2_id: dict[int, Any] = {}

    def call_layer(self, keras2_layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls the Keras 3 equivalent of `keras2_layer`, which gets its weights on the first call."""
        layer_id = id(keras2_layer)
        if layer_id in self._layers_by_keras2_id:
            return self._layers_by_keras2_id[layer_id](*args, **kwargs)
        if hasattr(keras2_layer, "layers"):
            inputs = keras.tree.map_structure(lambda tensor: keras.Input(tensor.shape[1:]), args[0])
            layer = keras.Model(inputs, self.call_model(keras2_layer, inputs), name=keras2_layer.name)
            self._layers_by_keras2_id[layer_id] = layer
            return layer(*args, **kwargs)
        layer = _convert_layer(keras2_layer)
        self._layers_by_keras2_id[layer_id] = layer
        outputs = layer(*args, **kwargs)
        if keras2_layer.weights:
            layer.set_weights(keras2_layer.get_weights())
        return outputs

    def freeze_untrainable_layers(self, keras2_model: Any) -> None:
        """Freezes the layers that `keras2_model` does not train. There, a frozen container overrides its layers."""
        trainable_ids = set(map(id, keras2_model.trainable_weights))
        for keras2_layer in list_layers(keras2_model):
            is_frozen = keras2_layer.weights and trainable_ids.isdisjoint(map(id, keras2_layer.weights))
            if is_frozen and id(keras2_layer) in self._layers_by_keras2_id:
                self._layers_by_keras2_id[id(keras2_layer)].trainable = False

    def call_model(self, keras2_model: Any, inputs: Any) -> Any:
        """Calls the layers of `keras2_model` on the Keras 3 `inputs` in topological order, and returns the outputs."""
        if type(keras2_model).__name__ == "Sequential":
            for layer in keras2_model.layers:
                inputs = inputs if type(layer).__name__ == "InputLayer" else self.call_layer(layer, inputs)
            return inputs
        tensors_by_keras2_id = dict(zip(map(id, keras2_model.inputs), keras.tree.flatten(inputs), strict=True))

        def convert_argument(value: Any) -> Any:
            if id(value) in tensors_by_keras2_id:
                return tensors_by_keras2_id[id(value)]
            return value.numpy() if hasattr(value, "numpy") else value

        def is_ready(node: Any) -> bool:
            return all(id(tensor) in tensors_by_keras2_id for tensor in node.keras_inputs)

        pending_nodes = [node for layer in keras2_model.layers for node in layer.inbound_nodes if node.keras_inputs]
        while node := next(filter(is_ready, pending_nodes), None):
            pending_nodes.remove(node)
            args, kwargs = tf.nest.map_structure(convert_argument, (node.call_args, node.call_kwargs))
            outputs = keras.tree.flatten(self.call_layer(node.layer, *args, **kwargs))
            tensors_by_keras2_id.update(zip(map(id, tf.nest.flatten(node.outputs)), outputs, strict=True))
        outputs = [tensors_by_keras2_id[id(tensor)] for tensor in keras2_model.outputs]
        return outputs[0] if len(outputs) == 1 else outputs


def convert_keras2_model(keras2_model: Any, images: keras.KerasTensor) -> Any:
    """Returns the outputs for `images` of new Keras 3 layers that replicate a Sequential or Functional `keras2_model`.

    Raises:
        InputError: If a layer has no Keras 3 equivalent.
    """
    converter = _GraphConverter()
    outputs = converter.call_model(keras2_model, images)
    converter.freeze_untrainable_layers(keras2_model)
    return outputs
