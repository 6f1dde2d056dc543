"""The radius check: the median norms of the smallest adversarial perturbations, input margins, and robust accuracy."""

import math

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    CheckResult,
    Estimate,
    Metric,
    Table,
    ValidityIssue,
    round_points,
    take_rows,
)
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.perturbations.image_sizes import classify_image_type
from tfrobust.evaluation.perturbations.radius_search import (
    MARGINS,
    NOISE_RADII,
    RADII,
    build_noise_table,
    build_radius_table,
    find_masking_symptoms,
    has_gradient_masking,
    has_misleading_gradient,
)
from tfrobust.stats.estimators import MEDIAN, PROPORTION

_DEFAULT_EPSILONS = {"small_gray": 0.1, "small_color": 8 / 255, "large": 4 / 255}
_MISLEADING_FRACTION_FOR_NOTE = 0.02
_MAX_MARGIN_TO_RADIUS_RATIO = 100
# The input margin that reduces the variance of each median.
_GUIDE_COLUMNS = {"radius_l2": "margin_l2", "radius_linf": "margin_linf", "radius_l2_per_pixel": "margin_l2"}
_GRADIENT_BASED_METRICS = (*_GUIDE_COLUMNS, "robust_accuracy", *MARGINS)
# The relative error of a boundary search.
_SEARCH_TOLERANCE = 0.02


def _define_median(label: str, key: str, *, is_headline: bool = False) -> Metric:
    columns = (key, _GUIDE_COLUMNS[key]) if key in _GUIDE_COLUMNS else (key,)
    return Metric(
        label,
        HIGHER_IS_BETTER,
        columns,
        MEDIAN,
        is_headline=is_headline,
        is_per_pixel=key.endswith("_l2"),
        relative_tolerance=_SEARCH_TOLERANCE,
    )


_METRICS = {
    "radius_l2": _define_median("L2 radius", "radius_l2", is_headline=True),
    "radius_l2_per_pixel": _define_median("L2 radius per pixel", "radius_l2_per_pixel"),
    "radius_linf": _define_median("L∞ radius", "radius_linf"),
    "robust_accuracy": Metric("robust accuracy", HIGHER_IS_BETTER, ("robust_accuracy",), PROPORTION, is_fraction=True),
    "margin_l2": _define_median("L2 input margin", "margin_l2"),
    "margin_linf": _define_median("L∞ input margin", "margin_linf"),
    "noise_radius_l2": _define_median("L2 radius under noise", "noise_radius_l2"),
    "noise_radius_linf": _define_median("L∞ radius under noise", "noise_radius_linf"),
}


