"""Converts any Keras model to a Functional graph, and locates its classifier head through nested containers."""

import contextlib
import dataclasses
import inspect
from typing import Any

import keras

from tfrobust.backends.tensorflow.private_api import get_producer, list_layers
from tfrobust.core.preprocessing import Shape
from tfrobust.training.model_building.cloning import clone_with_weights
from tfrobust.training.model_building.keras2 import convert_keras2_model

# The layer types that a classifier head may have between its dense layers.
_INTERMEDIATE_LAYER_TYPES = (
    keras.layers.Activation,
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.ELU,
    keras.layers.LayerNormalization,
    keras.layers.LeakyReLU,
    keras.layers.PReLU,
    keras.layers.ReLU,
)


def _inline_container(container: Any, inputs: Any) -> Any:
    """Calls the sublayers of `container` on the symbolic `inputs`. Returns None if its `call` cannot be traced so."""
    if isinstance(container, keras.Sequential):
        for layer in container.layers:
            inputs = layer(inputs)
        return inputs
    if isinstance(container, keras.Function):
        outputs = keras.Function(container.inputs, container.outputs).call(keras.tree.flatten(inputs))
        return outputs[0] if len(outputs) == 1 else outputs
    kwargs = {"training": None} if "training" in inspect.signature(container.call).parameters else {}
    with contextlib.suppress(Exception):  # TensorFlow ops reject symbolic tensors with various exception types.
        outputs = container.call(inputs, **kwargs)
        operations = keras.Function(inputs, outputs).operations
        traced_weight_ids = {id(weight) for operation in operations for weight in getattr(operation, "weights", ())}
        if traced_weight_ids >= set(map(id, container.weights)):
            return outputs
    return None


def to_functional(model: Any, input_shape: tuple[int | None, ...] | Shape, input_name: str) -> keras.Model:
    """Returns a Functional Keras 3 copy of `model`, with one float32 input of `input_shape` named `input_name`.

    A subclassed model that cannot be inlined becomes a single layer of the copy.
    """
    images = keras.Input(input_shape, name=input_name)
    if not isinstance(model, keras.Layer):
        return keras.Model(images, convert_keras2_model(model, images), name=model.name)
    outputs = _inline_container(model, images)
    outputs = keras.tree.flatten(model(images) if outputs is None else outputs)
    return clone_with_weights(keras.Model(images, outputs, name=model.name))


@dataclasses.dataclass(frozen=True)
class ClassifierHead:
    """The final dense layers of a classifier.

    Attributes:
        features: The input of the head.
        hidden_layers: The dense layers before `output_layer`, with their activation, normalization and dropout layers.
        output_layer: The last layer with a kernel: a dense layer, or a convolution that acts as one.
    """

    features: keras.KerasTensor
    hidden_layers: list[keras.Layer]
    output_layer: keras.Layer


def is_dense(layer: Any) -> bool:
    """Returns whether `layer` is a built dense layer, standard or variational."""
    return hasattr(layer, "units") and len(getattr(getattr(layer, "kernel", None), "shape", ())) == 2


def _get_producer_and_input(tensor: keras.KerasTensor) -> tuple[Any, keras.KerasTensor | None]:
    """Returns the operation that produced `tensor`, and its input tensor, or None unless it has exactly one."""
    operation, args, kwargs = get_producer(tensor)
    inputs = [value for value in keras.tree.flatten([args, kwargs]) if isinstance(value, keras.KerasTensor)]
    return operation, inputs[0] if len(inputs) == 1 else None


def find_head(model: keras.Model, output: keras.KerasTensor) -> ClassifierHead | None:
    """Finds the classifier head by traversing `model` backward from `output`, inlining containers on the path.

    Returns:
        The head, or None if branches merge after the last kernel or a container with a kernel cannot be inlined.
    """
    used_names = {operation.name for operation in model.operations}
    tensor = output
    while True:
        operation, input_tensor = _get_producer_and_input(tensor)
        if input_tensor is None:
            return None
        if hasattr(operation, "kernel"):
            break
        if any(hasattr(layer, "kernel") for layer in list_layers(operation)):
            for layer in list_layers(operation)[1:]:
                if layer.name in used_names:
                    layer.name = f"{operation.name}_{layer.name}"
                used_names.add(layer.name)
            input_tensor = _inline_container(operation, input_tensor)
            if not isinstance(input_tensor, keras.KerasTensor):
                return None
        tensor = input_tensor
    head = ClassifierHead(input_tensor, [], operation)
    hidden_layers: list[keras.Layer] = []
    while len(input_tensor.shape) == 2:
        layer, input_tensor = _get_producer_and_input(input_tensor)
        if input_tensor is None or not (is_dense(layer) or isinstance(layer, _INTERMEDIATE_LAYER_TYPES)):
            break
        hidden_layers = [layer, *hidden_layers]
        is_adjacent_to_head = len(hidden_layers) == len(head.hidden_layers) + 1
        if is_dense(layer) or (isinstance(layer, keras.layers.Dropout) and is_adjacent_to_head):
            head = ClassifierHead(input_tensor, hidden_layers, operation)
    return head
