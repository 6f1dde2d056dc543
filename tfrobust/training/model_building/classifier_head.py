"""Rebuilds the classifier head of a base model as configured, reusing its weights where they apply."""

import dataclasses
from typing import Any

import keras
import numpy as np
from scipy import special

from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import LAYER_FAMILIES
from tfrobust.core.errors import InputError
from tfrobust.core.heads import HEADS, UNIT_INPUT_NAME, get_head_layer_name
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.layers import VariationalLayer
from tfrobust.training.model_building.base_model import BaseModel
from tfrobust.training.model_building.cloning import clone_with_weights, copy_trainable_flags
from tfrobust.training.model_building.functional_graph import ClassifierHead, find_head, is_dense, to_functional
from tfrobust.training.model_building.networks import LayerFactory
from tfrobust.training.model_building.specification import ModelSpecification

_DROPOUT_LAYER_NAME = "tfrobust_dropout"
_FLOAT32_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 5e-2
_OUTPUT_ACTIVATIONS = {
    "linear": lambda logits: logits,
    "softmax": lambda logits: special.softmax(logits, axis=1),
    "sigmoid": special.expit,
    "log_softmax": lambda logits: special.log_softmax(logits, axis=1),
}


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Returns whether the arrays have equal shapes, and differ by at most `tolerance` times the largest magnitude."""
    if actual.shape != expected.shape:
        return False
    return np.abs(actual - expected).max() <= tolerance * np.abs(expected).max() + 1e-6


def _flatten_batch(batch: Any) -> np.ndarray:
    return np.asarray(batch, np.float32).reshape(len(batch), -1)


def _find_class_output(outputs: list[np.ndarray], base_model: BaseModel) -> tuple[int, str]:
    """Returns the index in `outputs` and the activation name of the output that matches `reference_scores`."""
    extra_logit_count = HEADS[base_model.info.head].extra_logit_count
    for tolerance in (_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE):
        for index, output in enumerate(outputs):
            scores = base_model.reference_scores[:, 1:] if output.shape[1] == 1 else base_model.reference_scores
            for activation_name, activation in _OUTPUT_ACTIVATIONS.items():
                if _is_close(output[:, : output.shape[1] - extra_logit_count], activation(scores), tolerance):
                    return index, activation_name
    raise InputError(
        "A clone of the model does not reproduce its outputs, so it cannot be trained. Check that the model is "
        "deterministic in inference, and that each custom layer's get_config returns all constructor arguments."
    )


def _get_kernel_and_bias(layer: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inference kernel of `layer` as a matrix `[D,units]`, and its bias, which is zero if it has none."""
    kernel = np.asarray(layer.compute_inference_kernel() if isinstance(layer, VariationalLayer) else layer.kernel)
    bias = np.asarray(layer.bias) if getattr(layer, "use_bias", False) else np.zeros(kernel.shape[-1], np.float32)
    return kernel.reshape(-1, kernel.shape[-1]), bias


def _pool_spatial_features(head: ClassifierHead) -> ClassifierHead:
    """Averages the input of a convolutional `head`: a 1×1 convolution commutes with global average pooling."""
    if len(head.features.shape) != 4:
        return head
    data_format = getattr(head.output_layer, "data_format", "channels_last")
    return dataclasses.replace(head, features=keras.layers.GlobalAveragePooling2D(data_format)(head.features))


def _is_exact_head(
    head: ClassifierHead, model: keras.Model, images: Any, activation_name: str, expected_outputs: np.ndarray
) -> bool:
    """Returns whether `head` and the activation alone reproduce the `expected_outputs` of `model` for `images`."""
    tensor = head.features
    for layer in head.hidden_layers:
        tensor = layer(tensor)
    features = _flatten_batch(
        images if tensor is model.inputs[0] else keras.Model(model.inputs[0], tensor)(images, training=False)
    )
    kernel, bias = _get_kernel_and_bias(head.output_layer)
    if features.shape[1] != len(kernel):
        return False
    outputs = _OUTPUT_ACTIVATIONS[activation_name](features @ kernel + bias)
    return _is_close(outputs, expected_outputs, _FLOAT32_TOLERANCE)


def _clone_as_logits_layer(layer: keras.Layer, head_name: str) -> keras.Layer:
    """Returns a copy of the dense `layer` with no activation, named for the head `head_name`."""
    clone = type(layer).from_config(
        layer.get_config() | {"name": get_head_layer_name(head_name), "activation": "linear"}
    )
    clone.build((None, layer.kernel.shape[0]))
    clone.set_weights(layer.get_weights())
    copy_trainable_flags(layer, clone)
    return clone


def _transfer_class_weights(source: keras.Layer, target: keras.Layer, base_model: BaseModel, head_name: str) -> None:
    """Initializes the output layer `target` from `source`, for each class that `base_model` already has."""
    source_weights = np.vstack(_get_kernel_and_bias(source))  # The bias is the last row.
    if source_weights.shape[1] == 1:
        source_weights = np.pad(source_weights, ((0, 0), (1, 0)))
    target_weights = np.vstack(_get_kernel_and_bias(target))
    if head_name == base_model.info.head and base_model.has_same_classes:
        target_weights = source_weights[:, -target.units :]
    elif target.units > 1:
        if base_model.info.head == "softmax":
            # Softmax is invariant to a common offset of its logits. Other heads and added classes are not.
            offset = source_weights[:, : base_model.info.class_count].mean(axis=1, keepdims=True)
            source_weights = source_weights - offset
        matched_classes = np.flatnonzero(base_model.output_indices >= 0)
        target_weights[:, matched_classes] += source_weights[:, base_model.output_indices[matched_classes]]
    target.kernel.assign(target_weights[:-1])
    if target.use_bias:
        target.bias.assign(target_weights[-1])


