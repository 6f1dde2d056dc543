"""Infers what a model's output holds and converts it to logits, for every backend."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrobust.core.errors import InputError, create_unknown_name_error, format_list
from tfrobust.core.hashing import DigestRecord
from tfrobust.core.preprocessing import Preprocessing, format_shape

# Keys of an engine's outputs: scores, and optionally penultimate activations and Monte Carlo logits `[N,S,K]`.
SCORES = "scores"
FEATURES = "features"
SAMPLES = "samples"
STANDARD_PIXEL_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))
_PROBABILITY_TOTALS = (1.0, 100.0, 256.0)  # Row sums of fractions, percentages and bytes.
_MIN_STEP = 1 / 1024
_MAX_STEP = 1 / 99
_TOLERANCE = 0.01  # Covers the rounding of bfloat16.
_PROBE_GAIN = 255.0
_MIN_PROBABILITY = 1e-37
_MIN_COMPLEMENT = 1e-7
_ONE_HOT_NOTE = (
    "The model gave only probabilities of 0 and 1. "
    f"Each 0 is counted as {_MIN_PROBABILITY}, which keeps the NLL finite."
)


class OutputKind(enum.StrEnum):
    """The meaning of an output's values. Log-probabilities are valid logits, but may be minus infinity."""

    LOGITS = enum.auto()
    LOG_PROBABILITIES = enum.auto()
    SOFTMAX = enum.auto()
    SIGMOID = enum.auto()


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """How to interpret a model's output.

    Attributes:
        width: The number of scores per image.
        kind: The meaning of the scores.
        head: The name of the model's head.
        total: The value that represents a probability of 1.
        step: The quantization step of the probabilities, or 0.
        is_inferred: Whether `kind` was inferred from sample outputs, because no graph shows it.
        note: A caveat for the report. Its text is part of the model digest, so it must not be reworded.
    """

    width: int
    kind: OutputKind = OutputKind.LOGITS
    head: str = "softmax"
    total: float = 1.0
    step: float = 0.0
    is_inferred: bool = False
    note: str | None = None

    def to_digest_record(self) -> DigestRecord:
        """Returns this specification's part of a model digest. Checkpoints store the digest, so its text is fixed."""
        fields = {
            "width": self.width,
            "kind": DigestRecord(f"<Kind.{self.kind.value.upper()}: '{self.kind.value}'>"),
            "head": self.head,
            "total": self.total,
            "step": self.step,
            "by_values": self.is_inferred,
            "note": self.note,
        }
        return DigestRecord("Scores", fields)

    def to_logits(self, scores: Any, xp: Any) -> Any:
        """Converts `scores` `[N,width]` to logits `[N,K]`. A single unit is the score of the second of two classes.

        `xp` is `numpy` or `keras.ops`. A quantized 0 is replaced by half a step, divided among the `width` classes.

        >>> OutputSpec(1, OutputKind.SIGMOID).to_logits(np.array([[0.75]]), np).round(4)
        array([[0.    , 1.0986]])
        """
        if self.kind == OutputKind.LOG_PROBABILITIES:
            scores = xp.maximum(scores, math.log(_MIN_PROBABILITY))
        elif self.kind != OutputKind.LOGITS:
            probabilities = scores / self.total
            log_values = xp.log(xp.maximum(probabilities, self.step / 2 / self.width or _MIN_PROBABILITY))
            if self.kind == OutputKind.SIGMOID:
                log_values -= xp.log(xp.maximum(1 - probabilities, self.step / 2 / self.width or _MIN_COMPLEMENT))
            # A value outside [0, 1] contradicts the inferred kind, so it becomes NaN instead of a plausible logit.
            scores = (
                xp.where(xp.abs(probabilities - 0.5) > 0.5 + _TOLERANCE, math.nan, log_values)
                if self.is_inferred
                else log_values
            )
        return xp.concatenate([xp.zeros_like(scores), scores], axis=1) if self.width == 1 else scores

    def resolve_head(self, specified_head: str | None) -> str:
        """Returns the head to evaluate with. A single unit becomes two softmax logits, whatever `specified_head` is."""
        return "softmax" if self.width == 1 else specified_head or self.head


