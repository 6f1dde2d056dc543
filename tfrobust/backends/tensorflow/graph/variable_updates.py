"""Makes a graph that updates its variables compute the result of its first call on every call."""

import graphlib

import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import GraphDef, create_node, get_node_name

_UPDATE_OPS = {"AssignVariableOp": None, "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def forward_variable_updates(graph: GraphDef) -> None:
    """Connects each variable read in `graph` to the preceding update in the same call, since freezing drops updates."""
    if not any(node.op in _UPDATE_OPS for node in graph.node):
        return
    nodes = {node.name: node for node in graph.node}
    handles: dict[str, str] = {}
    current_values: dict[str, str] = {}
    # Control dependencies order all accesses to one variable.
    for name in graphlib.TopologicalSorter(
        {node.name: map(get_node_name, node.input) for node in graph.node}
    ).static_order():
        node = nodes[name]
        source = get_node_name(node.input[0]) if node.input else name
        handle = handles.get(source, source)
        if node.op == "Identity":
            handles[name] = handle
        elif node.op == "ReadVariableOp" and handle in current_values:
            node.CopyFrom(
                create_node(name, "Identity", [current_values[handle]], T=tf.as_dtype(node.attr["dtype"].type))
            )
        elif node.op in _UPDATE_OPS:
            value = node.input[1]
            if op_type := _UPDATE_OPS[node.op]:
                dtype = tf.as_dtype(node.attr["dtype"].type)
                graph.node.append(create_node(f"{name}/initial", "ReadVariableOp", node.input[:1], dtype=dtype))
                inputs = [current_values.get(handle, f"{name}/initial"), value]
                graph.node.append(create_node(value := f"{name}/updated", op_type, inputs, T=dtype))
            current_values[handle] = value
