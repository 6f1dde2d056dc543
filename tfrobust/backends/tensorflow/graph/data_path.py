"""The data path of a frozen graph: the tensors that depend on the images, and the layers that compute them."""

import dataclasses
import re
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import IMAGES, FrozenGraph, find_called_functions

_SHAPE_ONLY_OPS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_REDUCTIONS = {"Mean", "Sum", "Max", "Min"}


@dataclasses.dataclass(frozen=True)
class Block:
    """The operations between two consecutive tensors that every path from the images passes through.

    Attributes:
        source: The block's input.
        result: The block's output.
        operations: The block's operations in topological order.
        op_types: Their types, including those inside loops and conditionals.
    """

    source: tf.Tensor
    result: tf.Tensor
    operations: list[tf.Operation]
    op_types: frozenset[str]


class DataPath:
    """The tensors of a graph whose values depend on the images.

    Args:
        graph: The graph to analyze.
        layer_names: The names of the model's layers, as far as they are known.

    Attributes:
        graph: The imported `tf.Graph`.
        images: The input tensor.
        tensors: The tensors on the path in topological order, starting with `images`.
        indices: The index of each tensor in `tensors`, by name.
    """

    def __init__(self, graph: FrozenGraph, layer_names: Collection[str] = ()) -> None:
        self.graph = graph.to_tf_graph()
        self.images = self.graph.get_tensor_by_name(IMAGES)
        self._library = graph.definition.library
        self.indices = {self.images.name: 0}
        self.tensors = [self.images]
        for operation in self.graph.get_operations():  # An imported graph lists producers before consumers.
            for tensor in operation.outputs:
                if operation.type not in _SHAPE_ONLY_OPS and self.get_parents(tensor):
                    self.indices[tensor.name] = len(self.tensors)
                    self.tensors.append(tensor)
        self._layer_names = set(layer_names)
        scopes = {scope for tensor in self.tensors for scope in tensor.op.name.split("/")[:-1]}
        # Keras 3 adds a suffix to every scope: the layer "dense" runs in "dense_1", and "dense_1" in "dense_1_2".
        stripped_scopes = set(map(_strip_numeric_suffix, scopes))
        self._has_scope_suffixes = len(self._layer_names & stripped_scopes) > len(self._layer_names & scopes)

    def get_parents(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Returns the direct inputs of `tensor` that are on the path."""
        inputs = tensor.op.inputs
        candidates = [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs
        return [parent for parent in candidates if parent.name in self.indices]

    def get_children(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Returns the tensors that are computed directly from `tensor`."""
        outputs = (output for operation in tensor.consumers() for output in operation.outputs)
        return [output for output in outputs if any(parent is tensor for parent in self.get_parents(output))]

    def iterate_blocks(self, tensor: tf.Tensor) -> Iterator[Block]:
        """Yields the blocks from `tensor` back to the images. Branches that split and merge again form one block."""
        while tensor is not self.images:
            frontier = {self.indices[tensor.name]}
            operations: list[tf.Operation] = []
            while len(frontier) > 1 or not operations:
                index = max(frontier)
                latest = self.tensors[index]
                frontier = (frontier - {index}) | {self.indices[parent.name] for parent in self.get_parents(latest)}
                operations.append(latest.op)
            source = self.tensors[frontier.pop()]
            yield Block(source, tensor, operations[::-1], self.collect_op_types(operations))
            tensor = source

    def describe_batch_statistic(self) -> str | None:
        """Describes the first operation that computes a statistic over axis 0, which is usually the batch axis."""
        for tensor in self.tensors:
            operation = tensor.op
            if operation.type.startswith("FusedBatchNorm") and operation.get_attr("is_training"):
                return f"the layer {self.get_layer_name(tensor)!r} is batch normalization in training mode"
            if operation.type in _REDUCTIONS and np.any(tf.get_static_value(operation.inputs[1]) == 0):
                return (
                    f"the layer {self.get_layer_name(tensor)!r} takes a {operation.type.lower()} over the batch axis, "
                    "as batch normalization does in training mode"
                )
        return None

    def collect_op_types(self, operations: list[tf.Operation]) -> frozenset[str]:
        """Returns the types of `operations` and of the ops in their loops, conditionals and function calls."""
        functions = find_called_functions((operation.node_def for operation in operations), self._library)
        nested_types = (node.op for function in functions for node in function.node_def)
        return frozenset([*(operation.type for operation in operations), *nested_types])

    def _get_scopes(self, tensor: tf.Tensor) -> list[str]:
        scopes = tensor.op.name.split("/")[:-1]
        return [_strip_numeric_suffix(scope) for scope in scopes] if self._has_scope_suffixes else scopes

    def get_layer_name(self, tensor: tf.Tensor) -> str:
        """Returns the name of the innermost layer that computes `tensor`."""
        scopes = self._get_scopes(tensor)
        layer_scopes = [scope for scope in scopes[1:] if scope in self._layer_names]
        return (layer_scopes or scopes or [tensor.op.name])[-1]

    def get_layer_outputs(self) -> dict[str, tf.Tensor]:
        """Returns the last tensor of each layer and nested model, by layer name."""
        outputs: dict[str, tf.Tensor] = {}
        for tensor in self.tensors[1:]:
            if tensor.value_index == 0 and not tensor.op.name.startswith(("Identity", "Func/")):
                layer_scopes = [scope for scope in self._get_scopes(tensor)[1:] if scope in self._layer_names]
                outputs |= dict.fromkeys([*layer_scopes, self.get_layer_name(tensor)], tensor)
        return outputs


def _strip_numeric_suffix(scope: str) -> str:
    return re.sub(r"_\d+$", "", scope)
