"""Resolves `--class_weight` to a loss weight for each class."""

import numpy as np

from tfrobust.core.class_values import ClassValues
from tfrobust.core.errors import InputError
from tfrobust.data.class_values import resolve_class_values
from tfrobust.data.dataset import ImageDataset


def compute_class_weights(
    class_weight: ClassValues | str | None, training: ImageDataset, class_count: int
) -> np.ndarray | None:
    """Returns the float32 weights `[class_count]` that `class_weight` specifies, or None if it is None.

    `"balanced"` gives a class with n of the N `training` images the weight N/(K·n), where K counts the classes that
    have images. A class that `class_weight` does not name has the weight 1.

    Raises:
        InputError: If `class_weight` names an unknown class, or gives every training image the weight 0.
    """
    if class_weight is None:
        return None
    class_sizes = np.bincount(training.y_true, minlength=class_count)
    if isinstance(class_weight, str):
        return (len(training) / (np.count_nonzero(class_sizes) * np.maximum(class_sizes, 1))).astype(np.float32)
    weights_by_index = resolve_class_values(class_weight, training.class_names, class_count, "--class_weight")
    weights = np.array([weights_by_index.get(index, 1.0) for index in range(class_count)], np.float32)
    if not weights @ class_sizes:
        raise InputError(
            f"--class_weight={class_weight} gives every training image the weight 0. Expected a positive weight for "
            "at least one class with images."
        )
    return weights
