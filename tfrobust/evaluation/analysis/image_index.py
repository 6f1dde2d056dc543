"""Maps the test images to the rows of the checks' per-image tables."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfrobust.core.results import Table
from tfrobust.data.dataset import ImageDataset
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.validity import get_class_name
from tfrobust.stats.paired_comparison import make_row_keys


@dataclasses.dataclass(frozen=True, eq=False)
class ImageIndex:
    """N test images, of which U are unique in their pixels and label.

    Attributes:
        names: Paths within the source, or row numbers `[N]`.
        labels: Labels as the data numbers them `[N]`.
        label_names: Class names from the data, or else from a model. Empty if neither has any.
        unique_indices: Index of the first occurrence of each unique image `[U]`.
        inverse_indices: For each test image, its index among the unique images `[N]`.
        unique_ids: Content hashes of the unique images `[U]`.
    """

    names: Sequence[str | int]
    labels: np.ndarray
    label_names: tuple[str, ...]
    unique_indices: np.ndarray
    inverse_indices: np.ndarray
    unique_ids: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: ImageDataset, models: Sequence[ModelResult]) -> Self:
        """Indexes `dataset`. If it has no class names, those of the first of `models` that has any are used."""
        unique_indices, inverse_indices = dataset.find_unique()
        label_names = tuple(dataset.class_names)
        if not label_names and (named_model := next((model for model in models if model.class_names), None)):
            label_names = tuple(
                get_class_name(named_model.class_names, class_index) if class_index >= 0 else str(label)
                for label, class_index in enumerate(named_model.label_to_class)
            )
        names = [name if isinstance(name, str) else int(name) for name in dataset.names]
        return cls(names, dataset.y_true, label_names, unique_indices, inverse_indices, dataset.ids[unique_indices])

    def find_rows(self, table: Table) -> np.ndarray:
        """Returns the row in `table` of each unique image `[U]`, or -1. Rows of OOD images are ignored."""
        if np.array_equal(table["id"], self.unique_ids):
            return np.arange(len(self.unique_ids))
        test_rows = np.flatnonzero(table["known"]) if "known" in table else np.arange(len(table["id"]))
        _, image_indices, row_indices = np.intersect1d(
            make_row_keys(self.unique_ids), make_row_keys(table["id"][test_rows]), return_indices=True
        )
        rows = np.full(len(self.unique_ids), -1)
        rows[image_indices] = test_rows[row_indices]
        return rows

    def get_output_names(self, model: ModelResult) -> list[str]:
        """Returns a name for each output of `model`, spelled as in the data for the classes that the data has."""
        names = [get_class_name(model.class_names, index) for index in range(model.info.class_count)]
        for name, class_index in zip(self.label_names, model.label_to_class, strict=False):
            if class_index >= 0:
                names[class_index] = name
        return names
