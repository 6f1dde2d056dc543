"""Finds the classes of which `--limit` leaves too few test images to estimate the recall."""

import numpy as np

from tfrobust.core.errors import format_list
from tfrobust.evaluation.analysis.comparison import has_results
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.classification import count_by_class
from tfrobust.metrics.validity import MIN_WEAK_CLASS_SIZE, get_class_name


def count_measured_images(model: ModelResult) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of correct predictions `[K]` and of measured images `[K]` for each class of `model`."""
    table = model.results["clean"].table
    return count_by_class(table["label"], table["correct"].astype(bool), model.info.class_count)


def is_undersampled(model: ModelResult) -> np.ndarray:
    """Returns a mask `[K]` of the classes of `model` that `--limit` reduced to below `MIN_WEAK_CLASS_SIZE` images."""
    _, image_counts = count_measured_images(model)
    return (image_counts < MIN_WEAK_CLASS_SIZE) & (model.omitted_counts > 0)


def is_possibly_weak(model: ModelResult) -> np.ndarray:
    """Returns a mask `[K]` of the undersampled classes of `model` that could be weak at `MIN_WEAK_CLASS_SIZE` images.

    A class of that size with one correct prediction is not weak, so one also clears an undersampled class.
    """
    correct_counts, image_counts = count_measured_images(model)
    return is_undersampled(model) & (correct_counts == 0) & (image_counts + model.omitted_counts >= MIN_WEAK_CLASS_SIZE)


def describe_undersampling(model: ModelResult, is_listed: np.ndarray) -> str:
    """Returns a clause that names the classes of `model` in the mask `is_listed` `[K]`, with their counts."""
    correct_counts, image_counts = count_measured_images(model)
    descriptions = [
        f"{get_class_name(model.class_names, index)} ({correct_counts[index]} of {image_counts[index]} correct)"
        for index in sorted(np.flatnonzero(is_listed).tolist(), key=lambda index: correct_counts[index])
    ]
    noun = "class" if len(descriptions) == 1 else "classes"
    return f"--limit leaves fewer than {MIN_WEAK_CLASS_SIZE} images of {noun} {format_list(descriptions, 5)}"


def list_undersampling_notes(model: ModelResult) -> list[str]:
    """Returns a note on the undersampled classes of `model`, if there are any."""
    if not has_results(model) or not (is_listed := is_undersampled(model)).any():
        return []
    return [f"Recall could not be tested where {describe_undersampling(model, is_listed)}. Raise --limit to test it."]
