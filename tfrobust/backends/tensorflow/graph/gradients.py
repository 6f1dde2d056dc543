"""Straight-through gradients for models that mask their gradients.

A model that rounds its values, casts them to integers or stops their gradient is as vulnerable as one that does not,
but its exact gradient is zero. The rewritten graph computes the same values and differentiates each such op as the
identity. This is the straight-through estimator, which Athalye et al. (2018) call BPDA.
"""

import tensorflow as tf

from tfrobust.backends.tensorflow.graph.data_path import DataPath
from tfrobust.backends.tensorflow.graph.frozen_graph import (
    IMAGES,
    FrozenGraph,
    NodeDef,
    create_node,
    get_data_inputs,
    get_tensor_name,
)
from tfrobust.backends.tensorflow.private_api import (
    get_op_definition,
    has_gradient_function,
    is_gradient_registered,
    set_gradient,
)
from tfrobust.core.errors import format_list

_ROUNDING_OPS = {"Round", "Rint", "Floor", "Ceil", "Sign"}
_FAKE_QUANTIZATION_PREFIXES = ("FakeQuantWith", "QuantizeAndDequantize")
# These give the same results on integer-valued floats as on integers, unless the integers overflow.
_INTEGER_OPS = {"Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Slice", "Pad", "PadV2"}
_INTEGER_OPS |= {"ReverseV2", "ConcatV2", "Pack", "Unpack", "Split", "Tile", "EnsureShape", "StopGradient", "Neg"}
_INTEGER_OPS |= {"Minimum", "Maximum", "ClipByValue", "Add", "AddV2", "Sub", "Mul", "FloorDiv", "Relu", "Sum", "Max"}
_INTEGER_OPS |= {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "ResizeBilinear", "ResizeNearestNeighbor"}


