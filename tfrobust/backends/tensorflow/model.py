"""`TensorFlowModel`: a frozen TensorFlow graph as a `Model`."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.backends.output_scores import SCORES
from tfrobust.backends.tensorflow.device import has_gpu
from tfrobust.backends.tensorflow.graph.frozen_graph import IMAGES, FrozenGraph
from tfrobust.backends.tensorflow.graph.gradients import add_straight_through_gradients
from tfrobust.backends.tensorflow.network import CompiledFunction, Network, Tensors, compile_batched
from tfrobust.core.heads import HEADS
from tfrobust.core.model import ModelInfo

_CLASS_INDEX_SPEC = tf.TensorSpec([None], tf.int32)
_CACHED_PROPERTIES = ("_forward_function", "_unsampled_function", "_gradient_function", "_shared_weights")
# Threads take turns on the GPU, so that it holds one batch at a time and each function is traced once.
_gpu_lock = threading.Lock()


@dataclasses.dataclass(eq=False)
class TensorFlowModel:
    """A Keras model or a SavedModel, with the weights that it had when it was opened.

    Functions are compiled on first use and dropped by `release`, so only the model under evaluation uses memory.
    """

    network: Network
    info: ModelInfo

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that `build_graph_outputs` accepts, or None if it accepts any."""
        return self.network.layout.fixed_batch_size

    def build_graph_outputs(self, images: tf.Tensor) -> Tensors:
        """Builds the model's outputs inside a `tf.function`, with constant weights and no sampling loop or random op.

        Args:
            images: float32 `[N,H,W,C]` in the model's pixel range. N may be 0.

        Returns:
            "logits" `[S,N,K]`, "plain_logits" `[N,K]` and, if the model has them, "features" `[N,D]`.
        """
        return self.network.build_outputs(self.network.graph.read(), {IMAGES: images}, unrolled=True)

    def forward(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the logits `[S,N,K]` of `images`, and their penultimate activations `[N,D]` or None."""
        with self._lock_device():
            outputs = self._forward_function(images)
        return outputs["logits"].transpose(1, 0, 2), outputs.get("features")

    def compute_class_scores(self, images: np.ndarray) -> np.ndarray:
        """Returns the scores `[N,K]` of `images` without sampling: at the mean weights, with dropout off."""
        if self.info.sample_count > 1:
            with self._lock_device():
                logits = self._unsampled_function(images)["logits"]
        else:
            logits = self.forward(images)[0][0]
        return HEADS[self.info.head].get_class_logits(logits)

    def compute_margin_gradient(
        self, images: np.ndarray, predicted_classes: np.ndarray, target_classes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the class scores of `images`, and each image's gradient of score[predicted] − score[target]."""
        with self._lock_device():
            outputs = self._gradient_function(images, predicted_classes, target_classes)
        return outputs["scores"], outputs["gradient"]

    def release(self) -> None:
        """Frees the compiled functions and their weights."""
        for name in _CACHED_PROPERTIES:
            vars(self).pop(name, None)

    def _lock_device(self) -> contextlib.AbstractContextManager[Any]:
        return _gpu_lock if has_gpu() else contextlib.nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHED_PROPERTIES}

    @functools.cached_property
    def _shared_weights(self) -> Tensors:
        """The large weights as tensors. TensorFlow copies a constant a dozen times per function, but not a capture."""
        graph = self.network.graph
        return {f"{name}:0": tf.constant(graph.read_weight(name)) for name in graph.kernel_names}

    def get_weight_feeds(self) -> Tensors:
        """Returns the tensors that replace the graph's weights in compiled functions. It is called during tracing."""
        with tf.init_scope():
            return self._shared_weights

    def _build_outputs(self, images: tf.Tensor, rewrite: Callable[[FrozenGraph], FrozenGraph]) -> Tensors:
        feeds = self.get_weight_feeds()
        graph = rewrite(self.network.graph.read(fed_tensors=feeds))
        return self.network.build_outputs(graph, {**feeds, IMAGES: images})

    @functools.cached_property
    def _forward_function(self) -> CompiledFunction:
        def build(images: tf.Tensor) -> Tensors:
            outputs = self._build_outputs(images, lambda graph: graph)
            del outputs["plain_logits"]
            return outputs | {"logits": tf.transpose(outputs["logits"], [1, 0, 2])}

        return compile_batched(build, self.network.layout, self.network.batch_size)

    @functools.cached_property
    def _unsampled_function(self) -> CompiledFunction:
        def build(images: tf.Tensor) -> Tensors:
            return {"logits": self._build_outputs(images, lambda graph: graph.select_outputs(SCORES))["plain_logits"]}

        return compile_batched(build, self.network.layout, self.network.batch_size)

    @functools.cached_property
    def _gradient_function(self) -> CompiledFunction:
        def rewrite(graph: FrozenGraph) -> FrozenGraph:
            return add_straight_through_gradients(graph.select_outputs(SCORES))

        def build(images: tf.Tensor, predicted_classes: tf.Tensor, target_classes: tf.Tensor) -> Tensors:
            logits = self._build_outputs(images, rewrite)["plain_logits"]
            scores = HEADS[self.info.head].get_class_logits(logits)
            class_count = self.info.class_count
            margin_weights = tf.one_hot(predicted_classes, class_count) - tf.one_hot(target_classes, class_count)
            [gradient] = tf.gradients(scores, images, margin_weights, unconnected_gradients="zero")
            return {"scores": scores, "gradient": tf.convert_to_tensor(gradient)}

        network = self.network
        return compile_batched(build, network.layout, network.gradient_batch_size, _CLASS_INDEX_SPEC, _CLASS_INDEX_SPEC)
