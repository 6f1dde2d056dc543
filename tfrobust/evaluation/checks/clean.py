"""The clean check: accuracy, calibration and selective risk on the unmodified test images."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    CheckResult,
    Metric,
    Table,
    ValidityIssue,
    estimate_metrics,
    round_points,
)
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.metrics import calibration, classification, one_vs_rest, ood, risk_coverage
from tfrobust.metrics.validity import find_roc_auc_validity_issues, find_validity_issues, get_class_name
from tfrobust.stats.estimators import make_bounded_mean_estimator
from tfrobust.stats.weighted_means import BALANCED_MEAN, MIN_BALANCED_CLASS_SIZE, WEIGHTED_PROPORTION

_TOP_K = 5
_CHUNK_SIZE = 1024
_CURVE_POINT_COUNT = 50
# The majority class is worth a note if its frequency exceeds 1/K by this much.
_MIN_MAJORITY_EXCESS = 0.1
_METRICS = {
    "accuracy": Metric(
        "accuracy", HIGHER_IS_BETTER, ("correct", "weight"), WEIGHTED_PROPORTION, is_headline=True, is_fraction=True
    ),
    "balanced_accuracy": Metric(
        "balanced accuracy", HIGHER_IS_BETTER, ("correct", "label"), BALANCED_MEAN, is_headline=True, is_fraction=True
    ),
    "top5_accuracy": Metric(
        "top-5 accuracy", HIGHER_IS_BETTER, ("top5", "weight"), WEIGHTED_PROPORTION, is_fraction=True
    ),
    "worst_class_accuracy": Metric(
        "lowest recall",
        HIGHER_IS_BETTER,
        ("label", "correct"),
        classification.LOWEST_RECALL,
        is_headline=True,
        is_fraction=True,
    ),
    "macro_f1": Metric("macro F1", HIGHER_IS_BETTER, ("label", "predicted"), classification.MACRO_F1, is_fraction=True),
    "roc_auc": Metric("ROC AUC", HIGHER_IS_BETTER, ("log_odds", "label"), ood.AUROC, is_headline=True),
    "ece": Metric(
        "ECE", LOWER_IS_BETTER, ("confidence", "correct"), calibration.ECE, is_headline=True, is_fraction=True
    ),
    "nll": Metric("NLL", LOWER_IS_BETTER, ("nll", "confidence"), calibration.NLL),
    "brier": Metric("Brier score", LOWER_IS_BETTER, ("brier",), calibration.BRIER_SCORE),
    "mean_confidence": Metric(
        "mean confidence p̄", HIGHER_IS_BETTER, ("confidence",), make_bounded_mean_estimator(0.0, 1.0), is_fraction=True
    ),
    "aurc": Metric("AURC", LOWER_IS_BETTER, ("confidence", "correct"), risk_coverage.AURC),
}
_DECISION_COLUMNS = ("is_positive", "is_predicted", "weight")
_CLASS_METRICS = {
    "recall": Metric("recall", HIGHER_IS_BETTER, ("is_recalled",), one_vs_rest.RECALL, is_fraction=True),
    "precision": Metric("precision", HIGHER_IS_BETTER, _DECISION_COLUMNS, one_vs_rest.PRECISION, is_fraction=True),
    "f1": Metric("F1", HIGHER_IS_BETTER, _DECISION_COLUMNS, one_vs_rest.F1, is_fraction=True),
    "average_precision": Metric(
        "average precision",
        HIGHER_IS_BETTER,
        ("class_score", "is_positive", "weight"),
        one_vs_rest.AVERAGE_PRECISION,
        is_fraction=True,
    ),
}


def run(context: EvaluationContext) -> Table:
    """Returns the prediction and losses of each test image, with `log_odds` for 2 classes and `top5` for over 5."""
    predictions = context.predictions
    outputs = context.outputs
    class_count = context.model.info.class_count
    table = {
        "id": outputs.ids,
        "label": predictions.y_true,
        "predicted": predictions.y_pred,
        "confidence": predictions.confidence,
        "correct": predictions.is_correct,
        "nll": predictions.nll,
        "brier": predictions.brier,
        "weight": context.compute_weights(predictions.y_true),
    }

    def compute_scores(rows: slice) -> np.ndarray:
        return context.model.head.compute_class_scores(outputs.logits[:, rows].astype(np.float64), np)

    if class_count == 2:
        table["log_odds"] = np.diff(compute_scores(slice(None)))[:, 0]
    if class_count > _TOP_K:
        chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(outputs), _CHUNK_SIZE)]
        table["top5"] = np.concatenate(
            [classification.is_in_top_k(compute_scores(chunk), predictions.y_true[chunk], _TOP_K) for chunk in chunks]
        )
    return table


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the metrics, curves, confusion matrix and validity issues from the `table` of `run`."""
    info = context.model.info
    y_true = table["label"]
    y_pred = table["predicted"]
    correct_counts, class_sizes = classification.count_by_class(y_true, table["correct"], info.class_count)
    class_names = info.class_names or context.test.class_names
    majority_baseline = _compute_majority_baseline(table, class_names)
    details = {
        "majority_baseline": majority_baseline,
        "ece_if_calibrated": calibration.compute_ece_floor(table["confidence"]),
        "per_class_accuracy": [
            float(correct_count / size) if size else None
            for correct_count, size in zip(correct_counts, class_sizes, strict=True)
        ],
        "confusion": classification.compute_sparse_confusion_matrix(y_true, y_pred).tolist(),
        "reliability": calibration.compute_reliability_curve(table["confidence"], table["correct"]),
        "risk_coverage": _compute_risk_coverage_curve(table),
    }
    notes = tuple(_describe_class_sizes(class_sizes, majority_baseline))
    return CheckResult(table, estimate_metrics(_METRICS, table), details, _find_issues(table, context), notes)


