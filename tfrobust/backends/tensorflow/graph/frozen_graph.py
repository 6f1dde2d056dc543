"""`FrozenGraph`: a graph without variables. Its weights are stored separately, so rewriting it does not copy them."""

import dataclasses
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat.v1 import GraphDef, NodeDef

from tfrobust.backends.spooled_bytes import SpooledBytes
from tfrobust.backends.tensorflow.private_api import register_functions, set_gradient

IMAGES = "images:0"
SAMPLE_INDEX = "tfrobust_sample:0"  # In a graph with fixed noise, the index of the sample to compute.
_MIN_KERNEL_BYTES = 2**16
_NON_WEIGHT_TYPES = (tf.int32, tf.int64, tf.string, tf.variant, tf.resource)


def get_node_name(tensor: str) -> str:
    """Returns the name of the node that produces `tensor`."""
    return tensor.removeprefix("^").split(":")[0]


def get_tensor_name(source: str) -> str:
    """Returns the node input `source` in the form `node:index`."""
    return source if ":" in source else f"{source}:0"


def get_data_inputs(node: NodeDef) -> list[str]:
    """Returns the inputs of `node` without its control dependencies."""
    return [source for source in node.input if not source.startswith("^")]


def list_all_nodes(graph: GraphDef) -> list[NodeDef]:
    """Returns the nodes of `graph` and of the functions in its library."""
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def get_function_references(node: NodeDef) -> list[Any]:
    """Returns the function references in the attributes of `node`, such as a loop body. Each has a `name`."""
    values = [node.attr[key] for key in sorted(node.attr)]
    return [
        reference for value in values for reference in ([value.func] if value.HasField("func") else value.list.func)
    ]


def find_called_functions(nodes: Iterable[NodeDef], library: Any) -> list[Any]:
    """Returns the functions of `library` that `nodes` call, directly or indirectly."""
    functions = {function.signature.name: function for function in library.function}
    reachable = {}
    stack = list(nodes) if functions else []
    while stack:
        node = stack.pop()
        for name in [node.op, *(reference.name for reference in get_function_references(node))]:
            if name in functions and name not in reachable:
                reachable[name] = functions[name]
                stack += functions[name].node_def
    return list(reachable.values())


def iterate_ancestors(
    nodes: Iterable[NodeDef], outputs: Iterable[str], fed_tensors: Collection[str] = ()
) -> Iterator[NodeDef]:
    """Yields the `nodes` that `outputs` depend on, in a topological order that is independent of node names.

    The traversal stops at `fed_tensors`.
    """
    unvisited = {node.name: node for node in nodes}
    stack: list[str | NodeDef] = list(outputs)[::-1]
    while stack:
        item = stack.pop()
        if not isinstance(item, str):
            yield item
        elif (
            get_tensor_name(item) not in fed_tensors and (node := unvisited.pop(get_node_name(item), None)) is not None
        ):
            stack += [node, *reversed(get_data_inputs(node))]


def prune_graph(graph: GraphDef, outputs: Sequence[str], fed_tensors: Collection[str] = ()) -> GraphDef:
    """Returns the subgraph of `graph` from `fed_tensors` to `outputs`, without assertions or state updates."""
    result = GraphDef(versions=graph.versions, node=iterate_ancestors(graph.node, outputs, fed_tensors))
    for node in result.node:
        node.input[:] = get_data_inputs(node)
        node.attr.pop("_class", None)
    result.library.function.extend(find_called_functions(result.node, graph.library))
    for node in list_all_nodes(result):
        node.device = ""
    return result


def create_node(name: str, op_type: str, inputs: Sequence[str] = (), **types: tf.DType) -> NodeDef:
    """Returns a node of type `op_type` whose attributes are the dtypes in `types`."""
    attributes = {key: tf.compat.v1.AttrValue(type=dtype.as_datatype_enum) for key, dtype in types.items()}
    return NodeDef(name=name, op=op_type, input=inputs, attr=attributes)


def create_placeholder(name: str, example: Any) -> NodeDef:
    """Returns a placeholder with the dtype and shape of the array or tensor `example`."""
    node = create_node(name, "Placeholder", dtype=tf.as_dtype(example.dtype))
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(example.shape).as_proto())
    return node


def create_constant(name: str, value: np.ndarray) -> NodeDef:
    """Returns a Const node that holds `value`."""
    node = create_node(name, "Const", dtype=tf.as_dtype(value.dtype))
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    return node


