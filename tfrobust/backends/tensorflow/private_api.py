"""Every use of a private TensorFlow or Keras name.

If a release removes one, its first use raises `PrivateApiError`. Nothing here falls back to a default, because a model
without its seed generators or nested layers would silently give incorrect metrics.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class PrivateApiError(BaseException):
    """A private name is missing. It does not derive from `Exception`, so it is never reported as a model error."""


def _create_missing_name_error(name: str) -> PrivateApiError:
    return PrivateApiError(
        f"tfrobust needs {name}, which TensorFlow {tf.__version__} with Keras {keras.__version__} does not have. "
        "Upgrade tfrobust, or install an earlier TensorFlow and Keras."
    )


def _get_attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _create_missing_name_error(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def _import_name(module: str, name: str) -> Any:
    try:
        return _get_attribute(importlib.import_module(module), name)
    except ImportError as error:
        raise _create_missing_name_error(module) from error


SavedModel = _import_name("tensorflow.core.protobuf.saved_model_pb2", "SavedModel")
get_op_definition = _import_name("tensorflow.python.framework.op_def_registry", "get")
_CONVERTER_MODULE = "tensorflow.python.framework.convert_to_constants"
_ConverterData = _import_name(_CONVERTER_MODULE, "_ConverterData")
_TensorData = _import_name(_CONVERTER_MODULE, "_TensorData")
_replace_variables = _import_name(_CONVERTER_MODULE, "_replace_variables_by_constants")
_optimize_graph = _import_name("tensorflow.python.grappler.tf_optimizer", "OptimizeGraph")
_get_eager_context = _import_name("tensorflow.python.eager.context", "context")
_gradient_registry = _import_name("tensorflow.python.framework.ops", "gradient_registry")
_get_gradient_function = _import_name("tensorflow.python.framework.ops", "get_gradient_function")


def is_stateful(op_type: str) -> bool:
    """Returns whether TensorFlow marks `op_type` as stateful. An unknown op counts as stateful."""
    definition = get_op_definition(op_type)
    return definition is None or definition.is_stateful


def has_gradient_function(operation: tf.Operation) -> bool:
    """Returns whether `operation` has a registered gradient function."""
    try:
        return _get_gradient_function(operation) is not None
    except LookupError:
        return False


def is_gradient_registered(op_type: str) -> bool:
    """Returns whether `op_type` has a gradient function or is marked as not differentiable, which gives no error."""
    try:
        _gradient_registry.lookup(op_type)
    except LookupError:
        return False
    return True


def inline_functions(graph: tf.compat.v1.GraphDef, outputs: Sequence[str]) -> tf.compat.v1.GraphDef:
    """Returns `graph` with function calls inlined and `outputs` preserved. Loops and conditionals stay single ops."""
    for node in [*graph.node, *(node for function in graph.library.function for node in function.node_def)]:
        if "_lower_using_switch_merge" in node.attr:
            node.attr["_lower_using_switch_merge"].b = False
        node.attr.pop("_XlaMustCompile", None)
    for function in graph.library.function:
        for attribute in ("api_implements", "_noinline", "_XlaMustCompile"):
            function.attr.pop(attribute, None)
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph)
    meta_graph.collection_def["train_op"].node_list.value.extend(outputs)  # Grappler preserves these nodes.
    config = tf.compat.v1.ConfigProto()
    rewrite_options = config.graph_options.rewrite_options
    rewrite_options.optimizers.append("function")
    rewrite_options.min_graph_nodes = -1
    rewrite_options.function_optimization = rewrite_options.AGGRESSIVE
    return _optimize_graph(config, meta_graph)


def replace_variables(graph: tf.compat.v1.GraphDef, values: Mapping[str, np.ndarray]) -> tf.compat.v1.GraphDef:
    """Returns `graph` with the variables named in `values` replaced by constants, and their consumers updated."""
    data = _ConverterData(graph)
    for name, value in values.items():
        _get_attribute(data, "tensor_data")[name] = _TensorData(value, tf.as_dtype(value.dtype).as_datatype_enum, None)
    return _replace_variables(data)[0]


def register_functions(library: Any) -> None:
    """Registers the functions of `library`, so that a graph imported into a `tf.function` can call them."""
    context = _get_eager_context()
    for function in library.function:
        if not context.has_function(function.signature.name):
            context.add_function_def(function)


def import_function(function: Any) -> tf.Graph:
    """Returns the body of the `FunctionDef` `function` as a `tf.Graph` with inferred shapes."""
    return _import_name("tensorflow.python.framework.function_def_to_graph", "function_def_to_graph")(function)


def set_gradient(node: tf.compat.v1.NodeDef, op_type: str | None) -> None:
    """Overrides the gradient of `node` with that of `op_type`, or removes the override if `op_type` is None."""
    if op_type:
        node.attr["_gradient_op_type"].s = op_type.encode()
    else:
        node.attr.pop("_gradient_op_type", None)


def print_mlir(module: bytes) -> str:
    """Returns the text of the MLIR `module`, such as the StableHLO of an XlaCallModule, without running any pass."""
    return _import_name("tensorflow.python._pywrap_mlir", "ExperimentalRunPassPipeline")(module, b"", False)


def get_builtin_class_names(layer: Any) -> set[str]:
    """Returns the names of the built-in Keras 3 or Keras 2 classes that `layer` is an instance of."""
    return {cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith(("keras.", "tf_keras."))}


def is_keras(model: Any) -> bool:
    """Returns whether `model` is a Keras 3 or Keras 2 layer or model."""
    return "Layer" in get_builtin_class_names(model)


@contextlib.contextmanager
def wrap_keras2_reconstruction(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replaces Keras 2's `reconstruct_from_config` by `wrapper(original_function, *arguments)` within the context."""
    module = _import_name("tf_keras.src.engine", "functional")
    reconstruct = _get_attribute(module, "reconstruct_from_config")
    module.reconstruct_from_config = functools.partial(wrapper, reconstruct)
    try:
        yield
    finally:
        module.reconstruct_from_config = reconstruct