def _find_issues(table: Table, context: EvaluationContext) -> tuple[ValidityIssue, ...]:
    """Judges the argmax, or the order of the scores if a fitted rule decides: that of `--costs` or of an export."""
    info = context.model.info
    has_exported_rule = info.export is not None and bool(info.export.costs or info.export.max_miss_rate)
    if context.settings.costs is None and not has_exported_rule:
        class_names = info.class_names or context.test.class_names
        allow_weak_classes = context.settings.allow_weak_classes
        return find_validity_issues(
            table["label"], table["predicted"], info.class_count, class_names, allow_weak_classes
        )
    log_probabilities = context.model.head.compute_log_probabilities(context.outputs.logits, np)
    return find_roc_auc_validity_issues(table["label"], log_probabilities)


def _compute_majority_baseline(table: Table, class_names: Sequence[str]) -> dict[str, Any]:
    """Returns the most frequent class, and the accuracy and balanced accuracy of always predicting it."""
    class_index = int(np.bincount(table["label"], table["weight"]).argmax())
    metrics = {key: _METRICS[key] for key in ("accuracy", "balanced_accuracy")}
    estimates = estimate_metrics(metrics, table | {"correct": table["label"] == class_index})
    return {"class": get_class_name(class_names, class_index)} | {key: estimates[key].value for key in metrics}


def _describe_class_sizes(class_sizes: np.ndarray, majority_baseline: dict[str, Any]) -> Iterator[str]:
    present_sizes = class_sizes[class_sizes > 0]
    if absent_count := len(class_sizes) - len(present_sizes):
        class_count = len(class_sizes)
        yield f"{absent_count:,} of the {class_count:,} classes have no test image, so their recall is not measured."
    if majority_baseline["accuracy"] >= 1 / len(present_sizes) + _MIN_MAJORITY_EXCESS:
        yield (
            f"Always predicting the majority class, {majority_baseline['class']}, scores "
            f"{majority_baseline['accuracy']:.1%} accuracy and {majority_baseline['balanced_accuracy']:.1%} balanced "
            "accuracy."
        )
    if present_sizes.min() < min(MIN_BALANCED_CLASS_SIZE, present_sizes.max()):
        yield (
            f"In balanced metrics, a class of n < {MIN_BALANCED_CLASS_SIZE} test images has "
            f"n/{MIN_BALANCED_CLASS_SIZE} of a class's weight. That applies to "
            f"{np.count_nonzero(present_sizes < MIN_BALANCED_CLASS_SIZE):,} of the {len(present_sizes):,} classes."
        )


def _compute_risk_coverage_curve(table: Table) -> dict[str, list[float]]:
    risks = risk_coverage.compute_risks(table["confidence"], table["correct"])
    accepted_counts = np.unique(np.linspace(0, len(risks), _CURVE_POINT_COUNT + 1)[1:].round().clip(1).astype(int))
    return {"coverage": round_points(accepted_counts / len(risks)), "risk": round_points(risks[accepted_counts - 1])}


CHECK = Check(
    name="clean",
    version=2,
    metrics=_METRICS,
    class_metrics=_CLASS_METRICS,
    run=run,
    summarize=summarize,
    settings=("allow_weak_classes", "costs"),
    dependencies=("class_sizes",),
)
