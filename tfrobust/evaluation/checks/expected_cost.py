"""The expected cost check: the mean of `--costs` under a decision rule fitted on neither scored nor training images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrobust.core.errors import CheckSkippedError, format_list
from tfrobust.core.results import HIGHER_IS_BETTER, LOWER_IS_BETTER, CheckResult, Metric, Table, estimate_metrics
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.fit_folds import FitSource, select_fit_folds
from tfrobust.metrics import one_vs_rest
from tfrobust.metrics.classification import count_by_class
from tfrobust.metrics.expected_cost import EXPECTED_COST
from tfrobust.policy.costs import compute_prior_shift, fit_class_calibration, predict_min_cost

_MAX_LOGITS_PER_CHUNK = 2**21
_MIN_CLASS_FIT_COUNT = 5
_METRICS = {
    "expected_cost": Metric(
        "expected cost", LOWER_IS_BETTER, ("cost", "max_cost", "weight"), EXPECTED_COST, is_headline=True
    )
}
_CLASS_METRICS = {
    "rule_recall": Metric("rule recall", HIGHER_IS_BETTER, ("is_recalled",), one_vs_rest.RECALL, is_fraction=True),
    "rule_precision": Metric(
        "rule precision",
        HIGHER_IS_BETTER,
        ("is_positive", "is_predicted", "weight"),
        one_vs_rest.PRECISION,
        is_fraction=True,
    ),
}


def run(context: EvaluationContext) -> Table:
    """Returns the rule's prediction and its cost for each test image, and what the rule was fitted on.

    Raises:
        CheckSkippedError: Without `--costs`, or without images of two classes to fit the rule on.
        InputError: If `--costs` does not match the model's classes.
    """
    cost_matrix = _resolve_cost_matrix(context)
    head = context.model.head
    labels = context.test.y_true
    source, folds = select_fit_folds(context, min_class_count=2)
    if source is FitSource.CROSS_FIT and len(np.unique(labels)) < 2:
        raise CheckSkippedError("a decision rule needs images of at least 2 classes, got 1; pass --validation")
    weights = context.compute_weights(labels)
    class_weights = np.ones(len(cost_matrix))
    class_weights[labels] = weights
    test_class_sizes = np.rint(np.bincount(labels, weights / weights.min(), len(cost_matrix))).astype(int)
    predicted = np.empty(len(labels), int)
    class_fit_counts = np.empty(len(labels), int)
    is_shifted = False
    for fold in folds:
        class_sizes = np.bincount(fold.labels, minlength=len(cost_matrix))
        log_probabilities = head.compute_log_probabilities(fold.logits.astype(float), np)
        calibration = fit_class_calibration(log_probabilities, fold.labels, cost_matrix)
        if source is FitSource.CROSS_FIT:
            prior_shift = np.log(class_weights)
        else:
            prior_shift = compute_prior_shift(class_sizes, test_class_sizes)
            is_shifted = bool(prior_shift.any())
        calibration = calibration._replace(biases=calibration.biases + prior_shift)
        class_fit_counts[fold.scored_rows] = class_sizes[labels[fold.scored_rows]]
        for rows in np.array_split(fold.scored_rows, 1 + context.outputs.logits.size // _MAX_LOGITS_PER_CHUNK):
            log_probabilities = head.compute_log_probabilities(context.outputs.logits[:, rows].astype(float), np)
            predicted[rows] = predict_min_cost(calibration, log_probabilities, cost_matrix)
    return {
        "id": context.test.ids,
        "label": labels,
        "predicted": predicted,
        "weight": weights,
        "cost": cost_matrix[labels, predicted],
        "max_cost": cost_matrix.max(axis=1)[labels],
        "argmax_cost": cost_matrix[labels, context.predictions.y_pred],
        "fit_source": np.full(len(labels), source),
        "fit_count": np.full(len(labels), sum(len(fold.labels) for fold in folds)),
        "class_fit_count": class_fit_counts,
        "is_prior_shifted": np.full(len(labels), is_shifted),
    }


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes the expected cost, the rule's recall and precision, and the costs of simpler rules from `table`.

    A class is costly if its worst misclassification costs more than that of the class for which it is cheapest. An
    image is flagged if the rule predicts a costly class.
    """
    cost_matrix = _resolve_cost_matrix(context)
    class_names = _get_class_names(context)
    is_costly = cost_matrix.max(axis=1) > cost_matrix.max(axis=1).min()
    fractions = table["weight"] / table["weight"].sum()
    constant_costs = np.bincount(table["label"], fractions, len(cost_matrix)) @ cost_matrix
    source = FitSource(table["fit_source"][0])
    details = {
        "fitted_on": source.describe(int(table["fit_count"][0])),
        "flagged_fraction": float(fractions @ is_costly[table["predicted"]]) if is_costly.any() else None,
        "argmax_cost": float(fractions @ table["argmax_cost"]),
        "constant_class": class_names[constant_costs.argmin()],
        "constant_cost": float(constant_costs.min()),
        "classes": _summarize_classes(table, class_names, is_costly),
    }
    notes = _list_notes(table, class_names, is_costly)
    if context.data.validation and source is not FitSource.VALIDATION:
        notes.append(
            "The validation images are test or training images, or have one class, so the decision rule was not "
            "fitted on them."
        )
    result_table = {name: table[name] for name in ("id", "label", "predicted", "weight", "cost", "max_cost")}
    return CheckResult(result_table, estimate_metrics(_METRICS, table), {"decision_rule": details}, notes=tuple(notes))


