"""`DecisionScores`: the per-image values on which thresholds are fitted and tested."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfrobust.core.policy import AbstentionReason, Policy
from tfrobust.core.results import Table, concatenate_tables
from tfrobust.policy.decision import compute_abstention_reasons

_CHUNK_SIZE = 1024


def apply_in_chunks(function: Callable[[np.ndarray], Table], logits: np.ndarray) -> Table:
    """Applies `function` to chunks of `logits` `[S,N,K]` along N, and concatenates the results."""
    starts = range(0, logits.shape[1], _CHUNK_SIZE)
    return concatenate_tables([function(logits[:, start : start + _CHUNK_SIZE]) for start in starts])


@dataclasses.dataclass(frozen=True, eq=False)
class DecisionScores:
    """Arrays `[N]` for distinct images.

    Attributes:
        y_pred: The predicted class.
        confidence: The confidence in `y_pred`, after temperature scaling.
        distance: Cosine distance to the nearest centroid. 0 without centroids, and NaN for an image in one.
        y_true: The true class, or −1 for an out-of-distribution image.
        is_abstention: Whether the `DecisionRule` abstains, whatever the thresholds. A scalar applies to all images.
        is_overridden: Whether its label is not the most probable class. A scalar applies to all images.
    """

    y_pred: np.ndarray
    confidence: np.ndarray
    distance: np.ndarray
    y_true: np.ndarray
    is_abstention: np.ndarray = np.False_  # type: ignore[assignment]
    is_overridden: np.ndarray = np.False_  # type: ignore[assignment]

    def __post_init__(self) -> None:
        for name in ("is_abstention", "is_overridden"):
            object.__setattr__(self, name, np.broadcast_to(getattr(self, name), len(self)))

    @classmethod
    def from_decisions(cls, decisions: Table, is_accepted: np.ndarray, y_true: np.ndarray) -> "DecisionScores":
        """Returns the scores for the outputs of `decide`, whose policy has no confidence or distance threshold."""
        label, probabilities = decisions["label"], decisions["probabilities"]
        is_overridden = probabilities[np.arange(len(label)), label] < probabilities.max(axis=1)
        return cls(label, decisions["confidence"], decisions["distance"], y_true, ~is_accepted, is_overridden)

    def __len__(self) -> int:
        return len(self.y_pred)

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each prediction equals its label."""
        return self.y_pred == self.y_true

    def take(self, indices: np.ndarray | slice) -> "DecisionScores":
        """Returns the scores of the images at `indices`, which may also be a mask or a slice."""
        return DecisionScores(**{name: values[indices] for name, values in vars(self).items()})

    def is_accepted_by(self, policy: Policy) -> np.ndarray:
        """Returns whether `policy` accepts each image."""
        return ~self.is_abstention & (
            compute_abstention_reasons(policy, self.y_pred, self.confidence, self.distance, np)
            == AbstentionReason.ACCEPTED
        )
