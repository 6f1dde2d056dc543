"""Preprocessing embedded in a model: in its input's name or dtype, a keras-hub preprocessor, or a Resizing layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.private_api import get_builtin_class_names, is_keras
from tfrobust.backends.tensorflow.tracing import ModelInterface
from tfrobust.core.errors import InputError
from tfrobust.core.heads import UNIT_INPUT_NAME
from tfrobust.core.preprocessing import RESIZE_METHODS, Preprocessing

_UINT8_RANGE = (0.0, 255.0)
_METHOD_BY_INTERPOLATION = {name: name for name in RESIZE_METHODS} | {"lanczos3": "lanczos"}
# These layers commute with resizing. Augmentation layers are inactive in inference.
_COMMUTING_LAYERS = {"InputLayer", "Identity", "Rescaling", "Normalization", "RandomFlip", "RandomRotation"}
_COMMUTING_LAYERS |= {"RandomZoom", "RandomTranslation", "RandomContrast", "RandomBrightness"}


def get_embedded_preprocessing(
    model: Any, interface: ModelInterface, user_preprocessing: Preprocessing
) -> Preprocessing:
    """Returns the preprocessing that is embedded in `model`.

    Args:
        model: A Keras model or a loaded SavedModel.
        interface: The interface of `model`.
        user_preprocessing: The user-specified preprocessing. It may replace a step that cannot be reproduced.

    Raises:
        InputError: If a keras-hub preprocessor has a step that is neither reproducible nor replaced.
    """
    if is_keras(preprocessor := getattr(model, "preprocessor", None)) and hasattr(preprocessor, "image_converter"):
        return _convert_hub_preprocessor(preprocessor, user_preprocessing)
    if interface.encoding:
        return interface.encoding.preprocessing
    pixel_range = None
    if interface.input_name == UNIT_INPUT_NAME:
        pixel_range = (0.0, 1.0)
    elif interface.dtype == tf.uint8:
        pixel_range = _UINT8_RANGE
    is_dynamic = interface.declared_shape is None or None in interface.declared_shape[1:]
    resizing = _find_leading_resizing(model) if is_dynamic else None
    return Preprocessing(range=pixel_range).with_defaults(resizing or Preprocessing())


def infer_data_format(model: Any, interface: ModelInterface) -> str | None:
    """Returns the data format of the first spatial layer of `model`, or channels_last for a fully dynamic input."""
    for layer in _iterate_layers(model) if _is_graph_model(model) else ():
        class_names = get_builtin_class_names(layer)
        if any(keyword in name for name in class_names for keyword in ("Conv", "Pooling", "Padding", "Resizing")):
            return getattr(layer, "data_format", None)
        if not class_names & _COMMUTING_LAYERS:
            break
    return None if interface.declared_shape and any(interface.declared_shape[1:]) else "channels_last"


def _get_fit_mode(layer: Any) -> str:
    if layer.crop_to_aspect_ratio:
        return "crop"
    return "pad" if getattr(layer, "pad_to_aspect_ratio", False) else "stretch"


def _convert_resizing_layer(layer: Any) -> Preprocessing | None:
    """Returns the preprocessing equivalent to the Resizing layer `layer`, or None if it cannot be reproduced."""
    has_nonzero_padding = _get_fit_mode(layer) == "pad" and layer.fill_value
    if layer.interpolation not in _METHOD_BY_INTERPOLATION or getattr(layer, "antialias", False) or has_nonzero_padding:
        return None
    return Preprocessing(
        size=(layer.height, layer.width), resize=_METHOD_BY_INTERPOLATION[layer.interpolation], fit=_get_fit_mode(layer)
    )


def _is_graph_model(layer: Any) -> bool:
    return bool({"Sequential", "Functional"} & get_builtin_class_names(layer))


def _iterate_layers(model: Any) -> Iterator[Any]:
    """Yields the layers of the Sequential or Functional `model` in execution order, including nested ones."""
    for layer in model.layers:
        yield from _iterate_layers(layer) if _is_graph_model(layer) else [layer]


def _find_leading_resizing(model: Any) -> Preprocessing | None:
    """Returns the preprocessing of a leading Resizing layer of `model`. The layer is a no-op on images resized so."""
    has_offset = False
    for layer in _iterate_layers(model) if _is_graph_model(model) else ():
        class_names = get_builtin_class_names(layer)
        if "Resizing" in class_names:
            resizing = _convert_resizing_layer(layer)
            # After an offset, the layer's zero padding does not correspond to a pixel value of zero.
            return None if resizing and resizing.fit == "pad" and has_offset else resizing
        if not class_names & _COMMUTING_LAYERS:
            break
        has_offset = has_offset or "Normalization" in class_names or bool(np.any(getattr(layer, "offset", 0)))
    return None


def _convert_hub_preprocessor(preprocessor: Any, user_preprocessing: Preprocessing) -> Preprocessing:
    """Converts a keras-hub `preprocessor`, which resizes pixels x in [0, 255] and outputs x·scale + offset."""
    converter = preprocessor.image_converter
    if converter is None:
        return Preprocessing()
    for component, base_class_name in ((preprocessor, "ImageClassifierPreprocessor"), (converter, "ImageConverter")):
        if _has_custom_call(component, base_class_name) and not user_preprocessing.range:
            raise InputError(
                f"The model's {type(component).__name__} has custom preprocessing, which tfrobust cannot reproduce. "
                "Pass the model's predict method as a function, or specify --input_range=MIN:MAX and --image_size=SIZE."
            )
    layer = converter.resizing
    resizing = _convert_resizing_layer(layer) if converter.image_size else Preprocessing()
    if resizing is None and not user_preprocessing.resize:
        raise InputError(
            f"The model's preprocessor resizes with {layer.interpolation}"
            f"{' and antialiasing' if layer.antialias else ''}, which tfrobust cannot reproduce. "
            "Pass a supported method, such as --resize=area, or resize the images beforehand."
        )
    if resizing is None:
        resizing = Preprocessing(size=(layer.height, layer.width), fit=_get_fit_mode(layer))
    if converter.scale is None and converter.offset is None:
        return Preprocessing(range=_UINT8_RANGE).with_defaults(resizing)
    scale = np.ravel(1.0 if converter.scale is None else converter.scale)
    offset = np.ravel(0.0 if converter.offset is None else converter.offset)
    mean = tuple((0 - offset / scale).tolist())
    std = tuple((1 / scale).tolist())
    return Preprocessing(range=_UINT8_RANGE, mean=mean, std=std).with_defaults(resizing)


def _has_custom_call(layer: Any, base_class_name: str) -> bool:
    """Returns whether the class of `layer` overrides the computation of the keras-hub class `base_class_name`."""
    for cls in type(layer).__mro__:
        if cls.__name__ == base_class_name:
            return False
        if {"call", "_call_python"} & vars(cls).keys():
            return True
    return True
