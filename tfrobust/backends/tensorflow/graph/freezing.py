"""Conversion of a traced function and its variables to a `FrozenGraph`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.backends.tensorflow.graph.constant_folding import fold_constants
from tfrobust.backends.tensorflow.graph.frozen_graph import (
    IMAGES,
    FrozenGraph,
    create_constant,
    create_placeholder,
    get_node_name,
    prune_graph,
    remove_custom_gradients,
    rename_functions,
)
from tfrobust.backends.tensorflow.graph.lowering import lower_operations
from tfrobust.backends.tensorflow.graph.variable_updates import forward_variable_updates
from tfrobust.backends.tensorflow.private_api import inline_functions, replace_variables
from tfrobust.backends.tensorflow.tf_logging import buffer_stderr
from tfrobust.core.preprocessing import Shape

# Smaller constants stay in the graph, where shape inference can read them.
_MIN_WEIGHT_BYTES = 1024


def freeze(function: Any) -> tuple[FrozenGraph, dict[str, tf.Variable]]:
    """Freezes the concrete `function`, which must return a dict of tensors.

    Returns:
        The graph, and the variable that each of its weight tensors replaced, by tensor name.
    """
    keys = sorted(function.structured_outputs)
    outputs = {key: tensor.name for key, tensor in zip(keys, function.outputs, strict=True)}
    root_tensors = [function.inputs[0].name, *outputs.values()]
    definition = function.graph.as_graph_def()
    if definition.library.function:
        with buffer_stderr():
            definition = inline_functions(definition, root_tensors)
    for node in definition.node:
        if node.op == "RngReadAndSkip":  # Generator state cannot be frozen, and `sampling` replaces the draws.
            node.CopyFrom(create_constant(node.name, np.zeros(3, np.int64)))
    forward_variable_updates(definition)
    definition = prune_graph(definition, root_tensors)
    node_names = {node.name for node in definition.node}

    variables_by_handle = {
        id(replica.handle): replica for variable in function.graph.variables for replica in _get_replicas(variable)
    }
    captures = {inner.op.name: outer for outer, inner in function.graph.captures if inner.op.name in node_names}
    variables = {
        name: variables_by_handle[id(outer)] for name, outer in captures.items() if id(outer) in variables_by_handle
    }
    sources = {name: outer for name, outer in captures.items() if outer.dtype != tf.resource} | variables
    values = {name: np.asarray(source.numpy()) for name, source in sources.items()}

    # The converter would copy every weight several times, and needs their shapes only for loops and conditionals.
    weights = {name: value for name, value in values.items() if _is_weight(value) and not definition.library.function}
    empty_weights = {name: np.zeros(0, value.dtype) for name, value in weights.items()}
    definition = replace_variables(definition, values | empty_weights)
    for node in definition.node:
        if node.op == "Const" and node.name not in weights and node.ByteSize() >= _MIN_WEIGHT_BYTES:
            value = tf.make_ndarray(node.attr["value"].tensor)
            weights |= {node.name: value} if _is_weight(value) else {}
        if node.name in weights:
            node.CopyFrom(create_placeholder(node.name, weights[node.name]))
    remove_custom_gradients(definition)
    rename_functions(definition)
    graph = FrozenGraph(definition, weights, outputs).with_outputs(outputs)
    return graph, {f"{name}:0": variable for name, variable in variables.items()}


def freeze_function(function: Callable[[tf.Tensor], tf.Tensor], shape: Shape) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a faster equivalent of `function`, with its current weights, for float32 images `[N,*shape]`."""
    spec = tf.TensorSpec([None, *shape], name=get_node_name(IMAGES))
    traced = tf.function(lambda images: {"result": function(images)}, autograph=False).get_concrete_function(spec)
    graph = lower_operations(fold_constants(freeze(traced)[0]))
    frozen_function = tf.function(
        lambda images: graph.build([graph.outputs["result"]], {IMAGES: images})[0], autograph=False
    )
    concrete_function = frozen_function.get_concrete_function(spec)
    return lambda images: concrete_function(tf.constant(images, tf.float32)).numpy()


def _get_replicas(variable: Any) -> Sequence[tf.Variable]:
    return getattr(variable, "values", None) or [variable]


def _is_weight(value: np.ndarray) -> bool:
    return value.nbytes >= _MIN_WEIGHT_BYTES and value.dtype.kind not in "OSU"
