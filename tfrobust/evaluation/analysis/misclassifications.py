"""Finds confident misclassifications, regressions from the baseline, and probable label errors."""

from collections.abc import Sequence

import numpy as np

from tfrobust.evaluation.analysis.image_index import ImageIndex
from tfrobust.evaluation.analysis.records import ImageList, ImagePrediction
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.label_noise import compute_label_error_probabilities
from tfrobust.metrics.validity import get_class_name

_MAX_EXAMPLE_COUNT = 12
_LABEL_ERROR_THRESHOLD = 0.5


def _create_example(
    index: ImageIndex, unique_index: int, predicted: str | None, confidence: float | None
) -> ImagePrediction:
    image_index = int(index.unique_indices[unique_index])
    label = get_class_name(index.label_names, int(index.labels[image_index]))
    return ImagePrediction(image_index, index.names[image_index], label, predicted, confidence)


def _mask_by_correctness(index: ImageIndex, model: ModelResult, *, is_correct: bool) -> np.ndarray:
    """Returns a mask `[U]` of the unique images that `model` was measured on, with the outcome `is_correct`."""
    table = model.results["clean"].table
    rows = index.find_rows(table)
    return (rows >= 0) & (table["correct"][rows] == is_correct)


def find_misclassifications(index: ImageIndex, model: ModelResult, baseline: ModelResult | None = None) -> ImageList:
    """Returns the images that `model` misclassifies, by descending confidence.

    With `baseline`, only the regressions are returned: the images that `baseline` classifies correctly.
    """
    is_listed = _mask_by_correctness(index, model, is_correct=False)
    if baseline:
        is_listed &= _mask_by_correctness(index, baseline, is_correct=True)
    table = model.results["clean"].table
    class_names = index.get_output_names(model)
    unique_indices = np.flatnonzero(is_listed)
    rows = index.find_rows(table)[unique_indices]
    order = np.lexsort((-table["nll"][rows], -table["confidence"][rows]))[:_MAX_EXAMPLE_COUNT]
    examples = [
        _create_example(index, unique_index, class_names[table["predicted"][row]], float(table["confidence"][row]))
        for unique_index, row in zip(unique_indices[order], rows[order], strict=True)
    ]
    return ImageList(len(unique_indices), examples)


def _average_probabilities(
    index: ImageIndex, models: Sequence[ModelResult], label_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Averages the class probabilities of `models` over the data's `label_count` labels.

    Returns:
        The indices `[M]` of the unique images that any model was measured on, and their mean probabilities
        `[M, label_count]`. If a model has classes that the data lacks, an extra column holds their sum.
    """
    has_extra_classes = any(model.info.class_count > np.count_nonzero(model.label_to_class >= 0) for model in models)
    sums = np.zeros((len(index.unique_ids), label_count + has_extra_classes), np.float32)
    model_counts = np.zeros(len(index.unique_ids), np.float32)
    for model in models:
        assert model.load_probabilities
        probabilities = model.load_probabilities()
        rows = index.find_rows(model.results["clean"].table)
        unique_indices = np.flatnonzero(rows >= 0)
        rows = rows[unique_indices]
        mapped_labels = np.flatnonzero(model.label_to_class >= 0)
        sums[np.ix_(unique_indices, mapped_labels)] += probabilities[np.ix_(rows, model.label_to_class[mapped_labels])]
        if has_extra_classes:
            extra_classes = np.setdiff1d(np.arange(model.info.class_count), model.label_to_class)
            sums[unique_indices, -1] += probabilities[np.ix_(rows, extra_classes)].sum(axis=1)
        model_counts[unique_indices] += 1
    unique_indices = np.flatnonzero(model_counts)
    return unique_indices, sums[unique_indices] / model_counts[unique_indices, None]


def find_suspect_labels(index: ImageIndex, trusted_models: Sequence[ModelResult]) -> tuple[np.ndarray, ImageList]:
    """Finds the images that `trusted_models` show to be probably mislabeled, or whose duplicate has another label.

    Returns:
        A mask `[U]` over the unique images, and their list by descending probability of a label error.
    """
    _, group_indices, group_sizes = np.unique(index.unique_ids, return_inverse=True, return_counts=True)
    error_probabilities = np.zeros(len(index.unique_ids))
    predictions = {}
    if models := [model for model in trusted_models if model.load_probabilities]:
        label_count = max(len(model.label_to_class) for model in models)
        unique_indices, probabilities = _average_probabilities(index, models, label_count)
        labels = index.labels[index.unique_indices[unique_indices]]
        error_probabilities[unique_indices] = compute_label_error_probabilities(probabilities, labels)
        for row in np.flatnonzero(error_probabilities[unique_indices] > _LABEL_ERROR_THRESHOLD):
            label = int(probabilities[row].argmax())
            name = get_class_name(index.label_names, label) if label < label_count else "a class that the data lacks"
            predictions[unique_indices[row]] = (name, float(probabilities[row, label]))
    is_mislabeled = error_probabilities > _LABEL_ERROR_THRESHOLD
    is_suspect = is_mislabeled | (group_sizes[group_indices] > 1)
    suspect_count = int(is_suspect.sum())
    order = np.lexsort((group_indices, -np.where(is_mislabeled, error_probabilities, 0), ~is_suspect))
    examples = [
        _create_example(index, unique_index, *predictions.get(unique_index, (None, None)))
        for unique_index in order[: min(_MAX_EXAMPLE_COUNT, suspect_count)]
    ]
    return is_suspect, ImageList(suspect_count, examples)
