"""Builds a `Network` from a model: traces it, freezes it, and finds its logits and penultimate activations."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.backends.batching import choose_batch_size_by_pixels, estimate_layer_bytes
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.model_files import EXPORTED_FEATURES, EXPORTED_LOGITS, EXPORTED_SAMPLES
from tfrobust.backends.output_scores import (
    FEATURES,
    SAMPLES,
    SCORES,
    OutputSpec,
    choose_output,
    compute_sample_outputs,
    get_score_width,
    infer_output_spec,
)
from tfrobust.backends.tensorflow.device import get_device_name
from tfrobust.backends.tensorflow.graph import gradients, output_tensors, sampling
from tfrobust.backends.tensorflow.graph.constant_folding import fold_constants
from tfrobust.backends.tensorflow.graph.data_path import DataPath
from tfrobust.backends.tensorflow.graph.freezing import freeze
from tfrobust.backends.tensorflow.graph.frozen_graph import (
    IMAGES,
    FrozenGraph,
    StoredGraph,
    create_node,
    get_node_name,
    list_all_nodes,
)
from tfrobust.backends.tensorflow.graph.hashing import deduplicate_and_hash
from tfrobust.backends.tensorflow.graph.lowering import lower_operations
from tfrobust.backends.tensorflow.network import NOISY, Network, Tensors, compile_batched
from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.backends.tensorflow.tracing import (
    FLOAT_INPUT,
    TYPED_INPUT,
    ModelInterface,
    get_interface,
    is_dropout,
    make_stateless,
)
from tfrobust.core.errors import CheckSkippedError, InputError, as_input_error
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.hashing import compute_digest
from tfrobust.core.heads import HEADS, parse_head_name
from tfrobust.core.model import FeatureLayer, InputLayout, ModelInfo, ModelSpec
from tfrobust.core.preprocessing import format_shape
from tfrobust.layers import FlipoutLayer


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkBuilder:
    """Builds the `Network` of one model.

    Attributes:
        model: A Keras model or a loaded SavedModel.
        interface: The interface of `model`.
        layout: The input layout of `model`.
        spec: The user's options, with the resolved preprocessing and head.
        data: Sample images, for outputs whose type the graph does not determine.
        export: The export record, if `model` is a tfrobust export. The outputs of an export are identified by name.
        is_live: Whether the weights will change. If so, no constant is derived from them and nothing is sampled.
    """

    model: Any
    interface: ModelInterface
    layout: InputLayout
    spec: ModelSpec
    data: DataInfo
    export: ExportRecord | None = None
    is_live: bool = False

    def build(self) -> tuple[Network, ModelInfo, dict[str, tf.Variable]]:
        """Returns the network, the `ModelInfo` derived from its graph, and the source variable of each weight tensor.

        Raises:
            InputError: If the model does not run, is not a classifier, or has randomness that cannot be fixed.
        """
        function = self._trace_model()
        traced_outputs = function.structured_outputs
        scores = traced_outputs[SCORES]
        shape = None if scores.shape.rank is None else tuple(scores.shape)
        score_width = get_score_width(shape, scores.dtype.name, is_score_dtype=scores.dtype.is_floating)
        graph, variables = freeze(function)
        if self.interface.dtype != tf.float32:
            graph = _bypass_input_cast(graph)
        plain_graph = graph.select_outputs(SCORES, FEATURES)
        data_path = DataPath(plain_graph, self.interface.layer_names)
        is_random = sampling.is_random(plain_graph)
        self._validate_graph(graph, plain_graph, data_path)

        logits = self._find_logits(data_path, plain_graph.outputs[SCORES], score_width)
        activations, no_features_reason = self._find_activations(data_path, plain_graph, logits.tensor)
        graph = self._set_outputs(graph, logits.tensor, activations, score_width, is_random=is_random)
        if SAMPLES in traced_outputs:
            sample_count = traced_outputs[SAMPLES].shape[1]
        else:
            sample_count = self.spec.sample_count if NOISY in graph.outputs else 1
        if sampling.is_random(graph):
            graph = sampling.precompute_noise(graph, sample_count, self.spec.seed)

        output_spec = logits.output_spec or self._infer_output_spec(graph)
        stored_head = parse_head_name(logits.tensor.op.name) if output_spec.head == "softmax" else None
        head = output_spec.resolve_head(self.spec.head or stored_head)
        features = self._describe_feature_layer(graph, activations) if activations else None
        digest = None
        if not self.is_live:
            graph, digest = deduplicate_and_hash(fold_constants(graph))
        if digest:
            always_positive = features and features.always_positive
            digest = compute_digest(digest, output_spec.to_digest_record(), head, sample_count, always_positive)
        graph = lower_operations(graph)
        activation_sizes = _measure_activations(plain_graph, data_path, self.layout)
        network = Network(
            StoredGraph(graph), self.layout, output_spec, sample_count, *activation_sizes, self.spec.batch_size
        )
        if self.interface.encoding:
            no_gradient_reason: str | None = "the model takes encoded files, which have no gradient"
        else:
            no_gradient_reason = gradients.find_no_gradient_reason(
                graph.select_outputs(SCORES), data_path, logits.tensor
            )
        info = ModelInfo(
            shape=self.layout.shape,
            layout=self.layout,
            class_count=max(2, score_width) - HEADS[head].extra_logit_count,
            head=head,
            digest=digest,
            sample_count=sample_count,
            batch_size=network.batch_size,
            device=get_device_name(),
            features=features,
            no_features_reason=no_features_reason,
            no_gradient_reason=no_gradient_reason,
            rounds_values=gradients.has_rounding(data_path),
            batch_dependence_cause=data_path.describe_batch_statistic(),
            is_exportable=not any(node.op.startswith("CudnnRNN") for node in list_all_nodes(graph.definition)),
            size_bytes=plain_graph.count_weight_bytes() or None,
            notes=self._create_notes(output_spec, sample_count, is_random=is_random),
        )
        return network, info, variables

    def _validate_graph(self, graph: FrozenGraph, plain_graph: FrozenGraph, data_path: DataPath) -> None:
        if plain_graph.outputs[SCORES] not in data_path.indices:
            raise InputError("The model's output does not depend on its input. Pass an image classifier.")
        if not self.export:
            sampling.require_no_augmentation(plain_graph, data_path)
            sampling.require_no_random_loops(graph)

    def _set_outputs(
        self,
        graph: FrozenGraph,
        logits: tf.Tensor,
        activations: output_tensors.Activations | None,
        score_width: int,
        *,
        is_random: bool,
    ) -> FrozenGraph:
        """Returns a copy of `graph` whose outputs are `logits`, `activations` and any sampled logits."""
        outputs = graph.outputs | {SCORES: logits.name}
        if activations:
            outputs[FEATURES] = activations.add_to_graph(graph.definition)
        if NOISY in outputs:
            noisy_path = DataPath(graph.select_outputs(NOISY))
            outputs[NOISY] = self._find_logits(noisy_path, outputs[NOISY], score_width).tensor.name
        elif is_random and self.spec.mc_dropout and not self.export:
            outputs[NOISY] = logits.name
        return graph.with_outputs(outputs)

    def _translate_run_errors(self) -> AbstractContextManager[None]:
        return as_input_error(f"The model does not run on images of {format_shape(self.layout.shape)}")

    def _trace_model(self) -> Any:
        """Returns a concrete function of images whose outputs are among `SCORES`, `FEATURES`, `NOISY` and `SAMPLES`."""
        layers = [] if self.is_live else list_layers(self.model)
        has_dropout = self.spec.mc_dropout and any(map(is_dropout, layers))
        is_sampled = has_dropout or any(isinstance(layer, FlipoutLayer) for layer in layers)

        def compute_scores(images: tf.Tensor, *, noisy: bool) -> tf.Tensor:
            with make_stateless(self.model, dropout=noisy and has_dropout, flipout=noisy):
                output = choose_output(self.interface.build_outputs(images, self.layout), self.spec.output)
            return output[None] if self.interface.declared_shape == () and output.shape.rank == 1 else output

        def infer(images: tf.Tensor) -> Tensors:
            if self.export:
                return self._call_export(images, self.export)
            outputs = {SCORES: compute_scores(images, noisy=False)}
            return outputs | {NOISY: compute_scores(images, noisy=True)} if is_sampled else outputs

        images = tf.TensorSpec([self.layout.fixed_batch_size, *self.layout.shape], name=get_node_name(IMAGES))
        with self._translate_run_errors():
            return tf.function(infer, autograph=False).get_concrete_function(images)

    def _call_export(self, images: tf.Tensor, record: ExportRecord) -> Tensors:
        served_outputs = self.interface.build_outputs(images, self.layout)
        outputs = {SCORES: served_outputs[EXPORTED_LOGITS]}
        if record.layer:
            outputs[FEATURES] = served_outputs[EXPORTED_FEATURES]
        if EXPORTED_SAMPLES in self.model.signatures:
            samples_interface = get_interface(self.model, EXPORTED_SAMPLES)
            outputs[SAMPLES] = samples_interface.build_outputs(images, self.layout)[EXPORTED_LOGITS]
        return outputs

    def _find_logits(self, data_path: DataPath, output_name: str, score_width: int) -> output_tensors.LogitsTensor:
        tensor = data_path.graph.get_tensor_by_name(output_name)
        if self.export:
            return output_tensors.LogitsTensor(tensor, OutputSpec(score_width))
        return output_tensors.find_logits(data_path, tensor, score_width)

    def _find_activations(
        self, data_path: DataPath, graph: FrozenGraph, logits: tf.Tensor
    ) -> tuple[output_tensors.Activations | None, str | None]:
        """Returns the activations to use as features and None, or None and the reason why there are none."""
        try:
            if self.spec.layer:
                return output_tensors.find_layer_activations(data_path, self.spec.layer), None
            if not self.export:
                return output_tensors.find_penultimate(data_path, logits), None
        except CheckSkippedError as reason:
            return None, str(reason)
        if not self.export.layer:
            return None, self.export.no_features
        features = data_path.graph.get_tensor_by_name(graph.outputs[FEATURES])
        return output_tensors.Activations(features, self.export.layer, self.export.always_positive), None

    def _compile_output(self, graph: FrozenGraph, key: str) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function that computes the output `key` of `graph` for a few images, flattened to one row each."""

        def build(images: tf.Tensor) -> Tensors:
            [tensor] = lower_operations(graph).build([graph.outputs[key]], {IMAGES: images})
            return {key: tf.reshape(tf.cast(tensor, tf.float32), [tf.shape(images)[0], -1])}

        run = compile_batched(
            build, self.layout, self.spec.batch_size or choose_batch_size_by_pixels(self.layout.shape)
        )
        return lambda images: run(images)[key]

    def _infer_output_spec(self, graph: FrozenGraph) -> OutputSpec:
        """Infers the type of the scores of `graph`, such as logits or probabilities, from their sample values."""
        images = self.data.get_sample_images(self.layout.shape)
        with self._translate_run_errors():
            run = self._compile_output(graph, SCORES)

        def compute_outputs(gain: float) -> list[np.ndarray]:
            with self._translate_run_errors():
                return compute_sample_outputs(run, images * gain, self.spec.preprocessing)

        return infer_output_spec(compute_outputs(1), self.spec.head, compute_outputs)

    def _describe_feature_layer(self, graph: FrozenGraph, activations: output_tensors.Activations) -> FeatureLayer:
        width = (activations.pooling[-1].result if activations.pooling else activations.tensor).shape[1:].num_elements()
        width = (
            width or self._compile_output(graph, FEATURES)(self.data.get_sample_images(self.layout.shape)[:1]).shape[1]
        )
        return FeatureLayer(activations.layer_name, width, activations.always_positive)

    def _create_notes(self, output_spec: OutputSpec, sample_count: int, *, is_random: bool) -> tuple[str, ...]:
        notes = [output_spec.note] if output_spec.note else []
        if is_random and sample_count == 1:
            notes.append(
                "The model draws random numbers in inference, for example from dropout in training mode. Its metrics "
                "describe one fixed draw, which --seed selects. Pass --mc_dropout to average over many draws."
            )
        elif self.spec.mc_dropout and not (is_random or self.export or any(map(is_dropout, list_layers(self.model)))):
            notes.append("The model has no dropout layer to sample, so --mc_dropout does not apply.")
        return tuple(notes)


