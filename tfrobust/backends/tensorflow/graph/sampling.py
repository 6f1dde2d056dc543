"""Sampled predictions, as in Flipout and Monte Carlo dropout, with noise that is drawn when the model is opened.

All images share a sample's noise, so each sample is one deterministic network. A prediction then does not depend on
the image's index in its batch, and the graph has no random op, which TensorFlow Lite could not run.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from scipy import special

from tfrobust.backends.tensorflow.graph.data_path import DataPath
from tfrobust.backends.tensorflow.graph.frozen_graph import (
    IMAGES,
    SAMPLE_INDEX,
    FrozenGraph,
    NodeDef,
    create_constant,
    create_node,
    find_called_functions,
    get_node_name,
    get_tensor_name,
)
from tfrobust.backends.tensorflow.graph.output_tensors import LINEAR_OPS
from tfrobust.core.errors import InputError

# Each sample reads its noise from one stream, at most this far after the previous sample's offset. Long draws are thus
# overlapping, shifted windows, and many samples need little more memory than one.
_MAX_STRIDE = 1021
_Sampler = Callable[[np.random.Generator, int], np.ndarray]
_SAMPLERS: dict[str, _Sampler] = {
    "RandomUniform": lambda rng, count: rng.random(count, np.float32),
    "RandomUniformFullInt": lambda rng, count: rng.integers(2**64, size=count, dtype=np.uint64),
    "RandomNormal": lambda rng, count: rng.standard_normal(count, np.float32),
    "RandomStandardNormal": lambda rng, count: rng.standard_normal(count, np.float32),
    "TruncatedNormal": lambda rng, count: special.ndtri(rng.uniform(special.ndtr(-2), special.ndtr(2), count)),
}


def _get_sampler(operation: tf.Operation) -> _Sampler | None:
    """Returns the NumPy sampler with the distribution of `operation`, or None if it is unsupported."""
    distribution = operation.type.removeprefix("Stateless").removesuffix("V2")
    if distribution == "RandomUniformInt":
        low, high = (tf.get_static_value(bound) for bound in operation.inputs[-2:])
        return lambda rng, count: rng.integers(low, high, count)
    return _SAMPLERS.get(distribution)


def _is_random_op(op_type: str) -> bool:
    keywords = ("Random", "TruncatedNormal", "Multinomial", "SampleDistorted")
    return any(keyword in op_type for keyword in keywords) and "Get" not in op_type


def is_random(graph: FrozenGraph) -> bool:
    """Returns whether `graph` has a random op outside its loops and conditionals."""
    return any(_is_random_op(node.op) for node in graph.definition.node)


def _create_random_op_error(node: NodeDef) -> InputError:
    return InputError(
        f"The model draws random numbers in inference, and they cannot be precomputed ({node.op} in {node.name}). "
        "If an augmentation or dropout layer runs in training mode, save the model without that layer."
    )


def require_no_random_loops(graph: FrozenGraph) -> None:
    """Raises `InputError` if `graph` has a random op inside a loop or a conditional."""
    for function in find_called_functions(graph.definition.node, graph.definition.library):
        for node in function.node_def:
            if _is_random_op(node.op):
                raise _create_random_op_error(node)


def require_no_augmentation(graph: FrozenGraph, data_path: DataPath) -> None:
    """Raises `InputError` if noise alters the images before the first linear op. No fixed draw would be typical."""
    noise_origins: dict[str, str] = {}
    hidden_nodes: set[str] = set()
    for node in graph.definition.node:
        sources = [get_node_name(source) for source in node.input]
        if node.op in LINEAR_OPS or hidden_nodes.intersection(sources):
            hidden_nodes.add(node.name)
        elif _is_random_op(node.op) and not any(keyword in node.name.lower() for keyword in ("dropout", "flipout")):
            noise_origins[node.name] = node.name.rpartition("PartitionedCall/")[2].rpartition("/")[0] or node.name
        elif origin := next((noise_origins[source] for source in sources if source in noise_origins), None):
            noise_origins[node.name] = origin
            if f"{node.name}:0" in data_path.indices:
                raise InputError(
                    f"Random augmentation is active in inference ({origin}), so predictions are nondeterministic. "
                    "Pass the .keras file instead of a SavedModel, and do not call such a layer with training=True."
                )


def precompute_noise(graph: FrozenGraph, sample_count: int, seed: int) -> FrozenGraph:
    """Replaces each random op by precomputed noise.

    Args:
        graph: The graph, which is modified.
        sample_count: The number of samples to draw noise for.
        seed: The seed of the noise.

    Returns:
        A graph that computes sample 0, unless another index is fed as `SAMPLE_INDEX`.

    Raises:
        InputError: If a random op has an unsupported distribution or a dynamic shape.
    """
    imported_graph = graph.to_tf_graph()
    nodes = graph.definition.node
    batch_size = imported_graph.get_tensor_by_name(IMAGES).shape[0]
    random_nodes = [node for node in nodes if _is_random_op(node.op)]
    nodes.append(create_constant(get_node_name(SAMPLE_INDEX), np.array([0], np.int32)))
    for index, node in enumerate(random_nodes):
        operation = imported_graph.get_operation_by_name(node.name)
        name = node.name
        sampler = _get_sampler(operation)
        result = operation.outputs[0]
        if sampler is None or result.shape.rank is None or not result.shape[1:].is_fully_defined():
            raise _create_random_op_error(node)
        shape = [1 if axis == 0 and size == batch_size else size or 1 for axis, size in enumerate(result.shape)]
        count = math.prod(shape)
        rng = np.random.default_rng([seed, index])
        stride = min(count, _MAX_STRIDE)
        length = count + (sample_count - 1) * stride
        stream = sampler(rng, length)
        graph.add_weight(f"{name}/stream", stream.astype(result.dtype.as_numpy_dtype))
        constants = {"stride": [stride], "count": [count], "shape": shape}
        nodes.extend(create_constant(f"{name}/{key}", np.array(value, np.int32)) for key, value in constants.items())
        nodes.append(create_node(f"{name}/start", "Mul", [get_node_name(SAMPLE_INDEX), f"{name}/stride"], T=tf.int32))
        slice_inputs = [f"{name}/{suffix}" for suffix in ("stream", "start", "count")]
        nodes.append(create_node(f"{name}/noise", "Slice", slice_inputs, T=result.dtype, Index=tf.int32))
        node.CopyFrom(create_node(name, "Reshape", [f"{name}/noise", f"{name}/shape"], T=result.dtype, Tshape=tf.int32))
    return graph.with_outputs(graph.outputs)


def _find_shared_tensors(graph: FrozenGraph) -> list[str]:
    """Returns the last tensors of `graph` that depend on the images but not on the sample index."""
    image_nodes = {get_node_name(IMAGES)}
    noisy_nodes = {get_node_name(SAMPLE_INDEX)}
    shared_tensors: dict[str, None] = {}
    for node in graph.definition.node:
        sources = {get_tensor_name(source): get_node_name(source) for source in node.input}
        if noisy_nodes.intersection(sources.values()):
            noisy_nodes.add(node.name)
            shared_tensors |= {tensor: None for tensor, source in sources.items() if source in image_nodes}
        elif image_nodes.intersection(sources.values()):
            image_nodes.add(node.name)
    return list(shared_tensors)


def build_samples(
    graph: FrozenGraph, output_key: str, feeds: Mapping[str, tf.Tensor], sample_count: int, *, unrolled: bool
) -> tf.Tensor:
    """Builds an output for every sample, stacked on a new first axis. Ops before the noise are computed once.

    Args:
        graph: A result of `precompute_noise`.
        output_key: The key of the output in `graph`.
        feeds: The images, and any tensors that replace weights.
        sample_count: The number of samples.
        unrolled: Whether to avoid a loop. A loop compiles faster and uses less memory, but converts to fewer formats.
    """
    names = _find_shared_tensors(graph)
    feeds = {**feeds, **dict(zip(names, graph.build(names, feeds), strict=True))}

    def build_sample(index: tf.Tensor) -> tf.Tensor:
        return tf.cast(graph.build([graph.outputs[output_key]], {**feeds, SAMPLE_INDEX: index})[0], tf.float32)

    if unrolled:
        feeds = {f"{name}:0": tf.constant(value) for name, value in graph.weights.items()} | feeds
        return tf.stack([build_sample(tf.constant([index])) for index in range(sample_count)])
    return tf.map_fn(
        build_sample, tf.range(sample_count)[:, None], fn_output_signature=tf.float32, parallel_iterations=1
    )
