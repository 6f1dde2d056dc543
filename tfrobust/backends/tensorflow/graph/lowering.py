"""Rewrites operations that TensorFlow's CPU kernels cannot compute into equivalent ones that they can.

Keras runs these under XLA, which freezing removes, and oneDNN covers only some of them. The rewritten graph needs
neither, has gradients, and converts to TFLite's built-in operators.

| Operation | Replacement |
|---|---|
| channels-first convolution, dilation, pooling or bias | its channels-last form between two transpositions |
| convolution with one input channel per group | a depthwise convolution |
| any other grouped convolution | one convolution per group |
| float16 mean or sum | the same in float32, since the float16 kernel stops accumulating at 2,048 |
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import (
    FrozenGraph,
    GraphDef,
    NodeDef,
    create_constant,
    create_node,
    get_data_inputs,
    rename_functions,
)
from tfrobust.backends.tensorflow.private_api import get_op_definition, import_function, register_functions

_CONVOLUTIONS = {"Conv2D", "Conv3D"}
# Their inputs are the output shape, the kernel and the activations.
_TRANSPOSED_CONVOLUTIONS = {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"}
_SPATIAL_OPERATIONS = {"DepthwiseConv2dNative", "MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D", "BiasAdd"}
_SPATIAL_OPERATIONS |= {"DepthToSpace", "SpaceToDepth", *_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS}
# TensorFlow dilates a convolution with these. Their inputs are the activations, the block shape and the padding.
_DILATION_OPERATIONS = {"SpaceToBatchND", "BatchToSpaceND"}
_CHANNELS_LAST_FORMATS = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}


def lower_operations(graph: FrozenGraph) -> FrozenGraph:
    """Returns a graph with the same tensors whose operations all run on a plain CPU. `graph` is not modified."""
    definition = GraphDef.FromString(graph.definition.SerializeToString())
    if any(map(_is_lowering_candidate, definition.node)):
        _NodeRewriter(definition.node, graph.to_tf_graph(), is_function=False).rewrite_nodes()
    for function in definition.library.function:
        if any(map(_is_lowering_candidate, function.node_def)):
            register_functions(graph.definition.library)
            _NodeRewriter(function.node_def, import_function(function), is_function=True).rewrite_nodes()
    rename_functions(definition)
    return FrozenGraph(definition, graph.weights, graph.outputs).with_outputs(graph.outputs)


def _is_channels_first(node: NodeDef) -> bool:
    has_format = node.op in _SPATIAL_OPERATIONS and "data_format" in node.attr
    return has_format and node.attr["data_format"].s in _CHANNELS_LAST_FORMATS


def _is_channels_first_dilation(operation: tf.Operation) -> bool:
    """Returns whether the block shape of `operation` covers every non-batch axis and leaves axis 1 unchanged."""
    if operation.type not in _DILATION_OPERATIONS:
        return False
    block_shape, padding = (tf.get_static_value(tensor) for tensor in operation.inputs[1:])
    if block_shape is None or padding is None:
        return False
    return len(block_shape) + 1 == operation.outputs[0].shape.rank and block_shape[0] == 1 and not padding[0].any()


def _is_float16_reduction(node: NodeDef) -> bool:
    return node.op in ("Mean", "Sum") and node.attr["T"].type == tf.float16


def _is_lowering_candidate(node: NodeDef) -> bool:
    return (
        node.op in _CONVOLUTIONS | _TRANSPOSED_CONVOLUTIONS | _DILATION_OPERATIONS
        or _is_channels_first(node)
        or _is_float16_reduction(node)
    )


def _count_groups(operation: tf.Operation, channel_axis: int) -> int:
    if operation.type not in _CONVOLUTIONS | _TRANSPOSED_CONVOLUTIONS or operation.type.startswith("Depthwise"):
        return 1
    activations = operation.inputs[0] if operation.type in _CONVOLUTIONS else operation.outputs[0]
    channel_count = tf.compat.dimension_at_index(activations.shape, channel_axis).value
    group_width = tf.compat.dimension_at_index(operation.inputs[1].shape, -2).value
    return channel_count // group_width if channel_count and group_width else 1


class _NodeRewriter:
    """Rewrites the nodes of a graph or of a function body in place. Each result keeps the name of its node.

    Args:
        nodes: The repeated field that holds the nodes.
        operations: The same nodes after shape inference.
        is_function: The nodes are a function body, which refers to tensors as `node:argument:index`.
    """

    def __init__(self, nodes: Any, operations: tf.Graph, *, is_function: bool) -> None:
        self._nodes = nodes
        self._operations = operations
        self._is_function = is_function
        self._prefix = ""

    def rewrite_nodes(self) -> None:
        for node in list(filter(_is_lowering_candidate, self._nodes)):
            operation = self._operations.get_operation_by_name(node.name)
            group_count = _count_groups(operation, 1 if _is_channels_first(node) else -1)
            original = NodeDef.FromString(node.SerializeToString())
            original.input[:] = get_data_inputs(node)
            self._prefix = node.name
            has_static_rank = bool(operation.outputs[0].shape.rank)
            if _is_float16_reduction(node):
                result = self._add_float32_reduction(original)
            elif (_is_channels_first(node) and has_static_rank) or _is_channels_first_dilation(operation):
                result = self._add_channels_last(original, operation, group_count)
            elif group_count > 1:
                result = self._add_grouped(original, operation, group_count)
            else:
                continue
            node.CopyFrom(create_node(node.name, "Identity", [result], T=operation.outputs[0].dtype))

    def _add_node(self, node: NodeDef) -> str:
        """Adds a copy of `node` under a new name, and returns the name of its first output."""
        self._nodes.append(node)
        name = self._nodes[-1].name = f"{self._prefix}/lowered_{len(self._nodes)}"
        return f"{name}:{get_op_definition(node.op).output_arg[0].name}:0" if self._is_function else f"{name}:0"

    def _add_integers(self, values: int | Sequence[int]) -> str:
        return self._add_node(create_constant("", np.array(values, np.int32)))

    def _add_shape(self, source: str, operation: tf.Operation, lengths: Mapping[int, int | None]) -> str:
        """Adds a transposed convolution's output shape, in the form that shape inference can read.

        Args:
            source: The original shape tensor.
            operation: The transposed convolution.
            lengths: For each axis of the result, in order, its index in `source` and its static length, if any.
        """
        dtype = operation.inputs[0].dtype
        elements = []
        for axis, length in lengths.items():
            if length is None:
                inputs = [source, self._add_integers(axis), self._add_integers(0)]
                element = create_node("", "GatherV2", inputs, Tparams=dtype, Tindices=tf.int32, Taxis=tf.int32)
            else:
                element = create_constant("", np.array(length, dtype.as_numpy_dtype))
            elements.append(self._add_node(element))
        shape = create_node("", "Pack", elements, T=dtype)
        shape.attr["N"].i = len(elements)
        return self._add_node(shape)

    def _add_float32_reduction(self, node: NodeDef) -> str:
        node.input[0] = self._add_node(create_node("", "Cast", node.input[:1], SrcT=tf.float16, DstT=tf.float32))
        node.attr["T"].type = tf.float32.as_datatype_enum
        return self._add_node(create_node("", "Cast", [self._add_node(node)], SrcT=tf.float32, DstT=tf.float16))

    def _add_transposition(self, source: str, permutation: Sequence[int], dtype: tf.DType) -> str:
        inputs = [source, self._add_integers(permutation)]
        return self._add_node(create_node("", "Transpose", inputs, T=dtype, Tperm=tf.int32))

    def _add_channels_last(self, node: NodeDef, operation: tf.Operation, group_count: int) -> str:
        rank = operation.outputs[0].shape.rank
        dtype = operation.outputs[0].dtype
        axes = [0, *range(2, rank), 1]
        if node.op in _DILATION_OPERATIONS:
            node.input[1:] = [
                self._add_node(create_constant("", tf.get_static_value(tensor)[1:])) for tensor in operation.inputs[1:]
            ]
        else:
            node.attr["data_format"].s = _CHANNELS_LAST_FORMATS[node.attr["data_format"].s]
        for key in {"strides", "dilations", "ksize", "explicit_paddings"}.intersection(node.attr):
            values = node.attr[key].list.i
            values[:] = np.array(values, int).reshape(rank, -1)[axes].ravel().tolist() if values else []
        is_transposed = node.op in _TRANSPOSED_CONVOLUTIONS
        if is_transposed:
            node.input[0] = self._add_shape(
                node.input[0], operation, {axis: operation.outputs[0].shape[axis] for axis in axes}
            )
        index = 2 if is_transposed else 0
        node.input[index] = self._add_transposition(node.input[index], axes, dtype)
        result = self._add_grouped(node, operation, group_count) if group_count > 1 else self._add_node(node)
        return self._add_transposition(result, np.argsort(axes).tolist(), dtype)

    def _add_grouped(self, node: NodeDef, operation: tf.Operation, group_count: int) -> str:
        """Adds the equivalent of `node`, a grouped channels-last convolution."""
        kernel = operation.inputs[1]
        last_axis = kernel.shape.rank - 1
        strides = node.attr["strides"].list.i
        is_dilated = "dilations" in node.attr and max(node.attr["dilations"].list.i) > 1
        # The depthwise kernel ignores dilations, and supports only equal strides.
        if node.op == "Conv2D" and kernel.shape[2] == 1 and strides[1] == strides[2] and not is_dilated:
            inputs = [node.input[1], self._add_integers([*kernel.shape[:2], group_count, -1])]
            node.input[1] = self._add_node(create_node("", "Reshape", inputs, T=kernel.dtype, Tshape=tf.int32))
            node.op = "DepthwiseConv2dNative"
            node.attr.pop("use_cudnn_on_gpu", None)
            return self._add_node(node)

        def add_split(source: str) -> list[str]:
            split = create_node("", "Split", [self._add_integers(last_axis), source], T=kernel.dtype)
            split.attr["num_split"].i = group_count
            name = self._add_node(split).removesuffix(":0")
            return [f"{name}:{index}" for index in range(group_count)]

        is_transposed = node.op in _TRANSPOSED_CONVOLUTIONS
        if is_transposed:
            lengths = dict.fromkeys(range(last_axis)) | {last_axis: kernel.shape[-2]}
            node.input[0] = self._add_shape(node.input[0], operation, lengths)
        index = 2 if is_transposed else 0
        results = []
        for activations, group_kernel in zip(add_split(node.input[index]), add_split(node.input[1]), strict=True):
            node.input[index] = activations
            node.input[1] = group_kernel
            results.append(self._add_node(node))
        inputs = [*results, self._add_integers(last_axis)]
        concatenation = create_node("", "ConcatV2", inputs, T=kernel.dtype, Tidx=tf.int32)
        concatenation.attr["N"].i = group_count
        return self._add_node(concatenation)
