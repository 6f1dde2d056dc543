"""Reduces the results of one model to the `ModelSummary` that a report holds."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfrobust.core.results import Estimate
from tfrobust.data.images.thumbnails import remove_thumbnails
from tfrobust.evaluation.analysis.class_metrics import compute_class_curves, list_class_keys
from tfrobust.evaluation.analysis.comparison import Comparison, get_model_issues, has_results
from tfrobust.evaluation.analysis.image_index import ImageIndex
from tfrobust.evaluation.analysis.misclassifications import find_misclassifications
from tfrobust.evaluation.analysis.records import NOT_FINITE_REASON, ModelSummary
from tfrobust.evaluation.analysis.text.formatting import format_count
from tfrobust.evaluation.analysis.undersampling import list_undersampling_notes
from tfrobust.evaluation.catalog import CHECKS, METRICS
from tfrobust.evaluation.model_result import ModelResult


def _get_status(model: ModelResult) -> str:
    if not has_results(model):
        return "not_finite" if model.is_not_finite else "failed"
    return next((issue.kind for issue in get_model_issues(model)), "ok")


def _collect_skip_reasons(model: ModelResult, check_names: Sequence[str]) -> dict[str, str]:
    reasons = {name: "not in --checks" for name in CHECKS if name not in check_names}
    if model.is_not_finite:
        reasons |= dict.fromkeys(check_names, NOT_FINITE_REASON)
    reasons |= {name: result.skip_reason for name, result in model.results.items() if result.skip_reason}
    if model.info.export is None:
        reasons.pop("served", None)
    if "expected_cost" not in check_names:
        del reasons["expected_cost"]
    return reasons


def _collect_facts(model: ModelResult) -> dict[str, Any]:
    info = model.info
    return {
        "source": model.spec.path
        or ("an ensemble of the models" if model.spec.source is None else "a model in memory"),
        "head": info.head,
        "input_shape": info.shape,
        "input": " ".join(info.preprocessing.to_flags()),
        "classes": info.class_count,
        "device": info.device,
        "samples": info.sample_count,
        "layer": info.features and info.features.name,
        "width": info.features and info.features.width,
        **info.facts,
    }


def _collect_notes(model: ModelResult) -> list[str]:
    notes = list(model.notes)
    if model.excluded_count:
        excluded_images = format_count(model.excluded_count, "test image")
        notes.append(f"Leakage: its metrics exclude {excluded_images} that it was trained on.")
    return notes + list_undersampling_notes(model)


def _collect_estimates(items: Iterable[tuple[str, Estimate | None]]) -> dict[str, Estimate]:
    """Returns the estimates in `items` that are not None, each with an interval that contains its value."""
    return {key: Estimate(**estimate.as_dict()) for key, estimate in items if estimate}


def summarize_model(
    name: str,
    comparison: Comparison,
    index: ImageIndex,
    *,
    baseline: str | None,
    check_names: Sequence[str],
    class_names: list[str],
    include_thumbnails: bool,
) -> ModelSummary:
    """Summarizes the model `name` of `comparison`.

    Args:
        name: The model to summarize.
        comparison: All models of the run.
        index: The test images.
        baseline: Name of the model to compute changes and regressions from, if any.
        check_names: The selected checks.
        class_names: The classes to report metrics for, most important first.
        include_thumbnails: If false, the thumbnails in the checks' details are replaced by None.
    """
    model = comparison.models[name]
    is_measured = has_results(model)
    results = model.results.values() if is_measured else ()
    estimates = {key: estimate for result in results for key, estimate in result.estimates.items()}
    class_keys = list_class_keys(class_names)
    estimates |= _collect_estimates((key, comparison.estimate(name, key)) for key in class_keys)
    keys = [*METRICS, *class_keys]
    details = json.loads(json.dumps({key: value for result in results for key, value in result.details.items()}))
    if curves := compute_class_curves(comparison, name, class_names):
        details["class_curves"] = curves
    changes: Mapping[str, Estimate] = {}
    regressions = None
    if baseline is not None and baseline != name and is_measured and has_results(comparison.models[baseline]):
        differences = {key: comparison.estimate_difference(name, baseline, key) for key in keys}
        changes = {key: difference.estimate for key, difference in differences.items() if difference}
        regressions = find_misclassifications(index, model, comparison.models[baseline])
    return ModelSummary(
        status=_get_status(model),
        description=model.description,
        metrics=_collect_estimates((key, estimates.get(key)) for key in keys),
        rescaled_metrics=_collect_estimates(
            (key, comparison.estimate(name, key)) for key in METRICS if comparison.get_scale(name, key) != 1
        ),
        changes=_collect_estimates(changes.items()),
        validity_issues=list(model.validity_issues),
        failure=model.failure,
        skip_reasons=_collect_skip_reasons(model, check_names),
        notes=_collect_notes(model),
        facts=_collect_facts(model),
        has_training_leakage=any(issue.kind == "training_data" for issue in model.validity_issues),
        image_count=len(model.results["clean"].table["id"]) if is_measured else None,
        excluded_count=model.excluded_count,
        reused_checks=list(model.reused_checks),
        reused_row_count=model.reused_row_count,
        class_names=index.get_output_names(model) if index.label_names else [],
        misclassifications=find_misclassifications(index, model) if is_measured else None,
        regressions=regressions,
        details=details if include_thumbnails else remove_thumbnails(details),
    )
