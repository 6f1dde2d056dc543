"""The per-image results of `monitor`, which `images.csv` holds."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfrobust.core.policy import AbstentionReason
from tfrobust.data.dataset import ImageDataset
from tfrobust.monitoring.decisions import Decisions

_CHUNK_SIZE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class DecisionTable:
    """A row for each image of `dataset`. `y_true` holds output indices, with -1 for no label, or is None."""

    dataset: ImageDataset
    decisions: Decisions
    y_true: np.ndarray | None

    @property
    def columns(self) -> list[str]:
        """The keys that a row may have, in order."""
        label_columns = [] if self.y_true is None else ["label", "correct"]
        return ["image", "predicted", "accept", "reason", "confidence", "distance", *label_columns, "problem"]

    def iterate_rows(self, indices: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
        """Yields the rows at `indices`, or all rows. A row omits the columns that do not apply to its image."""
        decisions = self.decisions
        indices = np.arange(len(self.dataset)) if indices is None else indices
        names = (name for chunk in self.dataset.take(indices).iterate_chunks(_CHUNK_SIZE) for name in chunk.names)
        for index, name in zip(map(int, indices), names, strict=True):
            reason = AbstentionReason(decisions.reason[index])
            predicted = int(decisions.predicted[index])
            row: dict[str, Any] = {"image": name, "accept": reason == AbstentionReason.ACCEPTED, "reason": reason.text}
            if predicted >= 0:
                row["predicted"] = decisions.class_names[predicted]
                row["confidence"] = float(decisions.confidence[index])
                row["distance"] = float(decisions.distance[index])
            if self.y_true is not None and (label := int(self.y_true[index])) >= 0:
                row |= {"label": decisions.class_names[label], "correct": label == predicted}
            if index in decisions.read_errors:
                row["problem"] = decisions.read_errors[index]
            yield row
