"""Validates a model's preprocessing by comparing it with other common configurations on the user's images.

The test is sequential. Most candidates are eliminated on a small sample. One that looks better is evaluated on larger
samples, and raises an error only if it is significantly and substantially better, so that false alarms are rare.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tfrobust.core.errors import InputError
from tfrobust.core.preprocessing import FIT_MODES, Geometry, Preprocessing, Shape
from tfrobust.models.class_order_validation import (
    InputMismatchError,
    compute_sign_test_p_value,
    count_discordant_pairs,
)
from tfrobust.models.preprocessing_evaluator import PreprocessingEvaluator, PreprocessingResult

_COMMON_RANGES = (Preprocessing(range=(0, 1)), Preprocessing(range=(0, 255)), Preprocessing(range=(-1, 1)))
# The ImageNet conventions of PyTorch and Caffe.
_COMMON_COLOR_NORMALIZATIONS = (
    Preprocessing(range=(0, 1), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    Preprocessing(range=(0, 255), mean=(103.939, 116.779, 123.68), channel_order="bgr"),
)
_COMMON_RESIZE_METHODS = ("bilinear", "nearest", "area")
# No normally trained model has a larger median difference between its two highest logits.
_MAX_PLAUSIBLE_MARGIN = 60.0
_MIN_KAPPA = 0.3
_SIGNIFICANCE_LEVEL = 0.001


def list_candidate_geometries(geometry: Geometry) -> list[Geometry]:
    """Returns every geometry that the validation can evaluate for a model that uses `geometry`."""
    resize_variants = [geometry._replace(resize=method) for method in _COMMON_RESIZE_METHODS]
    return [geometry, *resize_variants, *(geometry._replace(fit=fit) for fit in FIT_MODES)]


def _list_common_normalizations(channel_count: int) -> tuple[Preprocessing, ...]:
    return _COMMON_RANGES + _COMMON_COLOR_NORMALIZATIONS if channel_count == 3 else _COMMON_RANGES


def _round_to_three_digits(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.3g}") for value in values)


def _generate_candidates(evaluator: PreprocessingEvaluator, current: Preprocessing) -> Iterator[Preprocessing]:
    """Yields variants of `current` with another normalization, channel order, interpolation method or fit mode."""
    info = evaluator.info
    height, width, channel_count = info.shape
    sample = evaluator.dataset.take(slice(evaluator.sample_sizes[0]))
    images = sample.with_geometry(current.to_geometry(info.shape)).read()
    mean = _round_to_three_digits(np.mean(images, axis=(0, 1, 2)))
    std = _round_to_three_digits(np.std(images, axis=(0, 1, 2)))
    normalizations = [
        *([info.preprocessing] if info.preprocessing.range else []),
        *_list_common_normalizations(channel_count),
        *([Preprocessing(range=(0, 1), mean=mean, std=std)] if min(std) > 0.01 else []),
    ]
    for normalization in normalizations:
        channel_order = normalization.channel_order or ("rgb" if info.preprocessing.channel_order == "bgr" else None)
        yield dataclasses.replace(
            normalization, size=current.size, resize=current.resize, fit=current.fit, channel_order=channel_order
        )
    if channel_count == 3:
        yield dataclasses.replace(current, channel_order="rgb" if current.channel_order == "bgr" else "bgr")
    stored_shape = evaluator.dataset.stored_shape
    if stored_shape is None or stored_shape[:2] != (height, width):
        yield from (dataclasses.replace(current, resize=method) for method in _COMMON_RESIZE_METHODS)
    if stored_shape is None or stored_shape[0] * width != stored_shape[1] * height:
        yield from (dataclasses.replace(current, fit=fit) for fit in FIT_MODES)


def _is_equivalent(first: Preprocessing, second: Preprocessing, shape: Shape) -> bool:
    pixels = np.linspace(0, 1, 2 * shape[2]).reshape(2, -1)
    has_same_values = np.allclose(first.normalize(pixels), second.normalize(pixels), rtol=1e-3, atol=1e-3)
    return has_same_values and first.to_geometry(shape) == second.to_geometry(shape)


def _format_results(
    evaluator: PreprocessingEvaluator,
    candidates: list[Preprocessing],
    image_count: int,
    current: Preprocessing | None = None,
) -> str:
    """Returns a table with the accuracy, NLL and flags of each of `candidates`, in which `current` is marked."""
    rows = [f"On {image_count} images:", f"  {'accuracy':>8}  {'NLL':>8}"]
    has_same_resizing = len({(candidate.resize, candidate.fit) for candidate in candidates}) == 1
    omitted_fields = dict.fromkeys(("size", "resize", "fit") if has_same_resizing else ("size",))
    for candidate in candidates:
        flags = " ".join(dataclasses.replace(candidate, **omitted_fields).to_flags())
        result = evaluator.evaluate(candidate, image_count)
        marker = " (current)" if candidate == current else ""
        rows.append(f"  {result.accuracy:8.3f}  {result.nll:8.3f}   {flags}{marker}")
    return "\n".join(rows)


def _is_scale_correction(candidate: PreprocessingResult, current: PreprocessingResult) -> bool:
    """Returns whether the logit margins differ at least 8-fold, and `candidate` is calibrated and as accurate."""
    has_other_scale = not 1 / 8 < (current.median_margin + 1e-9) / (candidate.median_margin + 1e-9) < 8
    calibration_error = abs(candidate.predictions.confidence.mean() - candidate.accuracy)
    is_calibrated = calibration_error <= 0.15 and candidate.median_margin <= _MAX_PLAUSIBLE_MARGIN
    return has_other_scale and is_calibrated and candidate.accuracy >= current.accuracy - 0.05


def _is_much_better(candidate: PreprocessingResult, current: PreprocessingResult) -> bool:
    """Returns whether `candidate` is significantly and substantially better than `current` on the same images.

    It must reach κ ≥ 0.3, which a configuration that only favors the majority class does not. Then either it is more
    accurate by a sign test at 0.001, and gains 10 points or halves the error rate or the NLL; or it is about as
    accurate, and halves an NLL that was caused by an incorrect logit scale.
    """
    if not math.isfinite(candidate.nll) or candidate.kappa < _MIN_KAPPA:
        return False
    if not math.isfinite(current.nll):
        return True
    accuracy_gain = candidate.accuracy - current.accuracy
    halves_nll = candidate.nll < min(current.nll / 2, current.nll - 0.25)
    halves_error_rate = accuracy_gain >= 0.03 and accuracy_gain >= (1 - current.accuracy) / 2
    is_substantial = accuracy_gain >= 0.1 or halves_error_rate or halves_nll
    p_value = compute_sign_test_p_value(
        *count_discordant_pairs(candidate.predictions.is_correct, current.predictions.is_correct)
    )
    if is_substantial and candidate.kappa > current.kappa and p_value < _SIGNIFICANCE_LEVEL:
        return True
    return halves_nll and candidate.image_count >= 20 and _is_scale_correction(candidate, current)


def _needs_more_images(candidate: PreprocessingResult, current: PreprocessingResult) -> bool:
    """Returns whether a larger sample could plausibly show `candidate` to be much better than `current`."""
    win_count, loss_count = count_discordant_pairs(candidate.predictions.is_correct, current.predictions.is_correct)
    required_gain = min(0.1, max(0.03, (1 - current.accuracy) / 2)) * candidate.image_count
    gain_upper_bound = win_count - loss_count + 1.5 * math.sqrt(win_count + loss_count)
    may_gain_accuracy = win_count > loss_count and gain_upper_bound >= required_gain
    return may_gain_accuracy or candidate.nll < current.nll / 2 - 0.1 or _is_scale_correction(candidate, current)


def require_color_layout(evaluator: PreprocessingEvaluator, preprocessing: Preprocessing) -> None:
    """Raises `InputMismatchError` if the input is assumed to be interleaved, but planar images are much better."""
    layout = evaluator.info.layout
    if not (layout and layout.is_assumed) or layout.data_format == "channels_first" or evaluator.info.shape[2] == 1:
        return
    planar_evaluator = evaluator.with_planar_images()
    for image_count in evaluator.sample_sizes:
        planar_result = planar_evaluator.evaluate(preprocessing, image_count, deduplicate=True)
        result = evaluator.evaluate(preprocessing, image_count, deduplicate=True)
        if _is_much_better(planar_result, result):
            raise InputMismatchError(
                f"The model's input shape does not show the order of the color values. On {image_count} images its "
                f"accuracy is {result.accuracy:.3f} with --data_format={layout.data_format}, and "
                f"{planar_result.accuracy:.3f} with --data_format=channels_first.\n"
                "Pass the layout that it was trained with."
            )
        if not _needs_more_images(planar_result, result):
            return


def require_preprocessing(evaluator: PreprocessingEvaluator, current: Preprocessing) -> None:
    """Raises `InputMismatchError`, with the evidence and flags, if a common alternative to `current` is much better."""
    result = evaluator.evaluate(current, evaluator.sample_sizes[0])
    if result.accuracy >= 0.97 and result.nll < 0.25 and result.median_margin <= _MAX_PLAUSIBLE_MARGIN:
        return
    candidates = [
        candidate
        for candidate in dict.fromkeys(_generate_candidates(evaluator, current))
        if not _is_equivalent(candidate, current, evaluator.info.shape) and evaluator.can_run(candidate)
    ]
    for image_count in evaluator.sample_sizes:
        current_result = evaluator.evaluate(current, image_count)
        results = {candidate: evaluator.evaluate(candidate, image_count) for candidate in candidates}
        better_candidates = [
            candidate
            for candidate, result in results.items()
            if _is_much_better(result, current_result)
            and _is_much_better(
                evaluator.evaluate(candidate, image_count, deduplicate=True),
                evaluator.evaluate(current, image_count, deduplicate=True),
            )
        ]
        if better_candidates:
            better_candidates.sort(key=lambda candidate: (-results[candidate].accuracy, results[candidate].nll))
            table = _format_results(evaluator, [current, *better_candidates], image_count, current)
            raise InputMismatchError(
                f"The model performs far better with another preprocessing. {table}\n"
                "Pass the flags for the one that it was trained with. To keep the current one, pass --trust_inputs."
            )
        candidates = [candidate for candidate, result in results.items() if _needs_more_images(result, current_result)]
        if not candidates:
            return


def create_unknown_range_error(evaluator: PreprocessingEvaluator, preprocessing: Preprocessing) -> InputError:
    """Returns the error for a `preprocessing` without a pixel range, with the results of the common ranges."""
    candidates = list(map(preprocessing.with_defaults, _list_common_normalizations(evaluator.info.shape[2])))
    # If the model rejects all of them, `_format_results` raises the model's own error.
    candidates = list(filter(evaluator.can_run, candidates)) or candidates
    return InputError(
        f"The model does not record its pixel range, and {evaluator.dataset.name} holds integer images. "
        f"{_format_results(evaluator, candidates, evaluator.sample_sizes[0])}\n"
        "Pass the flags for the pixel range that it was trained with."
    )
