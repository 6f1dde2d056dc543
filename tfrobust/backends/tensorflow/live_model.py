"""A `Model` that tracks the weights of a Keras model during training."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.tensorflow.embedded_preprocessing import infer_data_format
from tfrobust.backends.tensorflow.model import TensorFlowModel
from tfrobust.backends.tensorflow.network import Tensors
from tfrobust.backends.tensorflow.network_builder import NetworkBuilder
from tfrobust.backends.tensorflow.opening import get_loss_head
from tfrobust.backends.tensorflow.tracing import get_interface
from tfrobust.core.model import ModelSpec


@dataclasses.dataclass(eq=False)
class LiveModel(TensorFlowModel):
    """A frozen graph whose weights are read from `variables`, which is keyed by tensor name."""

    variables: dict[str, tf.Variable]

    def get_weight_feeds(self) -> Tensors:
        """Returns reads of `variables`, which are evaluated on every call."""
        return {name: variable.read_value() for name, variable in self.variables.items()}


def open_live_model(
    model: Any,
    data: DataInfo,
    *,
    layer: str | None = None,
    output: str | None = None,
    head: str | None = None,
    data_format: str | None = None,
) -> LiveModel:
    """Opens a Keras model as a `Model` that always uses the current weights and is compiled only once.

    The result takes images in the pixel range of `model`, is not sampled, and has no digest.

    Args:
        model: A built Keras model.
        data: The image shape, for a model with a dynamic input shape.
        layer: The name of a layer to read instead of the penultimate one.
        output: The name of the class scores, for a model with several outputs.
        head: The classifier head, if neither the graph nor the loss determines it.
        data_format: The input layout, if the input shape is ambiguous.
    """
    interface = get_interface(model)
    default_format = infer_data_format(model, interface) or "channels_last"
    layout = resolve_layout(interface.image_shape, data.size, data.channel_count, data_format, default_format)
    spec = ModelSpec(source=model, layer=layer, output=output, head=head or get_loss_head(model))
    return LiveModel(*NetworkBuilder(model, interface, layout, spec, data, is_live=True).build())