def _get_class_names(context: EvaluationContext) -> Sequence[str]:
    info = context.model.info
    return (*info.class_names, *map(str, range(len(info.class_names), info.class_count)))


def _resolve_cost_matrix(context: EvaluationContext) -> np.ndarray:
    if context.settings.costs is None:
        raise CheckSkippedError("pass --costs")
    return context.settings.costs.resolve_matrix(_get_class_names(context), context.model.info.class_count)


def _summarize_classes(table: Table, class_names: Sequence[str], is_costly: np.ndarray) -> list[dict[str, Any]]:
    is_correct = table["label"] == table["predicted"]
    correct_counts, class_sizes = count_by_class(table["label"], is_correct, len(class_names))
    correct_weights = np.bincount(table["predicted"], table["weight"] * is_correct, len(class_names))
    predicted_weights = np.bincount(table["predicted"], table["weight"], len(class_names))
    return [
        {
            "name": name,
            "is_costly": bool(is_costly[index]),
            "image_count": int(class_sizes[index]),
            "recall": float(correct_counts[index] / class_sizes[index]) if class_sizes[index] else None,
            "precision": float(correct_weights[index] / predicted_weights[index]) if predicted_weights[index] else None,
        }
        for index, name in enumerate(class_names)
    ]


def _list_notes(table: Table, class_names: Sequence[str], is_costly: np.ndarray) -> list[str]:
    def format_costly_classes(indices: np.ndarray) -> str:
        return format_list((class_names[index] for index in indices if is_costly[index]), 5)

    notes = []
    if names := format_costly_classes(np.setdiff1d(np.arange(len(class_names)), table["label"])):
        notes.append(f"The expected cost omits the costly classes that have no test image: {names}.")
    if names := format_costly_classes(np.unique(table["label"][table["class_fit_count"] < _MIN_CLASS_FIT_COUNT])):
        notes.append(
            f"The decision rule was fitted on fewer than {_MIN_CLASS_FIT_COUNT} images of {names}, so more labeled "
            "images could lower the expected cost."
        )
    if table["is_prior_shifted"][0]:
        notes.append(
            "The images that the decision rule was fitted on have other class frequencies than the test images. Its "
            "biases were adjusted to those of the test images."
        )
    return notes


CHECK = Check(
    name="expected_cost",
    version=1,
    metrics=_METRICS,
    class_metrics=_CLASS_METRICS,
    run=run,
    summarize=summarize,
    settings=("costs",),
    dependencies=("validation", "held_out", "class_sizes"),
)
