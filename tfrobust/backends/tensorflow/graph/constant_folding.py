"""Constant folding: computations that depend only on the weights are evaluated once, when a model is opened.

Batch normalization is folded into the preceding convolution, which saves two passes over every activation.
"""

import collections
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import (
    SAMPLE_INDEX,
    FrozenGraph,
    NodeDef,
    create_node,
    get_node_name,
    get_tensor_name,
)
from tfrobust.backends.tensorflow.precision import disable_tf32
from tfrobust.backends.tensorflow.private_api import is_stateful

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_NUMPY_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Identity": np.asarray,
    "AddV2": np.add,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Squeeze": np.asarray,  # Only the last axis matters here.
    "Reshape": np.reshape,
}
_SHAPE_OPS = {"Shape", "Size", "Rank"}
Affine = tuple[np.ndarray, np.ndarray]


class _ConvolutionRewriter:
    """Folds per-channel affine ops into the convolutions of `graph`, in place."""

    def __init__(self, graph: FrozenGraph) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.definition.node}
        self.consumers: dict[str, list[NodeDef | None]] = collections.defaultdict(list)
        for node in graph.definition.node:
            for source in node.input:
                self.consumers[get_node_name(source)].append(node)
        for output in graph.outputs.values():
            self.consumers[get_node_name(output)].append(None)

    def evaluate(self, tensor: str, max_depth: int = 12) -> np.ndarray | None:
        """Returns the value of `tensor` if it is at most `max_depth` arithmetic ops on constants, or else None."""
        node = self.nodes[get_node_name(tensor)]
        if node.name in self.graph.weights:
            return self.graph.weights[node.name]
        if node.op == "Const":
            return tf.make_ndarray(node.attr["value"].tensor)
        if node.op not in _NUMPY_FUNCTIONS or not max_depth:
            return None
        values = [self.evaluate(source, max_depth - 1) for source in node.input]
        return None if any(value is None for value in values) else _NUMPY_FUNCTIONS[node.op](*values)

    def get_affine_coefficients(self, node: NodeDef, source: str, channel_count: int) -> Affine | None:
        """Returns (a, b) if `node` computes a·x + b per channel of the output x of the node `source`, or else None."""
        operands = [self.evaluate(operand) for operand in node.input if get_tensor_name(operand) != f"{source}:0"]
        if "data_format" in node.attr and node.attr["data_format"].s != b"NHWC":
            return None
        if node.op == "Identity":
            return np.ones(1), np.zeros(1)
        values = [
            operand.ravel().astype(float)
            for operand in operands
            if operand is not None and _is_per_channel(operand, channel_count)
        ]
        if len(values) != len(node.input) - 1:
            return None
        if node.op in ("Add", "AddV2", "BiasAdd"):
            return np.ones(1), values[0]
        if node.op == "Mul":
            return values[0], np.zeros(1)
        if node.op.startswith("FusedBatchNorm") and not node.attr["is_training"].b:
            scale, offset, mean, variance = values
            scale = scale / np.sqrt(variance + node.attr["epsilon"].f)
            return scale, offset - mean * scale
        return None

    def fold(self, convolution: NodeDef) -> None:
        """Merges the chain of affine ops after `convolution` into its kernel and a single bias."""
        kernel = self.evaluate(convolution.input[1])
        if kernel is None or kernel.dtype != np.float32 or convolution.attr["data_format"].s != b"NHWC":
            return
        channel_shape = kernel.shape[3:] if convolution.op == "Conv2D" else kernel.shape[2:]
        channel_count = int(np.prod(channel_shape))
        last_node = convolution
        scale = np.ones(channel_count)
        offset = np.zeros(channel_count)
        while len(consumers := self.consumers[last_node.name]) == 1 and consumers[0] is not None:
            if (step := self.get_affine_coefficients(consumers[0], last_node.name, channel_count)) is None:
                break
            last_node = consumers[0]
            step_scale, step_offset = step
            scale = scale * step_scale
            offset = offset * step_scale + step_offset
        if last_node is convolution:
            return
        if (scale != 1).any():
            kernel = kernel * scale.reshape(channel_shape).astype(np.float32)
            convolution.input[1] = self.graph.add_weight(f"{convolution.name}/folded_kernel", kernel)
        bias = self.graph.add_weight(f"{convolution.name}/folded_bias", offset.astype(np.float32))
        last_node.CopyFrom(create_node(last_node.name, "BiasAdd", [convolution.name, bias], T=tf.float32))
        last_node.attr["data_format"].s = b"NHWC"


def _is_per_channel(value: np.ndarray, channel_count: int) -> bool:
    return value.ndim <= 4 and (value.size == 1 or value.size == value.shape[-1] == channel_count)


def _find_derived_kernels(graph: FrozenGraph) -> list[str]:
    """Returns the last tensors of `graph` that depend only on large weights, such as a cast or pruned kernel."""
    varying = {get_node_name(SAMPLE_INDEX)}
    kernels = set(graph.get_kernel_names())
    derived: set[str] = set()
    tensor_names: dict[str, None] = {}
    for node in graph.definition.node:
        sources = {get_node_name(source) for source in node.input}
        is_input = node.op == "Placeholder" and node.name not in graph.weights
        if is_input or sources & varying or is_stateful(node.op):
            varying.add(node.name)
            tensor_names |= {get_tensor_name(source): None for source in node.input if get_node_name(source) in derived}
        elif node.op == "Identity" and sources <= kernels:
            kernels.add(node.name)
        elif sources & (kernels | derived) and node.op not in _SHAPE_OPS:
            derived.add(node.name)
    return list(tensor_names)


def _precompute_kernels(graph: FrozenGraph) -> FrozenGraph:
    if not (names := _find_derived_kernels(graph)):
        return graph
    subgraph = graph.with_outputs({name: name for name in names})
    feeds = {f"{name}:0": tf.constant(value) for name, value in subgraph.weights.items()}

    def build() -> dict[str, tf.Tensor]:
        tensors = zip(names, subgraph.build(names, feeds), strict=True)
        return {name: tensor for name, tensor in tensors if tensor.dtype.is_floating}

    with disable_tf32():
        values = tf.function(build, autograph=False).get_concrete_function()()
    replacements = {
        name: graph.add_weight(name.replace(":", "/computed_"), values.pop(name).numpy()) for name in [*values]
    }
    for node in graph.definition.node:
        node.input[:] = [replacements.get(get_tensor_name(source), source) for source in node.input]
    return graph.with_outputs(graph.outputs)


def fold_constants(graph: FrozenGraph) -> FrozenGraph:
    """Returns an equivalent graph with precomputed kernels and only a bias after each convolution.

    `graph` is modified. Graph outputs and tensors with several consumers are never folded away.
    """
    rewriter = _ConvolutionRewriter(graph)
    for node in [node for node in graph.definition.node if node.op in _CONVOLUTIONS]:
        rewriter.fold(node)
    return _precompute_kernels(graph.with_outputs(graph.outputs))