def _rebuild_head(
    head: ClassifierHead, config: TrainConfig, layer_factory: LayerFactory, logits_layer: keras.Layer
) -> tuple[list[keras.Layer], keras.KerasTensor]:
    """Returns the layers and logits of `head`, rebuilt with `config.layers`, `config.dropout` and `logits_layer`."""
    variational_class_name = LAYER_FAMILIES[config.layers].dense
    layers = []
    tensor = head.features
    for base_layer in head.hidden_layers:
        if config.dropout and base_layer.name == _DROPOUT_LAYER_NAME:
            continue
        layer = base_layer
        if variational_class_name and is_dense(base_layer):
            layer = layer_factory.create_weighted_layer(
                variational_class_name, None, base_layer.units, activation=base_layer.activation, name=base_layer.name
            )
            layer.build(tensor.shape)
            kernel, bias = _get_kernel_and_bias(base_layer)
            layer.kernel.assign(kernel)
            layer.bias.assign(bias)
        layers.append(layer)
        tensor = layer(tensor)
    if config.dropout:
        layers.append(layer_factory.create_dropout(_DROPOUT_LAYER_NAME))
        tensor = layers[-1](tensor)
    return [*layers, logits_layer], logits_layer(tensor)


def _get_input_name(base_model: BaseModel) -> str:
    """Returns the trained model's input name, which is `UNIT_INPUT_NAME` exactly if it takes pixels in [0, 1]."""
    normalization = dataclasses.replace(base_model.preprocessing, size=None, resize=None, fit=None)
    if normalization == Preprocessing(range=(0, 1)):
        return UNIT_INPUT_NAME
    return "tfrobust_images" if base_model.input_name == UNIT_INPUT_NAME else base_model.input_name


def adapt_base_model(base_model: BaseModel, config: TrainConfig, head_name: str, train_size: int) -> ModelSpecification:
    """Builds a copy of a base model with the configured head, classes, dense layer family and dropout.

    The copy has the same input. It has the same output activation if its head is unchanged, and returns logits
    otherwise.

    Args:
        base_model: The model to copy.
        config: The resolved configuration.
        head_name: Key of the trained model's head in `HEADS`.
        train_size: Number of training images, by which variational layers divide their KL terms.

    Raises:
        InputError: If a clone does not reproduce the model's outputs, or `config` changes a classifier head that
            cannot be located.
    """
    functional = to_functional(base_model.model, base_model.input_shape, _get_input_name(base_model))
    images = keras.ops.convert_to_tensor(base_model.layout.convert(base_model.reference_images, np))
    outputs = [_flatten_batch(output) for output in keras.tree.flatten(functional(images, training=False))]
    output_index, activation_name = _find_class_output(outputs, base_model)
    head = find_head(functional, functional.outputs[output_index])
    head = head and _pool_spatial_features(head)
    is_exact = head is not None and _is_exact_head(head, functional, images, activation_name, outputs[output_index])
    has_same_head = head_name == base_model.info.head
    is_unchanged = has_same_head and base_model.has_same_classes and config.layers == "plain" and not config.dropout
    if not is_exact and is_unchanged and not config.freeze and head_name in ("softmax", "sigmoid"):
        model = clone_with_weights(
            keras.Model(functional.inputs[0], functional.outputs[output_index], name=functional.name)
        )
        return ModelSpecification(
            model, base_model.preprocessing, output_activation=activation_name, layout=base_model.layout
        )
    if head is None or len(head.features.shape) != 2:
        raise InputError(
            "Cannot locate a single final dense layer in the model, so it can only be trained end to end, with its "
            "head and classes unchanged. Remove --freeze, --head, --layers and --dropout, or build the model with the "
            "Functional API."
        )

    layer_factory = LayerFactory(config, train_size)
    class_count = len(base_model.output_indices)
    has_single_logit = outputs[output_index].shape[1] == 1 and head_name == "softmax" and class_count == 2
    if is_exact and is_unchanged and is_dense(head.output_layer):
        logits_layer = _clone_as_logits_layer(head.output_layer, head_name)
        if not functional.trainable_weights:  # In a fully frozen model, the output layer is trained.
            logits_layer.trainable = True
    else:
        dense_widths = (layer.units for layer in reversed(head.hidden_layers) if is_dense(layer))
        feature_count = next(dense_widths, head.features.shape[-1])
        logit_count = 1 if has_single_logit else class_count
        logits_layer = layer_factory.create_logits_layer(head_name, logit_count, feature_count)
        if is_exact:
            _transfer_class_weights(head.output_layer, logits_layer, base_model, head_name)
    head_layers, scores = _rebuild_head(head, config, layer_factory, logits_layer)
    if has_same_head and activation_name != "linear":
        if activation_name == "sigmoid" and head_name == "softmax" and not has_single_logit:
            activation_name = "softmax"
        scores = keras.layers.Activation(activation_name, name=f"tfrobust_{activation_name}")(scores)
    model = clone_with_weights(keras.Model(functional.inputs[0], scores, name=functional.name))
    for layer in list_layers(model):
        if isinstance(layer, VariationalLayer):
            layer.train_size = train_size
    new_layer_names = [
        layer.name for layer in head_layers if isinstance(layer, VariationalLayer) and config.layers != "plain"
    ]
    if not (is_exact and has_same_head and base_model.is_above_chance):
        new_layer_names.append(logits_layer.name)
    return ModelSpecification(
        model,
        base_model.preprocessing,
        head_layer_names=tuple(layer.name for layer in head_layers),
        new_layer_names=tuple(dict.fromkeys(new_layer_names)),
        layout=base_model.layout,
    )
