"""Clones Keras models so that a clone shares no variable with its source."""

from typing import Any

import keras

from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.core.errors import InputError, as_input_error

_GET_CONFIG_HINT = "Implement get_config for each custom layer, which saving the model also requires."
_HALF_PRECISION_POLICIES = ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


def _collect_custom_objects(model: keras.Model) -> dict[str, Any]:
    """Returns the custom layer classes and activations of `model` by name. They need not be registered with Keras."""
    layers = list_layers(model)
    candidates: list[Any] = [*map(type, layers), *(getattr(layer, "activation", None) for layer in layers)]
    return {
        candidate.__name__: candidate
        for candidate in candidates
        if hasattr(candidate, "__name__") and not getattr(candidate, "__module__", "").startswith("keras.")
    }


def _clone_operation(operation: Any, clones_by_id: dict[int, Any]) -> Any:
    """Clones `operation` recursively in float32, without its weights. `clones_by_id` preserves layer sharing."""
    if id(operation) in clones_by_id:
        return clones_by_id[id(operation)]
    if isinstance(operation, keras.layers.Lambda):  # It has no weights, and serialization would drop its globals.
        return operation
    if type(operation).__name__ in ("Functional", "Sequential"):
        clone = keras.models.clone_model(operation, clone_function=lambda layer: _clone_operation(layer, clones_by_id))
    else:
        config = operation.get_config()
        is_half_precision = (
            isinstance(operation, keras.Layer) and operation.dtype_policy.name in _HALF_PRECISION_POLICIES
        )
        if is_half_precision and "dtype" in config:
            config["dtype"] = "float32"
        clone = type(operation).from_config(config)
    clones_by_id[id(operation)] = clone
    return clone


def copy_weights(source: keras.Model, target: keras.Model) -> None:
    """Copies the weights of `source` to `target`, which must have the same architecture."""
    target.set_weights(source.get_weights())
    for layer in list_layers(target):
        if isinstance(layer, keras.layers.Normalization):  # It caches tensors that are derived from its weights.
            layer.finalize_state()


def copy_trainable_flags(source: keras.Layer, target: keras.Layer) -> None:
    """Copies `trainable` from each sublayer and weight of `source` to `target`. A layer's config omits these flags."""
    layer_pairs = zip(list_layers(source), list_layers(target), strict=True)
    # Setting a layer's flag overwrites those of its sublayers, so containers come first.
    for source_layer, target_layer in sorted(layer_pairs, key=lambda pair: -len(list_layers(pair[0]))):
        target_layer.trainable = source_layer.trainable
    for source_weight, target_weight in zip(source.weights, target.weights, strict=True):
        target_weight.trainable = source_weight.trainable


def clone_with_weights(model: keras.Model) -> keras.Model:
    """Returns an uncompiled float32 clone of the Functional `model`, created in the current distribution scope.

    Raises:
        InputError: If a layer cannot be rebuilt from its config, or the clone shares variables with `model`.
    """
    with as_input_error("The model cannot be cloned for training", _GET_CONFIG_HINT):
        with keras.saving.custom_object_scope(_collect_custom_objects(model)):
            clone = _clone_operation(model, {})
        if set(map(id, clone.weights)) & set(map(id, model.weights)):
            raise InputError(
                f"A clone of the model shares its weights, so training would modify the model. {_GET_CONFIG_HINT}"
            )
        copy_weights(model, clone)
        copy_trainable_flags(model, clone)
    return clone