def _can_backpropagate(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    """Returns whether the straight-through gradient propagates from `tensor` to its parent `source`."""
    operation = tensor.op
    if tensor.dtype.is_integer or source.dtype.is_integer:
        return tensor.dtype != tf.bool and operation.type in {"Cast", *_INTEGER_OPS}
    if not (tensor.dtype.is_floating or tensor.dtype == tf.variant):
        return False
    return operation.type in {"StopGradient", "FloorDiv", *_ROUNDING_OPS} or has_gradient_function(operation)


def find_no_gradient_reason(graph: FrozenGraph, data_path: DataPath, scores: tf.Tensor) -> str | None:
    """Returns why a model's scores have no gradient with respect to its images, or None if they have one.

    Args:
        graph: The graph to differentiate, whose only output is the scores. It may be modified.
        data_path: The data path of the model.
        scores: The scores on `data_path`.
    """
    op_type = _find_disconnecting_op(data_path, scores) or _find_backpropagation_failure(graph, data_path)
    return op_type and f"the images pass through {op_type}, which has no gradient"


def _find_disconnecting_op(data_path: DataPath, scores: tf.Tensor) -> str | None:
    """Returns the type of the last op that blocks the gradient, if no differentiable path leads to `scores`."""
    differentiable = {data_path.images.name}
    blocking_op = "?"
    for tensor in data_path.tensors[1:]:
        sources = [parent for parent in data_path.get_parents(tensor) if parent.name in differentiable]
        if any(_can_backpropagate(tensor, source) for source in sources):
            differentiable.add(tensor.name)
        elif sources:
            blocking_op = tensor.op.type
    return None if scores.name in differentiable else blocking_op


def _find_backpropagation_failure(graph: FrozenGraph, data_path: DataPath) -> str | None:
    """Returns the type of an op for which `tf.gradients` raises, as it does even in a loop or on a side branch.

    Tracing a gradient is slow, so it is attempted only if `data_path` has an op that can cause the error.
    """
    op_types = data_path.collect_op_types([tensor.op for tensor in data_path.tensors[1:]])
    op_types -= {"NoOp"}  # Loop bodies contain it, and it has no outputs.
    candidates = sorted(name for name in op_types if name == "PreventGradient" or not is_gradient_registered(name))
    if not candidates:
        return None
    graph = add_straight_through_gradients(graph)

    def build_gradient(images: tf.Tensor) -> list[tf.Tensor]:
        scores = graph.build(list(graph.outputs.values()), {IMAGES: images})
        return tf.gradients(scores, images, unconnected_gradients="zero")

    try:
        tf.function(build_gradient, autograph=False).get_concrete_function(tf.TensorSpec(data_path.images.shape))
    except (LookupError, NotImplementedError, TypeError, ValueError) as error:
        return format_list([name for name in candidates if f"op type: {name})" in str(error)] or candidates)
    return None


def _is_cast_to_integer(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Cast" and tensor.dtype.is_integer and tensor.op.inputs[0].dtype.is_floating


def has_rounding(data_path: DataPath) -> bool:
    """Returns whether `data_path` contains rounding, fake quantization or a cast to an integer dtype."""
    return any(
        tensor.op.type in {"FloorDiv", *_ROUNDING_OPS}
        or tensor.op.type.startswith(_FAKE_QUANTIZATION_PREFIXES)
        or _is_cast_to_integer(tensor)
        for tensor in data_path.tensors
    )


def _is_straight_through_estimator(data_path: DataPath, stopped: tf.Tensor) -> bool:
    """Returns whether `stopped` is part of `x + stop_gradient(f(x) - x)`, a straight-through estimator."""
    additive_ops = ("Add", "AddV2", "Sub")
    is_merged = any(
        child.op.type in additive_ops and len(data_path.get_parents(child)) == 2
        for child in data_path.get_children(stopped)
    )
    return is_merged and stopped.op.inputs[0].op.type in additive_ops


class _SurrogateRewriter:
    """Adds a float32 surrogate for each integer tensor on the data path, and connects float consumers to it."""

    def __init__(self, graph: FrozenGraph) -> None:
        self.nodes = graph.definition.node
        self.surrogates: dict[str, str] = {}

    def _add_node(self, node: NodeDef) -> str:
        self.nodes.append(node)
        return node.name

    def _as_float(self, tensor: tf.Tensor, name: str) -> str:
        if tensor.name in self.surrogates:
            return self.surrogates[tensor.name]
        return self._add_node(create_node(name, "Cast", [tensor.name], SrcT=tensor.dtype, DstT=tf.float32))

    def add_cast_surrogate(self, tensor: tf.Tensor) -> None:
        """Adds the surrogate cast(x) + (x − stop_gradient(x)) for `tensor`, which is cast(x)."""
        name = f"{tensor.op.name}/surrogate"
        rounded = self._as_float(tensor, f"{name}/rounded")
        unrounded = self._as_float(tensor.op.inputs[0], f"{name}/unrounded")
        stopped = self._add_node(create_node(f"{name}/stopped", "StopGradient", [unrounded], T=tf.float32))
        zero = self._add_node(create_node(f"{name}/zero", "Sub", [unrounded, stopped], T=tf.float32))
        self.surrogates[tensor.name] = self._add_node(create_node(name, "AddV2", [rounded, zero], T=tf.float32))

    def propagate_surrogates(self, operation: tf.Operation, node: NodeDef) -> None:
        """Repeats `operation` on the surrogates of its inputs. If its output is a float, `node` is replaced instead."""
        surrogate = NodeDef.FromString(node.SerializeToString())
        arguments = get_op_definition(node.op).input_arg
        input_counts = [node.attr[argument.number_attr].i if argument.number_attr else 1 for argument in arguments]
        type_attributes = [
            argument.type_attr for argument, count in zip(arguments, input_counts, strict=True) for _ in range(count)
        ]
        for index, (source, key) in enumerate(zip(operation.inputs, type_attributes, strict=True)):
            if key in ("T", "Ta", "Tb", "SrcT"):
                surrogate.input[index] = self._as_float(source, f"{node.name}/surrogate/{index}")
                surrogate.attr[key].type = tf.float32.as_datatype_enum
        if operation.outputs[0].dtype.is_floating:
            node.CopyFrom(surrogate)
            return
        for key in {"DstT", "Tout"}.intersection(surrogate.attr):
            surrogate.attr[key].type = tf.float32.as_datatype_enum
        surrogate.name = f"{node.name}/surrogate"
        self._add_node(surrogate)
        self.set_identity_gradient(self.nodes[-1])
        self.surrogates |= {output.name: f"{surrogate.name}:{output.value_index}" for output in operation.outputs}

    def set_identity_gradient(self, node: NodeDef) -> None:
        """Gives `node` the gradient of the identity if it is a floating-point rounding op or a StopGradient."""
        if node.op == "FloorDiv":
            dtype = tf.as_dtype(node.attr["T"].type)
            ratio = self._add_node(create_node(f"{node.name}/ratio", "RealDiv", node.input, T=dtype))
            node.CopyFrom(create_node(node.name, "Floor", [ratio], T=dtype))
        if node.op in _ROUNDING_OPS:
            set_gradient(node, "Identity")
        elif node.op == "StopGradient":
            node.op = "Identity"


def _remove_identity_n(graph: FrozenGraph) -> None:
    """Bypasses the IdentityN that a custom gradient leaves in `graph`. Its unused outputs would get zero gradients."""
    sources: dict[str, str] = {}
    for node in graph.definition.node:
        node.input[:] = [sources.get(get_tensor_name(source), source) for source in node.input]
        if node.op == "IdentityN":
            sources |= {f"{node.name}:{index}": source for index, source in enumerate(get_data_inputs(node))}


def add_straight_through_gradients(graph: FrozenGraph) -> FrozenGraph:
    """Returns an equivalent of `graph` whose gradients pass through rounding. `graph` is modified."""
    _remove_identity_n(graph)
    if not any(node.op in {"Cast", "StopGradient", "FloorDiv", *_ROUNDING_OPS} for node in graph.definition.node):
        return graph
    data_path = DataPath(graph)
    rewriter = _SurrogateRewriter(graph)
    nodes = {node.name: node for node in graph.definition.node}
    for tensor in data_path.tensors[1:]:
        operation = tensor.op
        if tensor.value_index:
            continue
        if _is_cast_to_integer(tensor):
            rewriter.add_cast_surrogate(tensor)
        elif integer_inputs := [source for source in operation.inputs if source.name in rewriter.surrogates]:
            if _can_backpropagate(tensor, integer_inputs[0]):
                rewriter.propagate_surrogates(operation, nodes[operation.name])
        elif tensor.dtype.is_floating and not (
            operation.type == "StopGradient" and _is_straight_through_estimator(data_path, tensor)
        ):
            rewriter.set_identity_gradient(nodes[operation.name])
    return graph.with_outputs(graph.outputs)
