"""Lays out the metrics of each class as a table."""

from typing import NamedTuple

from tfrobust.evaluation.analysis.records import ClassRecall, ModelSummary
from tfrobust.evaluation.catalog import CLASS_METRICS, make_class_key

_MAX_ROW_COUNT = 20


class ClassRow(NamedTuple):
    """One class, with the metric key of each column."""

    recall: ClassRecall
    keys: list[str]


class ClassTable(NamedTuple):
    """The classes with the lowest recall. `omitted_count` others have no row."""

    column_labels: list[str]
    rows: list[ClassRow]
    omitted_count: int


def build_class_table(model: ModelSummary) -> ClassTable:
    """Returns the table of `model`. It has no rows if a stored report has no metrics of classes."""
    recalls = [recall for recall in model.class_recalls if make_class_key(recall.name, "recall") in model.metrics]
    recalls = recalls[:_MAX_ROW_COUNT]
    metric_names = [
        name for name in CLASS_METRICS if any(make_class_key(recall.name, name) in model.metrics for recall in recalls)
    ]
    return ClassTable(
        [CLASS_METRICS[name].label for name in metric_names],
        [ClassRow(recall, [make_class_key(recall.name, name) for name in metric_names]) for recall in recalls],
        len(model.class_recalls) - len(recalls),
    )
