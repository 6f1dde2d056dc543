"""SavedModel signatures that take encoded image files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import NodeDef, get_node_name
from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import Preprocessing

_RESIZE_METHODS = {"ResizeBilinear": "bilinear", "ResizeNearestNeighbor": "nearest", "ResizeBicubic": "bicubic"}
_ELEMENTWISE_OPS = {"Identity", "Cast", "ExpandDims", "EnsureShape", "Mul", "RealDiv", "Sub", "AddV2"}


@dataclasses.dataclass(frozen=True)
class InputEncoding:
    """The decoding that a signature applies to its input.

    Attributes:
        is_base64: Whether the files are encoded in web-safe Base64.
        preprocessing: The uint8 pixel range, and any resizing that directly follows decoding.
    """

    is_base64: bool
    preprocessing: Preprocessing

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        """Encodes `images` `[N,H,W,C]` in [0, 255] as PNG, which is lossless and which `decode_jpeg` also accepts."""
        encoded = tf.io.encode_png(tf.saturate_cast(tf.round(images), tf.uint8), compression=0)
        return tf.io.encode_base64(encoded) if self.is_base64 else encoded


def infer_input_encoding(function: Any) -> InputEncoding:
    """Returns the decoding in the graph of the concrete `function`.

    Raises:
        InputError: If `function` takes `tf.Example` records.
    """
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(definition.node_def for definition in graph.library.function)]
    op_types = {node.op for nodes in bodies for node in nodes}
    if any(op_type.startswith(("ParseExample", "ParseSingleExample")) for op_type in op_types):
        raise InputError(
            "The SavedModel takes tf.Example records, whose feature names cannot be inferred. "
            "Save it again with a signature that takes images, as arrays or as encoded files."
        )
    resizing = next(filter(None, map(_find_resizing, bodies)), Preprocessing())
    return InputEncoding("DecodeBase64" in op_types, dataclasses.replace(resizing, range=(0.0, 255.0)))


def _find_resizing(body: Sequence[NodeDef]) -> Preprocessing | None:
    """Returns the resizing to a constant size that follows decoding in the nodes of `body`, if any."""
    nodes = {node.name: node for node in body}
    for node in body:
        if node.op not in _RESIZE_METHODS or not node.attr["half_pixel_centers"].b:
            continue
        source, size = (nodes.get(get_node_name(name)) for name in node.input[:2])
        while source is not None and source.op in _ELEMENTWISE_OPS:
            source = nodes.get(get_node_name(source.input[0]))
        if source is not None and source.op.startswith("Decode") and size is not None and size.op == "Const":
            height, width = tf.make_ndarray(size.attr["value"].tensor).tolist()
            return Preprocessing(size=(height, width), resize=_RESIZE_METHODS[node.op], fit="stretch")
    return None
