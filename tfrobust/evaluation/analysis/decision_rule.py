"""Describes the decision rule that `--costs` fits."""

from collections.abc import Iterator, Mapping
from typing import Any

from tfrobust.core.errors import format_list
from tfrobust.evaluation.analysis.records import ModelSummary
from tfrobust.evaluation.analysis.text.formatting import format_decimal, format_percent

_MAX_LISTED_CLASS_COUNT = 3


def _describe_class(summary: Mapping[str, Any]) -> str:
    precision = "no" if summary["precision"] is None else format_percent(summary["precision"])
    return f"{format_percent(summary['recall'])} recall at {precision} precision on class {summary['name']}"


def describe_decision_rule(name: str, model: ModelSummary) -> Iterator[str]:
    """Yields sentences on the rule of the model `name`: its results on the costly classes, and simpler rules' costs."""
    if not (rule := model.details.get("decision_rule")):
        return
    classes = [summary for summary in rule["classes"] if summary["image_count"]]
    classes = [summary for summary in classes if summary["is_costly"]] or classes
    clauses = map(_describe_class, sorted(classes, key=lambda summary: summary["recall"]))
    sentence = f"The cost-minimizing rule of {name} has {format_list(clauses, _MAX_LISTED_CLASS_COUNT)}."
    if rule["flagged_fraction"] is not None:
        sentence += f" It flags {format_percent(rule['flagged_fraction'])} of the images."
    yield sentence
    yield (
        f"The cost per image is {format_decimal(model.metrics['expected_cost'].value)} with that rule, "
        f"{format_decimal(rule['argmax_cost'])} with the argmax, and {format_decimal(rule['constant_cost'])} for "
        f"always predicting {rule['constant_class']}. This verdict's recalls are the rules', and the accuracies "
        "and weaknesses are the argmax's."
    )
