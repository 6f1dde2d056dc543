"""The outputs of a model for a set of images."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """The outputs of a model for N images, without labels.

    Attributes:
        ids: The image ids, uint64 `[N]`.
        logits: float32 `[S,N,K]`, for S Monte Carlo samples and K classes.
        feature_columns: Per-image arrays that were computed from the features, by name.
    """

    ids: np.ndarray
    logits: np.ndarray
    feature_columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: np.ndarray | slice) -> "Outputs":
        """Returns the outputs for the images at `indices`."""
        columns = {name: values[indices] for name, values in self.feature_columns.items()}
        return Outputs(self.ids[indices], self.logits[:, indices], columns)

    @classmethod
    def concatenate(cls, chunks: Sequence["Outputs"]) -> "Outputs":
        """Returns `chunks` concatenated along the image axis."""
        names = chunks[0].feature_columns
        columns = {name: np.concatenate([chunk.feature_columns[name] for chunk in chunks]) for name in names}
        ids = np.concatenate([chunk.ids for chunk in chunks])
        logits = np.concatenate([chunk.logits for chunk in chunks], axis=1)
        return cls(ids, logits, columns)