def choose_output[Output](outputs: Mapping[str, Output], name: str | None) -> Output:
    """Returns the only entry of `outputs`, or else the one called `name`. Raises `InputError` if there is none."""
    if len(outputs) == 1:
        return next(iter(outputs.values()))
    if name is None:
        raise InputError(
            f"The model has {len(outputs)} outputs: {format_list(outputs)}. "
            "Pass --output=NAME to select the class scores."
        )
    if name not in outputs:
        raise create_unknown_name_error("output", name, outputs)
    return outputs[name]


def get_score_width(shape: Sequence[int | None] | None, dtype: str, *, is_score_dtype: bool) -> int:
    """Returns the number of class scores per image in an output.

    Args:
        shape: The output's shape, batch first, or None if its rank is unknown.
        dtype: The name of its dtype, for the error message.
        is_score_dtype: Whether that dtype can hold scores.

    Raises:
        InputError: If the output is not one vector of scores per image.
    """
    dimensions = [dimension or 0 for dimension in shape[1:]] if shape else [0]
    if not is_score_dtype or 0 in dimensions or sum(dimension > 1 for dimension in dimensions) > 1:
        raise InputError(
            f"The model's output is {dtype} of shape {format_shape(tuple(shape)) if shape else 'unknown'}, not a score "
            "for each class. Pass a classifier that ends in logits or probabilities."
        )
    return math.prod(dimensions)


def compute_sample_outputs[Output](
    run: Callable[[np.ndarray], Output], images: np.ndarray, preprocessing: Preprocessing
) -> list[Output]:
    """Returns `run` of `images` in [0, 1], normalized to `preprocessing.range` or else to each standard pixel range."""
    outputs = []
    errors = []
    for pixel_range in [preprocessing.range] if preprocessing.range else STANDARD_PIXEL_RANGES:
        try:
            outputs.append(
                run(np.asarray(dataclasses.replace(preprocessing, range=pixel_range).normalize(images), np.float32))
            )
        except Exception as error:  # A model may reject pixels outside its range.
            errors.append(error)
    if not outputs:
        raise errors[0]
    return outputs


def _is_in_unit_interval(probabilities: np.ndarray) -> bool:
    return bool((np.abs(probabilities - 0.5) <= 0.5 + _TOLERANCE / 10).all())


def _infer_quantization_step(probabilities: np.ndarray) -> float:
    """Returns the step of `probabilities` that are rounded to 8 bits or a few decimals, or else 0."""
    levels = np.unique(np.append(probabilities, 0))
    if np.isin(levels, (0, 1)).all() or not _is_in_unit_interval(levels):
        return 0.0
    min_spacing = np.diff(levels).min()
    # The rounding error in `min_spacing` grows with each multiple, so the step is derived from the highest level.
    for step in (1 / 256, 1 / 255, levels[-1] / max(np.round(levels[-1] / min_spacing), 1)):
        if _MIN_STEP <= step <= _MAX_STEP and np.allclose(levels / step, np.round(levels / step), 0, 1e-3):
            return float(step)
    return 0.0


def _is_normalized(probabilities: np.ndarray, step: float) -> bool:
    """Returns whether each row of `probabilities` sums to 1, up to quantization by `step`.

    Rounding moves each value by up to half a step, and a value that became 0 can only have moved down.
    """
    min_sum = max(1 - _TOLERANCE - probabilities.shape[1] * step / 2, 0.1)
    max_sum = 1 + _TOLERANCE + np.count_nonzero(probabilities, axis=1) * step / 2
    return _is_in_unit_interval(probabilities) and bool(
        ((probabilities.sum(axis=1) >= min_sum) & (probabilities.sum(axis=1) <= max_sum)).all()
    )


