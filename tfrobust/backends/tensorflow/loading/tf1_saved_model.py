"""TensorFlow 1 SavedModels, whose variables and conditionals can be read only through a session."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrobust.backends.tensorflow.graph.frozen_graph import create_node, get_node_name, get_tensor_name, prune_graph
from tfrobust.backends.tensorflow.tf_logging import buffer_stderr
from tfrobust.core.errors import InputError

_INIT_SIGNATURE = "__saved_model_init_op"


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """Concrete functions by signature name, like the result of `tf.saved_model.load`."""

    signatures: Mapping[str, Any]


def get_serving_signatures(meta_graph: Any) -> dict[str, Any]:
    """Returns the default signature of `meta_graph` or, if it has none, all public signatures, by name."""
    names = {"serving_default"} & set(meta_graph.signature_def) or set(meta_graph.signature_def)
    return {name: meta_graph.signature_def[name] for name in names if not name.startswith("__")}


def get_initializers(meta_graph: Any) -> list[str]:
    """Returns the names of the ops that `meta_graph` runs after its variables are restored."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    keys = [key for key in ("saved_model_main_op", "legacy_init_op") if key in meta_graph.collection_def]
    return list(meta_graph.collection_def[keys[0]].node_list.value) if keys else []


def _remove_dead_branches(graph: tf.compat.v1.GraphDef, fed_tensors: set[str]) -> tf.compat.v1.GraphDef:
    """Resolves each conditional of `graph` whose predicate has a default value, such as Keras's learning phase."""
    with tf.Graph().as_default() as imported_graph:
        tf.graph_util.import_graph_def(graph, name="")
    aliases: dict[str, tf.Tensor] = {}
    dead: set[str] = set()
    for operation in imported_graph.get_operations():
        if any(tensor.name in fed_tensors for tensor in operation.outputs):
            continue
        live_inputs = [aliases.get(tensor.name, tensor) for tensor in operation.inputs if tensor.name not in dead]
        has_dead_control = any(
            tensor.name in dead for control in operation.control_inputs for tensor in control.outputs
        )
        if has_dead_control or len(live_inputs) < (1 if operation.type == "Merge" else len(operation.inputs)):
            dead.update(tensor.name for tensor in operation.outputs)
        elif operation.type in ("Merge", "PlaceholderWithDefault", "Identity") and len(live_inputs) == 1:
            aliases[operation.outputs[0].name] = live_inputs[0]
        elif operation.type == "Switch" and (predicate := tf.get_static_value(live_inputs[1])) is not None:
            aliases[operation.outputs[int(predicate)].name] = live_inputs[0]
            dead.add(operation.outputs[1 - int(predicate)].name)
    for node in graph.node:
        node.input[:] = [
            aliases[name].name if (name := get_tensor_name(source)) in aliases else source for source in node.input
        ]
        if node.op == "Merge" and (branch := aliases.get(f"{node.name}:0")) is not None:
            node.CopyFrom(create_node(node.name, "Identity", [branch.name], T=branch.dtype))
    return graph


def _freeze_signature(session: tf.compat.v1.Session, signature: Any) -> tf.compat.v1.GraphDef:
    output_nodes = [get_node_name(info.name) for info in signature.outputs.values()]
    graph: Any = tf.compat.v1.graph_util.convert_variables_to_constants(session, session.graph_def, output_nodes)
    graph = prune_graph(_remove_dead_branches(graph, {info.name for info in signature.inputs.values()}), output_nodes)
    if any(node.op == "Switch" for node in graph.node):  # Pruning drops the control edges that these rely on.
        raise InputError(
            "The SavedModel is from TensorFlow 1, and has a loop or a condition with no default value. "
            "Pass the Keras file that it was exported from, or rebuild it in TensorFlow 2."
        )
    return graph


def _create_function(graph: tf.compat.v1.GraphDef, signature: Any) -> Any:
    def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        feeds = {info.name: inputs[key] for key, info in signature.inputs.items()}
        keys, names = zip(*((key, info.name) for key, info in signature.outputs.items()), strict=True)
        return dict(zip(keys, tf.graph_util.import_graph_def(graph, feeds, names), strict=True))

    specs = {key: tf.TensorSpec(info.tensor_shape, info.dtype) for key, info in signature.inputs.items()}
    return tf.function(serve, autograph=False).get_concrete_function(**specs)


def _get_asset_paths(meta_graph: Any, directory: Path) -> dict[str, str]:
    """Returns the path to feed for each asset tensor of `meta_graph`. Older models list assets in a collection."""
    if not meta_graph.asset_file_def:
        for packed in meta_graph.collection_def["saved_model_assets"].any_list.value:
            packed.Unpack(meta_graph.asset_file_def.add())
    return {asset.tensor_info.name: str(directory / "assets" / asset.filename) for asset in meta_graph.asset_file_def}


def load_session_model(meta_graph: Any, graph: tf.compat.v1.GraphDef, directory: Path) -> FrozenModel:
    """Restores and freezes `graph`, the serving subgraph of `meta_graph`, from the SavedModel in `directory`."""
    for node in graph.node:
        node.device = ""
        node.attr.pop("_class", None)  # The colocation may refer to a pruned node.
    names = {node.name for node in graph.node}
    signatures = get_serving_signatures(meta_graph)
    assets = {
        tensor: path
        for tensor, path in _get_asset_paths(meta_graph, directory).items()
        if get_node_name(tensor) in names
    }
    with buffer_stderr(), tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph, name="")
        if restore_op := meta_graph.saver_def.restore_op_name:
            session.run(
                restore_op, {meta_graph.saver_def.filename_tensor_name: str(directory / "variables" / "variables")}
            )
        session.run(get_initializers(meta_graph), assets)
        graphs = {name: _freeze_signature(session, signature) for name, signature in signatures.items()}
    return FrozenModel({name: _create_function(graphs[name], signature) for name, signature in signatures.items()})
