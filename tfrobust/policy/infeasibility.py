"""Explains why no threshold satisfies a guarantee, and suggests feasible ones."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tfrobust.policy.guarantee import FITTING_FRACTION, CalibrationScores, Guarantee, fit_thresholds
from tfrobust.policy.thresholds import get_min_accepted_count

_MANTISSAS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9)
_CANDIDATE_BOUNDS = [float(f"{mantissa}e{exponent}") for exponent in range(-6, 0) for mantissa in _MANTISSAS]
_TARGET_ACCEPTANCE_RATE = 0.5


def get_min_calibration_count(guarantee: Guarantee) -> int:
    """Returns the number of calibration images that `guarantee.max_error` needs if all are accepted and correct.

    >>> get_min_calibration_count(Guarantee(max_error=0.01))
    374
    """
    if guarantee.max_error is None:
        return 0
    min_accepted_count = get_min_accepted_count(guarantee.max_error, guarantee.alpha_per_guarantee)
    return math.ceil(min_accepted_count / (1 - FITTING_FRACTION))


def _suggest_bounds(guarantee: Guarantee, scores: CalibrationScores, option: str) -> Iterator[str]:
    """Yields the lowest feasible round value of the field `option`, and the lowest that accepts half of the images."""
    has_suggestion = False
    for bound in _CANDIDATE_BOUNDS:
        if bound <= getattr(guarantee, option):
            continue
        relaxed_guarantee = dataclasses.replace(guarantee, **{option: bound})  # type: ignore[arg-type]
        if policy := fit_thresholds(relaxed_guarantee, scores):
            acceptance_rate = scores.testing.is_accepted_by(policy).mean()
            if not has_suggestion or acceptance_rate >= _TARGET_ACCEPTANCE_RATE:
                yield f"--{option}={bound:g}, accepting {acceptance_rate:.1%}"
            if acceptance_rate >= _TARGET_ACCEPTANCE_RATE:
                return
            has_suggestion = True


def explain_infeasibility(guarantee: Guarantee, scores: CalibrationScores) -> str:
    """Returns an error message that says why `scores` cannot support `guarantee`, with feasible alternatives."""
    testing = scores.testing
    image_count = len(scores.fitting) + len(testing)
    if testing.is_abstention.all():
        return (
            f"The export would abstain on all {len(testing):,} tested images, because of their expected costs or "
            "conflicting classes. Raise --abstain_cost or --max_miss_rate, or improve the model."
        )
    requirements = []
    suggestions: list[str] = []
    if guarantee.max_error is not None:
        scope = " in any predicted class" if guarantee.per_class else ""
        requirements.append(f"--max_error={guarantee.max_error:g}{scope}")
        suggestions += _suggest_bounds(guarantee, scores, "max_error")
    if guarantee.max_unknown_accepted is not None:
        requirements.append(f"--max_unknown_accepted={guarantee.max_unknown_accepted:g}")
        suggestions += _suggest_bounds(guarantee, scores, "max_unknown_accepted")
    if guarantee.max_miss_rate:
        requirements.append(f"--max_miss_rate={guarantee.max_miss_rate}")
    requirement = " with ".join(requirements) or "the guarantee"
    if image_count < (min_count := get_min_calibration_count(guarantee)):
        cause = f"That is too few: a model with no errors needs at least {min_count:,}."
    else:
        is_confident = testing.confidence >= np.median(testing.confidence)
        subject = "The error rate of the decision rule" if testing.is_overridden.any() else "The model's error rate"
        cause = (
            f"{subject} is {1 - testing.is_correct.mean():.2%} on the tested images, and "
            f"{1 - testing.is_correct[is_confident].mean():.2%} on the half with the highest confidence."
        )
    hint = "Pass more calibration images."
    if suggestions:
        hint = f"Feasible guarantees: {'; or '.join(suggestions)}. For a stricter one, pass more calibration images."
    return (
        f"No confidence threshold satisfies {requirement} on {image_count:,} distinct calibration images. "
        f"{cause} {hint}"
    )
