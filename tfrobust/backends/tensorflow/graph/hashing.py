"""Content hashes of graphs, which are independent of the names of nodes and functions."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfrobust.backends.tensorflow.graph.frozen_graph import (
    SAMPLE_INDEX,
    FrozenGraph,
    NodeDef,
    get_data_inputs,
    get_node_name,
    get_tensor_name,
    iterate_ancestors,
)
from tfrobust.backends.tensorflow.private_api import is_stateful

# These are marked as stateful because their bodies may be. The bodies are hashed separately.
_CALL_OPS = {"While", "If", "Case", "StatefulPartitionedCall", "XlaCallModule"}
_PYTHON_OPS = {"PyFuncStateless", "EagerPyFunc", "PyFunc"}
_IGNORED_ATTRIBUTES = {"message", "shared_name", "container", "config_proto", "config", "executor_type"}


def _hash(*chunks: bytes) -> bytes:
    return hashlib.sha256(b"".join(len(chunk).to_bytes(8) + chunk for chunk in chunks)).digest()


class _Hasher:
    """Hashes each node from its op, its attributes and the hashes of its inputs.

    Attributes:
        is_pure: False once a node that runs Python code or reads state has been hashed.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        self._functions = {function.signature.name: function for function in graph.definition.library.function}
        self.is_pure = True

    def hash_nodes(
        self, nodes: Iterable[NodeDef], outputs: Iterable[str], leaf_hashes: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """Returns the hash of every ancestor of `outputs` in `nodes` by name, starting from `leaf_hashes`."""
        hashes = dict(leaf_hashes)
        for node in iterate_ancestors(nodes, outputs):
            if node.name not in hashes:
                inputs = [self.hash_tensor(source, hashes) for source in get_data_inputs(node)]
                hashes[node.name] = _hash(self._hash_op(node.op), *self._hash_attributes(node), *inputs)
        return hashes

    def hash_tensor(self, name: str, hashes: Mapping[str, bytes]) -> bytes:
        return hashes[get_node_name(name)] + get_tensor_name(name).partition(":")[2].encode()

    def _hash_op(self, name: str) -> bytes:
        if name in self._functions:
            return self._hash_function(name)
        if name in _PYTHON_OPS or (name not in _CALL_OPS and is_stateful(name)):
            self.is_pure = False
        return name.encode()

    def _hash_attributes(self, node: NodeDef) -> Iterable[bytes]:
        for key in sorted(node.attr):
            if not key.startswith("_") and key not in _IGNORED_ATTRIBUTES:
                value = node.attr[key]
                functions = [value.func] if value.HasField("func") else value.list.func
                content = [self._hash_function(function.name) for function in functions] or [value.SerializeToString()]
                yield _hash(key.encode(), *content)

    def _hash_function(self, name: str) -> bytes:
        function = self._functions[name]
        arguments = {
            argument.name: _hash(str(index).encode()) for index, argument in enumerate(function.signature.input_arg)
        }
        results = [function.ret[argument.name] for argument in function.signature.output_arg]
        hashes = self.hash_nodes(function.node_def, results, arguments)
        return _hash(*(self.hash_tensor(result, hashes) for result in results))


def _hash_weight(value: Any) -> bytes:
    content = hashlib.sha256(np.ascontiguousarray(value).view(np.uint8).data).digest()
    return _hash(f"{value.dtype}{value.shape}".encode(), content)


def deduplicate_and_hash(graph: FrozenGraph) -> tuple[FrozenGraph, str | None]:
    """Eliminates the common subexpressions of `graph`, and hashes its ops, attributes and weights.

    Returns:
        The deduplicated graph and its digest. If `graph` runs Python code or reads state, no digest can determine its
        outputs, and the result is `graph` and None.
    """
    hasher = _Hasher(graph)
    weights = {name: _hash_weight(value) for name, value in graph.weights.items()}
    hashes = hasher.hash_nodes(
        graph.definition.node, graph.outputs.values(), weights | {get_node_name(SAMPLE_INDEX): b"sample"}
    )
    if not hasher.is_pure:
        return graph, None
    digest = _hash(*(key.encode() + hasher.hash_tensor(name, hashes) for key, name in sorted(graph.outputs.items())))
    canonical_names: dict[bytes, str] = {}

    def get_canonical_tensor(source: str) -> str:
        name = get_node_name(source)
        return canonical_names.setdefault(hashes[name], name) + source.removeprefix(name)

    for node in graph.definition.node:
        node.input[:] = [get_canonical_tensor(source) for source in node.input]
    return graph.with_outputs({key: get_canonical_tensor(name) for key, name in graph.outputs.items()}), digest.hex()
