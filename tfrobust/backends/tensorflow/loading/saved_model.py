"""Parses a SavedModel's graph as data, and loads it only if every op that it can run is on the allowlist."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import get_node_name
from tfrobust.backends.tensorflow.loading import tf1_saved_model
from tfrobust.backends.tensorflow.loading.operation_allowlist import require_allowed_custom_calls, require_allowed_ops
from tfrobust.backends.tensorflow.loading.safety import require_size
from tfrobust.backends.tensorflow.private_api import SavedModel, get_op_definition, print_mlir
from tfrobust.core.errors import InputError, format_list

_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")


def load_saved_model(directory: Path, *, trusted: bool) -> Any:
    """Loads the SavedModel in `directory`.

    Args:
        directory: The directory that contains `saved_model.pb`.
        trusted: Whether to skip the op allowlist.

    Returns:
        An object whose `signatures` are concrete functions.

    Raises:
        InputError: If the model is too large, is incomplete, has no serving graph, or has a disallowed op.
    """
    path = directory / "saved_model.pb"
    require_size("The SavedModel", sum(file.stat().st_size for file in (path, *directory.glob("variables/*"))))
    meta_graphs = SavedModel.FromString(path.read_bytes()).meta_graphs
    has_variables = any(node.op in _VARIABLE_OPS for meta_graph in meta_graphs for node in meta_graph.graph_def.node)
    if has_variables and not any(directory.glob("variables/*")):
        raise InputError("The SavedModel lacks the variables directory with its weights. Copy the whole directory.")
    if len(meta_graphs) == 1 and meta_graphs[0].HasField("object_graph_def"):
        if not trusted:
            _require_allowed_nodes(_list_runnable_nodes(meta_graphs[0]), meta_graphs[0].graph_def.library)
        del meta_graphs  # TensorFlow reads its own copy.
        return tf.saved_model.load(str(directory))
    serving_graphs = [
        meta_graph for meta_graph in meta_graphs if tf.saved_model.SERVING in meta_graph.meta_info_def.tags
    ]
    if not serving_graphs:
        tags = format_list(tag for meta_graph in meta_graphs for tag in meta_graph.meta_info_def.tags) or "none"
        raise InputError(f"The SavedModel has no graph with the tag 'serve' (it has: {tags}). Export it for serving.")
    serving_graph = min(serving_graphs, key=lambda meta_graph: len(meta_graph.meta_info_def.tags))
    return _load_session_model(serving_graph, directory, trusted)


def _load_session_model(meta_graph: Any, directory: Path, trusted: bool) -> tf1_saved_model.FrozenModel:
    """Loads a TensorFlow 1 `meta_graph`. Loading runs the graph's ops, so the session receives only checked nodes."""
    signatures = tf1_saved_model.get_serving_signatures(meta_graph).values()
    endpoints = [
        info.name for signature in signatures for info in (*signature.inputs.values(), *signature.outputs.values())
    ]
    serving_nodes = _find_ancestors(meta_graph.graph_def, [*endpoints, *tf1_saved_model.get_initializers(meta_graph)])
    # Freezing runs the variables' read ops.
    serving_nodes |= _find_ancestors(meta_graph.graph_def, [f"{name}/Read/ReadVariableOp" for name in serving_nodes])
    restore_nodes = _find_ancestors(meta_graph.graph_def, [meta_graph.saver_def.restore_op_name]) - serving_nodes
    nodes = [node for node in meta_graph.graph_def.node if node.name in serving_nodes or node.name in restore_nodes]
    functions = _find_referenced_functions(meta_graph.graph_def.library, _list_referenced_names(nodes))
    graph = tf.compat.v1.GraphDef(versions=meta_graph.graph_def.versions, node=nodes, library={"function": functions})
    if not trusted:
        checkpoint_input = [get_node_name(meta_graph.saver_def.filename_tensor_name)]
        nodes_to_check = [
            node
            for node in nodes
            if not (node.op == "RestoreV2" and node.name in restore_nodes and node.input[:1] == checkpoint_input)
        ]
        _require_allowed_nodes(
            [*nodes_to_check, *(node for function in functions for node in function.node_def)], graph.library
        )
    return tf1_saved_model.load_session_model(meta_graph, graph, directory)


def _find_ancestors(graph: tf.compat.v1.GraphDef, endpoints: Iterable[str]) -> set[str]:
    """Returns the names of the nodes of `endpoints` and their ancestors in `graph`, including control dependencies."""
    sources = {node.name: node.input for node in graph.node}
    ancestors = set()
    stack = list(endpoints)
    while stack:
        if (name := get_node_name(stack.pop())) in sources and name not in ancestors:
            ancestors.add(name)
            stack += sources[name]
    return ancestors


def _iterate_attribute_names(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        yield from (text.decode(errors="replace") for text in (value.s, *value.list.s) if 0 < len(text) < 4096)
        for function in (value.func, *value.list.func):
            yield function.name
            yield from _iterate_attribute_names(function.attr)


def _list_referenced_names(nodes: Iterable[Any]) -> list[str]:
    """Returns every string in `nodes` that could be the name of a function."""
    return [name for node in nodes for name in (node.op, *_iterate_attribute_names(node.attr))]


def _find_referenced_functions(library: Any, names: Iterable[str]) -> list[Any]:
    """Returns the functions of `library` that have one of `names`, and all that those refer to, transitively."""
    unvisited: dict[str, list[Any]] = {}
    for function in library.function:
        unvisited.setdefault(function.signature.name, []).append(function)
    reachable = []
    stack = list(names)
    while stack:
        for function in unvisited.pop(stack.pop(), ()):
            reachable.append(function)
            stack += [*_list_referenced_names(function.node_def), *_iterate_attribute_names(function.attr)]
    return reachable


def _list_runnable_nodes(meta_graph: Any) -> list[Any]:
    """Returns the nodes of all functions of `meta_graph`, except those used only by its saver, which never runs."""
    library = meta_graph.graph_def.library
    objects = meta_graph.object_graph_def
    saver_nodes = _find_ancestors(
        meta_graph.graph_def, [meta_graph.saver_def.save_tensor_name, meta_graph.saver_def.restore_op_name]
    )
    saver_functions = _find_referenced_functions(
        library, _list_referenced_names(node for node in meta_graph.graph_def.node if node.name in saver_nodes)
    )
    # Grappler may substitute a function for another that implements the same interface.
    exempt_names = {function.signature.name for function in saver_functions} - {
        function.signature.name for function in saver_functions if "api_implements" in function.attr
    }
    names = [function.signature.name for function in library.function if function.signature.name not in exempt_names]
    names += [
        *objects.concrete_functions,
        *(name for node in objects.nodes for name in node.function.concrete_functions),
    ]
    names += [node.bare_concrete_function.concrete_function_name for node in objects.nodes]
    names += [gradient.gradient_func for gradient in (*library.gradient, *library.registered_gradients)]
    return [node for function in _find_referenced_functions(library, names) for node in function.node_def]


def _require_allowed_nodes(nodes: Sequence[Any], library: Any) -> None:
    """Checks the ops of `nodes`. An op may name a function of `library`, but a function cannot shadow a real op."""
    names = {function.signature.name for function in library.function}
    require_allowed_ops({node.op for node in nodes} - {name for name in names if get_op_definition(name) is None})
    for node in nodes:
        if node.op == "XlaCallModule":
            require_allowed_custom_calls(print_mlir(node.attr["module"].s))