def create_probability_spec(
    width: int, kind: OutputKind, total: float = 1.0, step: float = 0.0, *, is_inferred: bool = False
) -> OutputSpec:
    """Returns the `OutputSpec` of an output that holds probabilities, with a note if `step` quantizes them."""
    note = None
    if step:
        note = (
            f"The model rounds its probabilities to steps of 1/{round(1 / step)}, so small ones are 0 and its own NLL "
            f"can be infinite. Each 0 is counted as {step / 2 / width:.1e}, which keeps the NLL finite."
        )
    kind = OutputKind.SIGMOID if width == 1 else kind
    return OutputSpec(width, kind, kind.value, total, step, is_inferred, note)


def _is_bounded(scores: np.ndarray, compute_scores: Callable[[float], list[np.ndarray]]) -> bool:
    """Returns whether `scores` change but stay in [0, 1] when pixels are far out of range. Logits would grow."""
    try:
        amplified_scores = np.concatenate(compute_scores(_PROBE_GAIN))
    except InputError:  # The model may reject such pixels.
        return False
    is_unchanged = amplified_scores.shape == scores.shape and np.allclose(amplified_scores, scores, atol=_TOLERANCE)
    return _is_in_unit_interval(amplified_scores) and not is_unchanged


def infer_output_spec(
    sample_scores: Iterable[np.ndarray],
    specified_head: str | None = None,
    compute_scores: Callable[[float], list[np.ndarray]] | None = None,
) -> OutputSpec:
    """Infers the specification of an output whose graph shows no head or affine layer, from sample scores.

    Non-negative rows that always sum to 1 are probabilities. So is a single unit that stays in [0, 1], and so are
    several if `specified_head` is "sigmoid". Anything else is logits, even if it lies in [0, 1].

    Args:
        sample_scores: Scores `[N,K]` under each pixel range that the model may have.
        specified_head: The head that the user or the model's loss specifies.
        compute_scores: Recomputes `sample_scores` with the images multiplied by a gain.

    Raises:
        InputError: If the head is ambiguous, because the scores cannot leave [0, 1] but do not sum to 1.

    >>> infer_output_spec([np.array([[0.2, 0.8], [0.6, 0.4]])]).kind
    <OutputKind.SOFTMAX: 'softmax'>
    >>> infer_output_spec([np.array([[0.2, 0.8], [0.6, 0.9]])]).kind
    <OutputKind.LOGITS: 'logits'>
    """
    sample_scores = [np.asarray(rows, np.float64) for rows in sample_scores]
    width = sample_scores[0].shape[1]
    sample_scores = [
        rows[~np.isnan(rows).any(axis=1)] for rows in sample_scores if not np.isnan(rows).any(axis=1).all()
    ]
    if not sample_scores:
        return OutputSpec(width)
    all_scores = np.concatenate(sample_scores)
    for total in _PROBABILITY_TOTALS if width > 1 else ():
        step = _infer_quantization_step(all_scores / total)
        if any(_is_normalized(rows / total, step) for rows in sample_scores):
            spec = create_probability_spec(width, OutputKind.SOFTMAX, total, step, is_inferred=True)
            return dataclasses.replace(spec, note=_ONE_HOT_NOTE) if np.isin(all_scores, (0, total)).all() else spec
    if (width == 1 or specified_head == "sigmoid") and _is_in_unit_interval(all_scores):
        return create_probability_spec(
            width, OutputKind.SIGMOID, step=_infer_quantization_step(all_scores), is_inferred=True
        )
    if width > 1 and all_scores.max() <= _TOLERANCE and _is_normalized(np.exp(all_scores), 0.0):
        return OutputSpec(width, OutputKind.LOG_PROBABILITIES)
    if _is_in_unit_interval(all_scores):
        if not specified_head and compute_scores and _is_bounded(all_scores, compute_scores):
            raise InputError(
                "The model's scores stay within 0 to 1 but do not sum to 1, and its graph shows no head. Pass "
                "--head=sigmoid if they are a probability for each class, or --head=softmax if they are logits."
            )
        return OutputSpec(
            width,
            note="The model's scores lie within 0 to 1 but do not sum to 1, so they are read as logits. "
            "If they come from a sigmoid for each class, give --head=sigmoid.",
        )
    return OutputSpec(width)
