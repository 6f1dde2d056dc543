"""Infers what the output of a `.tflite` or `.onnx` file holds, from the final operations of its graph."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from tfrobust.backends.forward_only_model import Engine
from tfrobust.backends.output_scores import OutputKind, OutputSpec, create_probability_spec, infer_output_spec


class OperationType(enum.Enum):
    """What an operation does to class scores. `SCALE_OR_POOL` includes adding a bias."""

    IDENTITY = enum.auto()
    SCALE_OR_POOL = enum.auto()
    AFFINE = enum.auto()
    SOFTMAX = enum.auto()
    LOG_SOFTMAX = enum.auto()
    SIGMOID = enum.auto()


class Operation[Tensor](NamedTuple):
    """An operation with one input, `source`, that depends on the images.

    Attributes:
        type: What it does to class scores.
        source: That input.
        step: The quantization scale of its result, or 0 for a float.
    """

    type: OperationType
    source: Tensor
    step: float = 0.0


_ACTIVATIONS = {
    OperationType.SOFTMAX: lambda logits: special.softmax(logits, axis=1),
    OperationType.LOG_SOFTMAX: lambda logits: special.log_softmax(logits, axis=1),
    OperationType.SIGMOID: special.expit,
}


def _find_producer[Tensor](
    producers: Mapping[Tensor, Operation[Tensor]], tensor: Tensor, *skipped_types: OperationType
) -> Operation[Tensor] | None:
    """Returns the nearest operation upstream of `tensor` whose type is not in `skipped_types`, or None."""
    for _ in producers:  # Bounded, since a corrupt file could contain a cycle.
        operation = producers.get(tensor)
        if operation is None or operation.type not in skipped_types:
            return operation
        tensor = operation.source
    return None


def resolve_output[Tensor, EngineType: Engine](
    producers: Mapping[Tensor, Operation[Tensor]],
    output: Tensor,
    create_engine: Callable[[Tensor], EngineType],
    compute_scores: Callable[[Engine, float], list[np.ndarray]],
    specified_head: str | None,
) -> tuple[EngineType, OutputSpec]:
    """Returns an engine for the tensor that is nearest to the logits, and the specification of that tensor.

    Logits are read before a final softmax or sigmoid, as for a Keras model. A quantized activation is kept, since its
    rounding is part of the deployed model's behavior.

    Args:
        producers: The operation that produces each tensor, if it has an `OperationType`.
        output: The model's output of class scores.
        create_engine: Creates an engine that returns the given tensor as its scores.
        compute_scores: Returns an engine's scores for sample images times a gain, under each possible pixel range.
        specified_head: The value of `--head`, or None.
    """
    engine = create_engine(output)
    sample_scores = compute_scores(engine, 1)
    width = sample_scores[0].shape[1]
    final = _find_producer(producers, output, OperationType.IDENTITY)
    if final and final.type in _ACTIVATIONS and not final.step and (width > 1 or final.type == OperationType.SIGMOID):
        logits_engine = create_engine(final.source)
        # A softmax may use another axis, or a temperature.
        if all(
            logits.shape == scores.shape
            and np.allclose(_ACTIVATIONS[final.type](logits), scores, 0.01, 0.01, equal_nan=True)
            for logits, scores in zip(compute_scores(logits_engine, 1), sample_scores, strict=True)
        ):
            return logits_engine, OutputSpec(
                width, head="sigmoid" if final.type == OperationType.SIGMOID else "softmax"
            )
    if final and final.type in (OperationType.SOFTMAX, OperationType.SIGMOID):
        return engine, create_probability_spec(width, OutputKind[final.type.name], step=final.step)
    final = _find_producer(producers, output, OperationType.IDENTITY, OperationType.SCALE_OR_POOL)
    if final and final.type == OperationType.AFFINE:
        preceding = _find_producer(producers, final.source, OperationType.IDENTITY)
        if not preceding or preceding.type != OperationType.SOFTMAX:  # A matrix after a softmax may only merge classes.
            return engine, OutputSpec(width)
    return engine, infer_output_spec(sample_scores, specified_head, lambda gain: compute_scores(engine, gain))