def list_layers(model: Any) -> list[Any]:
    """Returns `model` and all of its layers, including nested ones. The list is empty for a SavedModel."""
    return list(_get_attribute(model, "_flatten_layers")()) if is_keras(model) else []


def get_seed_generators(layer: Any) -> list[keras.random.SeedGenerator]:
    """Returns the seed generators of `layer`, or an empty list for a Keras 2 layer."""
    return _get_attribute(layer, "_seed_generators") if isinstance(layer, keras.Layer) else []


def get_stateful_attribute(layer: Any) -> str | None:
    """Returns the name of the attribute that makes the recurrent `layer` stateful, or None if it is stateless."""
    if not (hasattr(layer, "cell") and getattr(layer, "stateful", False)):
        return None
    name = "stateful" if isinstance(layer, keras.Layer) else "_stateful"
    _get_attribute(layer, name)
    return name


def get_build_shapes(model: Any) -> list[tuple[int | None, ...]]:
    """Returns the input shapes that the subclassed Keras 3 `model` was built with."""
    shapes = _get_attribute(model, "_build_shapes_dict") if isinstance(model, keras.Layer) else None
    return [tuple(shape) for shape in (shapes or {}).values() if isinstance(shape, tuple | list)]


def get_input_structure(model: Any) -> Any:
    """Returns the input list or dict of the Keras 3 Functional `model`, or None for other models."""
    return _get_attribute(model, "_inputs_struct") if isinstance(model, keras.Function) else None


def get_producer(tensor: keras.KerasTensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Returns the layer or operation that produced the symbolic `tensor`, and the args and kwargs of that call."""
    operation, index, _ = _get_attribute(tensor, "_keras_history")
    arguments = _get_attribute(operation, "_inbound_nodes")[index].arguments
    return operation, arguments.args, arguments.kwargs


def get_variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """Returns the key of `variable` in `optimizer`, which is the same for all of its replicas."""
    return _get_attribute(optimizer, "_var_key")(variable)


def get_momentum(optimizer: keras.optimizers.Adam, variable: Any) -> keras.Variable:
    """Returns the first moment estimate of `variable` in the Adam `optimizer`."""
    return _get_attribute(optimizer, "_momentums")[_get_attribute(optimizer, "_get_variable_index")(variable)]
