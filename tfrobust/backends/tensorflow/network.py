"""`Network`: a TensorFlow model as one frozen graph from images to logits and penultimate activations."""

import dataclasses
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrobust.backends.batching import Batcher, MemoryBudget, get_memory_budget
from tfrobust.backends.output_scores import FEATURES, SAMPLES, SCORES, OutputSpec
from tfrobust.backends.tensorflow.device import read_free_gpu_memory
from tfrobust.backends.tensorflow.graph.frozen_graph import IMAGES, FrozenGraph, StoredGraph
from tfrobust.backends.tensorflow.graph.sampling import build_samples
from tfrobust.backends.tensorflow.precision import disable_tf32
from tfrobust.core.model import InputLayout

NOISY = "noisy"  # The key of an additional graph output of a sampled model: `SCORES` for one sample.
Tensors = dict[str, tf.Tensor]
CompiledFunction = Callable[..., dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A frozen graph that takes float32 images `[N,H,W,C]` in the model's pixel range.

    Attributes:
        graph: The graph, stored in a temporary file.
        layout: The model's input layout.
        output_spec: The conversion from the graph's scores to logits.
        sample_count: The number of samples in a prediction.
        layer_bytes: The size of the largest activation, for one image.
        activation_bytes: The total size of the activations, for one image.
        specified_batch_size: The user's batch size for a forward pass, if any.
    """

    graph: StoredGraph
    layout: InputLayout
    output_spec: OutputSpec
    sample_count: int
    layer_bytes: int
    activation_bytes: int
    specified_batch_size: int | None = None

    @property
    def batch_size(self) -> int:
        """The batch size of a forward pass on the device of this process, which may be a worker of a cluster."""
        return self.specified_batch_size or self._get_memory_budget().fit_forward_batch(self.layer_bytes)

    @property
    def gradient_batch_size(self) -> int:
        """The batch size of a gradient evaluation on the device of this process."""
        return min(self.batch_size, self._get_memory_budget().fit_gradient_batch(self.activation_bytes))

    def _get_memory_budget(self) -> MemoryBudget:
        return get_memory_budget(self.layout.shape, read_free_gpu_memory())

    def _to_logits(self, scores: tf.Tensor) -> tf.Tensor:
        return self.output_spec.to_logits(
            tf.cast(tf.reshape(scores, [-1, self.output_spec.width]), tf.float32), keras.ops
        )

    def build_outputs(self, graph: FrozenGraph, feeds: Mapping[str, tf.Tensor], *, unrolled: bool = False) -> Tensors:
        """Builds the network's outputs inside a `tf.function`.

        Args:
            graph: The network's graph, or a subgraph of it.
            feeds: The images, and any tensors that replace weights.
            unrolled: Whether to compute the samples without a loop.

        Returns:
            "logits" `[S,N,K]`, "plain_logits" `[N,K]` and, if `graph` has them, "features" `[N,D]`.
        """
        keys = [key for key in graph.outputs if key != NOISY]
        tensors = dict(zip(keys, graph.build([graph.outputs[key] for key in keys], feeds), strict=True))
        plain_logits = self._to_logits(tensors[SCORES])
        outputs = {"logits": plain_logits[None], "plain_logits": plain_logits}
        if SAMPLES in tensors:
            outputs["logits"] = tf.transpose(tensors[SAMPLES], [1, 0, 2])
        elif NOISY in graph.outputs:
            logits = self._to_logits(
                build_samples(graph.select_outputs(NOISY), NOISY, feeds, self.sample_count, unrolled=unrolled)
            )
            outputs["logits"] = tf.reshape(logits, [self.sample_count, -1, plain_logits.shape[1]])
        if FEATURES in tensors:
            width = tensors[FEATURES].shape[1:].num_elements()
            shape = [-1, width] if width else [tf.shape(feeds[IMAGES])[0], -1]
            outputs["features"] = tf.cast(tf.reshape(tensors[FEATURES], shape), tf.float32)
        return outputs


def compile_batched(
    build: Callable[..., Tensors], layout: InputLayout, batch_size: int, *extra_specs: tf.TensorSpec
) -> CompiledFunction:
    """Traces `build` once, and returns a function that runs it on arrays in batches.

    Args:
        build: A function of images and any extra inputs. Every input and output has one row per image.
        layout: The model's input layout.
        batch_size: The maximum batch size, unless `layout` fixes it.
        *extra_specs: The specifications of the extra inputs.
    """
    fixed_size = layout.fixed_batch_size
    specs = [tf.TensorSpec([fixed_size, *layout.shape]), *extra_specs]
    function = tf.function(build, autograph=False).get_concrete_function(*specs)
    batcher = Batcher(batch_size, fixed_size, is_padded=True)

    def run_batch(*arrays: np.ndarray) -> dict[str, np.ndarray]:
        result = function(*(tf.constant(array, spec.dtype) for array, spec in zip(arrays, specs, strict=True)))
        return {name: tensor.numpy() for name, tensor in result.items()}

    def run(*arrays: np.ndarray) -> dict[str, np.ndarray]:
        with disable_tf32():
            return batcher.run(run_batch, *arrays)

    return run
