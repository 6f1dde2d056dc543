"""Finds the logits and the penultimate activations of a frozen graph from its ops."""

import dataclasses

import tensorflow as tf

from tfrobust.backends.output_scores import OutputKind, OutputSpec, create_probability_spec
from tfrobust.backends.tensorflow.graph.data_path import Block, DataPath
from tfrobust.backends.tensorflow.graph.frozen_graph import get_node_name
from tfrobust.core.errors import CheckSkippedError, create_unknown_name_error

_COPY_OPS = {"Identity", "IdentityN", "Cast", "StopGradient", "EnsureShape", "CheckNumerics", "Snapshot"}
_RESHAPE_OPS = {"Reshape", "Squeeze", "ExpandDims", "Transpose"}
VIEW_OPS = (_COPY_OPS | _RESHAPE_OPS) - {"Cast", "Transpose"}  # These share their input's memory.
_POOLING_OPS = {"MaxPool", "MaxPoolV2", "AvgPool", "Mean", "Max", "Sum", "StridedSlice", "GatherV2", "ConcatV2"}
_POOLING_OPS |= {"TensorListStack", "MaxPool3D", "AvgPool3D"}
LINEAR_OPS = {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D", "Conv"}
LINEAR_OPS |= {"DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
CONTROL_FLOW_OPS = {"While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase"}
OPAQUE_OPS = {"XlaCallModule"}
_POSITIVE_OPS = {"Sigmoid", "Softplus", "Softmax", "Exp"}
_NONLINEAR_OPS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Softsign", "Erf", "Erfc", "Sin", "Abs"}
_NONLINEAR_OPS |= {"Maximum", "Minimum", "ClipByValue", "Greater", "GreaterEqual", "Less", "LessEqual", "Square"}
_NONLINEAR_OPS |= {"Pow", "LogSoftmax", "Cos", "Log1p", "Sqrt", *_POSITIVE_OPS}
_AVERAGING_OPS = {"Add", "AddV2", "AddN", "Mean", "Sum", "Mul", "RealDiv", "Pack", "ConcatV2", "AvgPool"}
_AVERAGING_OPS |= {"Maximum", "Minimum", "ClipByValue", "StridedSlice", "GatherV2", "BiasAdd"}


@dataclasses.dataclass(frozen=True)
class LogitsTensor:
    """The tensor closest to a model's logits, and its `output_spec`, or None if the graph does not determine that."""

    tensor: tf.Tensor
    output_spec: OutputSpec | None


def find_logits(data_path: DataPath, output: tf.Tensor, score_width: int) -> LogitsTensor:
    """Finds the logits behind `output`, skipping a final softmax or sigmoid.

    Args:
        data_path: The data path of the graph.
        output: The model's output.
        score_width: The number of scores per image.
    """
    tensor = output
    while tensor.op.type in _COPY_OPS | _RESHAPE_OPS:
        tensor = data_path.get_parents(tensor)[0]
    if tensor.op.type == "Sigmoid":
        return LogitsTensor(tensor.op.inputs[0], OutputSpec(score_width, head="sigmoid"))
    if tensor.op.type in ("Softmax", "LogSoftmax"):
        if score_width > 1 and tensor.shape[-1:].is_compatible_with([score_width]):  # It normalizes over the classes.
            return LogitsTensor(tensor.op.inputs[0], OutputSpec(score_width))
        return LogitsTensor(tensor, None)
    producers = _find_producers(data_path, [tensor])
    op_types = {producer.op.type for producer in producers}
    if op_types in ({"Softmax"}, {"Sigmoid"}):
        return LogitsTensor(tensor, create_probability_spec(score_width, OutputKind[op_types.pop().upper()]))
    # A linear op after a softmax may just merge classes, in which case the outputs are still probabilities.
    parents = [parent for producer in producers for parent in data_path.get_parents(producer)]
    earlier_producers = _find_producers(data_path, parents)
    is_affine = op_types <= LINEAR_OPS and not any(producer.op.type == "Softmax" for producer in earlier_producers)
    return LogitsTensor(tensor, OutputSpec(score_width) if is_affine else None)


def _find_producers(data_path: DataPath, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the nearest ancestors of `tensors` that do more than copy, reshape, average, shift, clip or select."""
    producers = []
    stack = list(tensors)
    visited = set()
    while stack:
        tensor = stack.pop()
        is_ratio = tensor.op.type == "RealDiv" and len(data_path.get_parents(tensor)) == 2
        if is_ratio or tensor.op.type not in _COPY_OPS | _RESHAPE_OPS | _AVERAGING_OPS:
            producers.append(tensor)
        elif tensor.name not in visited:
            visited.add(tensor.name)
            stack += data_path.get_parents(tensor)
    return producers


@dataclasses.dataclass(frozen=True)
class Activations:
    """The output of a hidden layer, and the pooling and flattening blocks to apply to it, in order."""

    tensor: tf.Tensor
    layer_name: str
    always_positive: bool
    pooling: tuple[Block, ...] = ()

    def add_to_graph(self, graph: tf.compat.v1.GraphDef) -> str:
        """Returns the name of the pooled tensor in `graph`. Pooling after a normalization is copied to bypass it."""
        current_name = self.tensor.name
        nodes = {node.name: node for node in graph.node}
        for block in self.pooling:
            if current_name == block.source.name:
                current_name = block.result.name
                continue
            block_nodes = {operation.name for operation in block.operations}
            for name in sorted(block_nodes):
                copy = graph.node.add()
                copy.CopyFrom(nodes[name])
                copy.name = f"tfrobust_features/{name}"
                for index, source in enumerate(copy.input):
                    if source in (block.source.name, block.source.name.removesuffix(":0")):
                        copy.input[index] = current_name
                    elif get_node_name(source) in block_nodes and not source.startswith("^"):
                        copy.input[index] = f"tfrobust_features/{source}"
            current_name = f"tfrobust_features/{block.result.name}"
        return current_name


def find_layer_activations(data_path: DataPath, layer_name: str) -> Activations:
    """Returns the output of the layer `layer_name`.

    Raises:
        InputError: If no layer on `data_path` has that name.
    """
    outputs = data_path.get_layer_outputs()
    if layer_name not in outputs:
        raise create_unknown_name_error("layer", layer_name, reversed(outputs))
    blocks = (
        block
        for block in data_path.iterate_blocks(outputs[layer_name])
        if block.op_types - _COPY_OPS - _RESHAPE_OPS - _POOLING_OPS
    )
    block = next(blocks, None)
    return Activations(outputs[layer_name], layer_name, block is not None and _is_always_positive(block))


def find_penultimate(data_path: DataPath, logits: tf.Tensor) -> Activations:
    """Returns the output of the last hidden nonlinearity, with pooling and flattening but no normalization or dropout.

    Args:
        data_path: The data path of the graph.
        logits: The tensor from which to search backward.

    Raises:
        CheckSkippedError: If the graph has no unique, readable penultimate layer.
    """
    blocks = list(data_path.iterate_blocks(logits))
    linear_indices = [index for index, block in enumerate(blocks) if block.op_types & LINEAR_OPS]
    if not linear_indices and any(block.op_types & OPAQUE_OPS for block in blocks):
        raise CheckSkippedError("the model's layers are compiled into one operation, so none of them can be read")
    if linear_indices and _is_nonlinear(blocks[linear_indices[0]]):
        if any(operation.type in CONTROL_FLOW_OPS for operation in blocks[linear_indices[0]].operations):
            raise CheckSkippedError(
                "the model's last layer runs inside a loop or a conditional, where its input cannot be read"
            )
        raise CheckSkippedError(
            "several branches feed the output, so there is no unique penultimate layer; pass --layer=NAME"
        )
    pooling: list[Block] = []
    for index in range(linear_indices[0] + 1, linear_indices[-1] + 1) if linear_indices else ():
        block = blocks[index]
        if _is_nonlinear(block) or (block.op_types & LINEAR_OPS and _get_nonlinear_ops(block)):
            tensor = _find_activation_end(block.result, blocks[index - 1 :: -1])
            start = data_path.indices[tensor.name]
            pooling_blocks = tuple(pool for pool in reversed(pooling) if data_path.indices[pool.result.name] > start)
            is_residual = block.op_types & LINEAR_OPS and block.result.op.type in ("Add", "AddV2")
            layer_name = ("the last residual sum, in " if is_residual else "") + data_path.get_layer_name(block.result)
            always_positive = _is_always_positive(block) and tensor.op.type != "Neg"
            return Activations(tensor, layer_name, always_positive, pooling_blocks)
        if block.op_types & LINEAR_OPS:
            pooling = []
        elif block.op_types <= _COPY_OPS | _RESHAPE_OPS | _POOLING_OPS or _is_shape_change(block):
            pooling.append(block)
    raise CheckSkippedError("the model has no hidden nonlinear layer")


def _is_shape_change(block: Block) -> bool:
    return not block.source.shape.is_compatible_with(block.result.shape)


def _get_nonlinear_ops(block: Block) -> frozenset[str]:
    """Returns the nonlinear op types of `block`, except those with which a quantized linear layer scales its input."""
    is_quantized = {"Abs", "Max", "Round"} <= block.op_types
    quantization_ops = {"Abs", "Maximum", "Minimum", "ClipByValue"} if is_quantized else set()
    return (block.op_types & _NONLINEAR_OPS) - quantization_ops


def _is_nonlinear(block: Block) -> bool:
    is_normalization = block.op_types & {"Rsqrt", "Sqrt"} and block.op_types & {"Mean", "Sum"}
    return bool(_get_nonlinear_ops(block)) and not is_normalization


def _is_always_positive(block: Block) -> bool:
    is_squareplus = block.op_types == {"Square", "AddV2", "Sqrt"} and block.result.op.type == "AddV2"
    return block.op_types <= _POSITIVE_OPS or is_squareplus


def _find_activation_end(tensor: tf.Tensor, next_blocks: list[Block]) -> tf.Tensor:
    """Advances `tensor` past the scalar arithmetic that ends activations such as hard swish and log-sigmoid."""
    for block in next_blocks:
        operation = block.result.op
        has_scalar = any(operand.shape.rank == 0 for operand in operation.inputs)
        is_arithmetic = operation.type == "Neg" or (operation.type in ("Mul", "RealDiv", "AddV2", "Sub") and has_scalar)
        is_same_layer = tensor.op.name.rpartition("/")[0] in (operation.name, operation.name.rpartition("/")[0])
        if len(block.operations) > 1 or not (is_arithmetic and is_same_layer):
            break
        tensor = block.result
    return tensor