def run(context: EvaluationContext) -> Table:
    """Attacks a sample of the test images.

    Args:
        context: The model, its test images and the settings.

    Returns:
        The table of `build_radius_table` with `radius_l2_per_pixel`, or of `build_noise_table` without gradients.
    """
    if context.model.info.no_gradient_reason:
        return build_noise_table(context)
    table = build_radius_table(context, _get_epsilon(context))
    return table | {"radius_l2_per_pixel": table["radius_l2"] / math.sqrt(math.prod(context.test.shape))}


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Estimates the medians and the robust accuracy, and tests for gradient masking.

    Args:
        table: The result of `run`.
        context: The argument of `run`.

    Returns:
        The metrics with their 95% confidence intervals, and the report's `radius` or `noise_radius` entry.

    Raises:
        CheckSkippedError: If the model has gradients, but at least half of the attacked images have no finite radius.
    """
    info = context.model.info
    searches = table if info.no_gradient_reason else take_rows(table, table["searched"])
    image_count = len(searches["id"])
    infinite_counts = {
        key: int(np.isinf(searches[key]).sum()) for key in (*_GUIDE_COLUMNS, *MARGINS, *NOISE_RADII) if key in searches
    }
    estimates = {
        key: _estimate_censored(table, key, math.sqrt(math.prod(info.shape)) if key.endswith("_l2") else 1.0)
        for key, infinite_count in infinite_counts.items()
        if key in NOISE_RADII or 2 * infinite_count < image_count
    }
    if info.no_gradient_reason:
        reason = (
            f"only the noise radii were measured, because the other metrics need gradients: {info.no_gradient_reason}"
        )
        noise_details = {"images": image_count, "none_found": infinite_counts}
        return CheckResult(searches, estimates, {"noise_radius": noise_details}, skip_reason=reason)
    if "radius_l2" not in estimates:
        cause = "" if searches["has_gradient"].any() else ", and there is no gradient"
        raise CheckSkippedError(
            f"none found: no perturbation changed the class of {infinite_counts['radius_l2']} of {image_count} "
            f"images{cause}"
        )

    estimates["robust_accuracy"] = _estimate_metric(searches, "robust_accuracy")
    details = {
        "images": image_count,
        "margin_images": len(table["id"]),
        "noise_images": int(searches["under_noise"].sum()),
        "epsilon": _get_epsilon(context),
        "gradients": int(searches["gradients"].sum()),
        "none_found": infinite_counts,
        "no_gradient": int((~searches["has_gradient"]).sum()),
        "noise_won": int((searches["beaten"] & searches["has_gradient"]).sum()),
        "accuracy_by_size": {
            norm: _compute_accuracy_curve(searches[f"radius_{norm}"], searches["correct"]) for norm in ("l2", "linf")
        },
    }
    notes = _build_notes(searches, context)
    return CheckResult(table, estimates, {"radius": details}, _find_validity_issues(searches), notes)


def _get_epsilon(context: EvaluationContext) -> float:
    epsilon = context.settings.epsilon
    return _DEFAULT_EPSILONS[classify_image_type(context.test)] if epsilon is None else epsilon


def _estimate_metric(table: Table, key: str) -> Estimate:
    estimate = _METRICS[key].estimate(table)
    assert estimate is not None
    return estimate


def _estimate_censored(table: Table, key: str, max_norm: float) -> Estimate:
    """Estimates the median of the column `key`, with infinite values replaced by `max_norm`."""
    return _estimate_metric(table | {key: np.where(np.isinf(table[key]), max_norm, table[key])}, key)


def _compute_accuracy_curve(radii: np.ndarray, is_correct: np.ndarray) -> dict[str, list[float]]:
    """Returns the robust accuracy at norms from 0 to the 99th percentile of the finite `radii`."""
    norms = np.linspace(0, np.quantile(radii[np.isfinite(radii)], 0.99, method="higher"), 48)
    return {"size": round_points(norms), "accuracy": round_points((is_correct & (radii > norms[:, None])).mean(axis=1))}


def _describe_masking_symptoms(table: Table) -> str:
    symptoms = find_masking_symptoms(table).items()
    return "; ".join(f"{symptom} on {mask.sum()} of {len(mask)} images" for symptom, mask in symptoms if mask.any())


def _find_validity_issues(table: Table) -> tuple[ValidityIssue, ...]:
    if has_gradient_masking(table):
        symptoms = _describe_masking_symptoms(table)
        reason = f"it shows gradient masking, so its true radius may be far smaller ({symptoms})"
        return (ValidityIssue("hidden_gradients", reason, _GRADIENT_BASED_METRICS),)
    if np.mean(table["margin_l2"] > _MAX_MARGIN_TO_RADIUS_RATIO * table["radius_l2"]) > 0.5:
        reason = (
            f"its gradients vanish at the images: most margins are over {_MAX_MARGIN_TO_RADIUS_RATIO} times the radius"
        )
        return (ValidityIssue("hidden_gradients", reason, MARGINS),)
    return ()


def _build_notes(table: Table, context: EvaluationContext) -> tuple[str, ...]:
    info = context.model.info
    notes = []
    if info.sample_count > 1:
        notes.append("The radius is measured with sampling off, because sampling noise would mask the gradients.")
    if info.rounds_values:
        notes.append("The model rounds values, so the attacks use straight-through gradients.")
    if has_misleading_gradient(table).mean() > _MISLEADING_FRACTION_FOR_NOTE and not has_gradient_masking(table):
        notes.append(f"A few radii may be overestimated: {_describe_masking_symptoms(table)}.")
    if infinite_count := np.isinf(table["radius_l2"]).sum():
        notes.append(
            f"For {infinite_count} of {len(table['id'])} images no perturbation was found. "
            "Their radius counts as the largest possible."
        )
    return tuple(notes)


CHECK = Check(
    name="radius",
    version=3,
    metrics=_METRICS,
    run=run,
    summarize=summarize,
    settings=("radius_images", "radius_steps", "epsilon"),
    image_columns=(*RADII, "margin_l2"),
)
