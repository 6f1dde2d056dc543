"""Opens a Keras model or a SavedModel, from a file or from memory, as a `TensorFlowModel`."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.model_files import attach_export_record, get_size_on_disk
from tfrobust.backends.tensorflow.embedded_preprocessing import get_embedded_preprocessing, infer_data_format
from tfrobust.backends.tensorflow.loading.loader import LoadedModel, load_tensorflow_model
from tfrobust.backends.tensorflow.model import TensorFlowModel
from tfrobust.backends.tensorflow.network_builder import NetworkBuilder
from tfrobust.backends.tensorflow.private_api import is_keras, list_layers
from tfrobust.backends.tensorflow.tracing import get_interface
from tfrobust.core.errors import as_input_error
from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.layers import SparseLayer


def open_tensorflow_model(spec: ModelSpec, data: DataInfo) -> TensorFlowModel:
    """Loads and freezes the model of `spec`, and reads its stored and embedded metadata.

    Args:
        spec: The model's source and the user's options.
        data: The image shape and sample images of the data set.

    Raises:
        InputError: If the model cannot be loaded safely, or is not an image classifier.
    """
    loaded = load_tensorflow_model(spec.source, spec.imports, spec.trust_model)
    model = loaded.model
    training = loaded.training
    export = loaded.export
    with as_input_error("The model's graph cannot be read"):
        interface = get_interface(model)
        embedded = export.preprocessing if export else get_embedded_preprocessing(model, interface, spec.preprocessing)
        if training:
            embedded = training.preprocessing.with_defaults(embedded)
        preprocessing = spec.preprocessing.with_defaults(embedded)
        data_format = "channels_last" if export or interface.encoding else spec.data_format or embedded.data_format
        default_format = "channels_last" if training else infer_data_format(model, interface)
        size = preprocessing.size or data.size
        layout = resolve_layout(interface.image_shape, size, data.channel_count, data_format, default_format)
        head = export.head if export else spec.head or loaded.loss_head or get_loss_head(model)
        resolved_spec = dataclasses.replace(spec, preprocessing=preprocessing, head=head)
        network, info, _ = NetworkBuilder(model, interface, layout, resolved_spec, data, export).build()
    info = dataclasses.replace(
        info,
        preprocessing=embedded,
        class_names=tuple(training.class_names) if training else (),
        size_bytes=_measure_deployed_size(loaded, info),
        training=training,
        facts=_describe_model(model),
        notes=(*loaded.notes, *info.notes),
    )
    return TensorFlowModel(network, attach_export_record(info, export) if export else info)


def get_loss_head(model: Any) -> str | None:
    """Returns the head implied by the tfrobust loss that `model` was compiled with, if any."""
    return getattr(getattr(model, "loss", None), "head", None)


def _measure_deployed_size(loaded: LoadedModel, info: ModelInfo) -> int | None:
    """Returns the size in bytes that inference needs, excluding optimizer state and training graphs."""
    if loaded.export:
        return sum(map(get_size_on_disk, loaded.files))
    if not is_keras(loaded.model):
        return info.size_bytes
    return sum(math.prod(weight.shape) * tf.as_dtype(weight.dtype).size for weight in loaded.model.weights) or None


def _describe_model(model: Any) -> dict[str, Any]:
    """Returns the format of `model` and, for a Keras model, its parameter count and sparsity."""
    if not is_keras(model):
        return {"format": "SavedModel"}
    facts: dict[str, Any] = {
        "format": "Keras 3" if isinstance(model, keras.Layer) else "Keras 2",
        "parameters": sum(math.prod(weight.shape) for weight in model.weights),
    }
    if masks := {
        layer.name: layer.compute_pruning_mask().numpy()
        for layer in list_layers(model)
        if isinstance(layer, SparseLayer)
    }:
        facts["sparsity"] = {name: float(mask.mean()) for name, mask in masks.items()}
        facts["pruned"] = float(sum(mask.sum() for mask in masks.values()) / sum(mask.size for mask in masks.values()))
    return facts