def rename_functions(graph: GraphDef) -> None:
    """Gives the functions of `graph` unique names. Names are global to a process, and graphs may come from others."""
    suffix = uuid.uuid4().hex
    names = {function.signature.name: f"{function.signature.name}_{suffix}" for function in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in list_all_nodes(graph):
        node.op = names.get(node.op, node.op)
        for reference in get_function_references(node):
            reference.name = names.get(reference.name, reference.name)


def remove_custom_gradients(graph: GraphDef) -> None:
    """Removes the custom gradients of `graph`, such as swish's, which refer to Python code that freezing discards."""
    for node in list_all_nodes(graph):
        set_gradient(node, None)


@dataclasses.dataclass(frozen=True, eq=False)
class FrozenGraph:
    """A function of the tensor `IMAGES`.

    Attributes:
        definition: The nodes. Each weight is a placeholder.
        weights: The value of each weight, by placeholder name.
        outputs: The name of each output tensor, by output key.
    """

    definition: GraphDef
    weights: dict[str, np.ndarray]
    outputs: dict[str, str]

    def with_outputs(self, outputs: Mapping[str, str]) -> "FrozenGraph":
        """Returns a copy that is pruned to `outputs`, with its nodes in the order of `iterate_ancestors`."""
        definition = prune_graph(self.definition, [IMAGES, *outputs.values()])
        weights = {node.name: self.weights[node.name] for node in definition.node if node.name in self.weights}
        return FrozenGraph(definition, weights, dict(outputs))

    def select_outputs(self, *keys: str) -> "FrozenGraph":
        """Returns a copy that is pruned to the outputs `keys`. Keys that the graph lacks are ignored."""
        return self.with_outputs({key: self.outputs[key] for key in keys if key in self.outputs})

    def add_weight(self, name: str, value: np.ndarray) -> str:
        """Adds a weight with the given `name` and `value`, and returns `name`."""
        self.definition.node.append(create_placeholder(name, value))
        self.weights[name] = value
        return name

    def get_kernel_names(self) -> list[str]:
        """Returns the names of the large weights."""
        return [name for name, value in self.weights.items() if value.nbytes >= _MIN_KERNEL_BYTES]

    def count_weight_bytes(self) -> int:
        """Returns the size of the weights, constants and StableHLO programs, excluding integer shapes and indices."""
        total = sum(value.nbytes for value in self.weights.values())
        for node in list_all_nodes(self.definition):
            if node.op == "XlaCallModule":
                total += len(node.attr["module"].s)
            elif node.op == "Const" and (dtype := tf.as_dtype(node.attr["dtype"].type)) not in _NON_WEIGHT_TYPES:
                total += tf.TensorShape(node.attr["value"].tensor.tensor_shape).num_elements() * dtype.size
        return total

    def to_tf_graph(self) -> tf.Graph:
        """Returns the graph as a `tf.Graph`, which provides the shapes and consumers of tensors."""
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(GraphDef.FromString(self.definition.SerializeToString()), name="")
        return graph

    def build(self, tensors: Sequence[str], feeds: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Builds the named `tensors` inside a `tf.function`.

        Args:
            tensors: The names of the tensors to compute.
            feeds: Tensors that replace the graph's tensors, by name. Weights that are not fed become constants.
        """
        definition = prune_graph(self.definition, tensors, feeds)
        weight_names = [node.name for node in definition.node if node.name in self.weights]
        input_map = {f"{name}:0": tf.constant(self.weights[name]) for name in weight_names}
        placeholder_names: dict[str, str] = {}

        def resolve_input(source: str) -> str:
            name = get_tensor_name(source)
            return (
                placeholder_names.setdefault(name, f"tfrobust_fed_{len(placeholder_names)}:0")
                if name in feeds
                else source
            )

        for node in definition.node:
            node.input[:] = [resolve_input(source) for source in node.input]
        output_names = [resolve_input(name) for name in tensors]
        for name, placeholder_name in placeholder_names.items():
            input_map[placeholder_name] = tf.identity(feeds[name])  # This captures a tensor from outside the function.
            definition.node.append(create_placeholder(get_node_name(placeholder_name), input_map[placeholder_name]))
        register_functions(definition.library)
        return tf.graph_util.import_graph_def(definition, input_map, output_names)


class StoredGraph:
    """A frozen graph in a temporary file, so that memory use does not grow with the number of models.

    Attributes:
        kernel_names: The names of its large weights.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        self._definition = SpooledBytes([graph.definition.SerializeToString()])
        self._weights = SpooledBytes(value.tobytes() for value in graph.weights.values())
        self._weight_specs = {
            name: (index, value.dtype, value.shape) for index, (name, value) in enumerate(graph.weights.items())
        }
        self._outputs = graph.outputs
        self.kernel_names = graph.get_kernel_names()

    def read_weight(self, name: str) -> np.ndarray:
        """Reads the weight `name`."""
        index, dtype, shape = self._weight_specs[name]
        return np.frombuffer(self._weights[index], dtype).reshape(shape)

    def read(self, fed_tensors: Collection[str] = ()) -> FrozenGraph:
        """Returns a mutable copy of the graph. The weights in `fed_tensors` are omitted, and must be fed."""
        weights = {name: self.read_weight(name) for name in self._weight_specs if f"{name}:0" not in fed_tensors}
        return FrozenGraph(GraphDef.FromString(self._definition[0]), weights, dict(self._outputs))
