"""Lays out a confusion matrix at a size that a page can show."""

from typing import NamedTuple

from tfrobust.evaluation.analysis.records import ClassRecall, ConfusionCount, ModelSummary
from tfrobust.metrics.validity import get_class_name

_MAX_CLASS_COUNT = 20
_MAX_CONFUSED_PAIR_COUNT = 5


class ConfusedPair(NamedTuple):
    """The number of images of class `label` that were classified as `predicted`."""

    label: str
    predicted: str
    image_count: int


class ConfusionRow(NamedTuple):
    """One true class, with an image count for each column of its matrix."""

    recall: ClassRecall
    precision: float | None
    counts: list[int]


class ConfusionMatrix(NamedTuple):
    """Rows of true classes, and columns that start with the same classes. `omitted_count` classes have no row."""

    rows: list[ConfusionRow]
    column_names: list[str]
    omitted_count: int


def _list_errors(model: ModelSummary) -> list[ConfusionCount]:
    """Returns the off-diagonal cells for `model`, by descending count."""
    errors = (cell for cell in model.confusion_counts if cell.label != cell.predicted)
    return sorted(errors, key=lambda cell: -cell.image_count)


def list_confused_pairs(model: ModelSummary) -> list[ConfusedPair]:
    """Returns the most frequent misclassifications of `model`."""
    return [
        ConfusedPair(get_class_name(model.class_names, label), get_class_name(model.class_names, predicted), count)
        for label, predicted, count in _list_errors(model)[:_MAX_CONFUSED_PAIR_COUNT]
    ]


def build_confusion_matrix(model: ModelSummary) -> ConfusionMatrix:
    """Returns the matrix of `model` over all classes, or over the most confused ones if there are too many.

    Predictions of a class without a column are summed in a last column.
    """
    recalls = {recall.class_index: recall for recall in model.class_recalls}
    class_indices = sorted(recalls)
    if len(class_indices) > _MAX_CLASS_COUNT:
        confused_indices = [index for cell in _list_errors(model) for index in cell[:2] if index in recalls]
        class_indices = list(dict.fromkeys([*confused_indices, *class_indices]))[:_MAX_CLASS_COUNT]
    row_indices = {class_index: row_index for row_index, class_index in enumerate(class_indices)}
    counts = [[0] * (len(class_indices) + 1) for _ in class_indices]
    for label, predicted, count in model.confusion_counts:
        if label in row_indices:
            counts[row_indices[label]][row_indices.get(predicted, -1)] += count
    column_names = [recalls[index].name for index in class_indices]
    if any(row[-1] for row in counts):
        column_names.append("other classes")
    rows = [
        ConfusionRow(recalls[index], model.compute_precision(index), row[: len(column_names)])
        for index, row in zip(class_indices, counts, strict=True)
    ]
    return ConfusionMatrix(rows, column_names, len(recalls) - len(class_indices))