def _measure_activations(graph: FrozenGraph, data_path: DataPath, layout: InputLayout) -> tuple[int, int]:
    """Returns the bytes per image of the largest activation of `graph`, and of all of its activations."""
    if not all(tensor.shape[1:].is_fully_defined() for tensor in data_path.tensors):
        # Dense layers on sequences compute their output shapes, which are static only with a static batch size.
        static_graph = graph.select_outputs(SCORES)
        static_graph.definition.node[0].attr["shape"].shape.dim[0].size = layout.fixed_batch_size or 1
        data_path = DataPath(static_graph)
    activation_sizes = [_count_bytes_per_image(tensor, layout) for tensor in data_path.tensors]
    layer_bytes = max(activation_sizes)
    # The sizes of the activations inside control flow and compiled programs are unknown.
    if any(
        tensor.op.type in output_tensors.CONTROL_FLOW_OPS | output_tensors.OPAQUE_OPS for tensor in data_path.tensors
    ):
        layer_bytes = max(layer_bytes, estimate_layer_bytes(layout.shape))
    return layer_bytes, sum(activation_sizes)


def _count_bytes_per_image(tensor: tf.Tensor, layout: InputLayout) -> int:
    if tensor.op.type in output_tensors.VIEW_OPS or tensor.shape.rank is None:
        return 0
    return 4 * math.prod(length or 1 for length in tensor.shape) // (layout.fixed_batch_size or 1)


def _bypass_input_cast(graph: FrozenGraph) -> FrozenGraph:
    """Bypasses a uint8 or float16 input of `graph` that is immediately cast to float32.

    The model's metrics are then comparable with those of float models, which do not round small perturbations.
    """
    float_input = IMAGES
    typed_inputs = set()
    for node in graph.definition.node:
        if node.name.startswith(FLOAT_INPUT):
            float_input = node.name
        elif node.name.startswith(TYPED_INPUT) or (
            node.op == "Identity" and get_node_name(node.input[0]) in typed_inputs
        ):
            typed_inputs.add(node.name)
        elif (
            node.op == "Cast" and get_node_name(node.input[0]) in typed_inputs and node.attr["DstT"].type == tf.float32
        ):
            node.CopyFrom(create_node(node.name, "Identity", [float_input], T=tf.float32))
    return graph.with_outputs(graph.outputs)
