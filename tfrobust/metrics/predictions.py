"""`Predictions`: the per-image scalars that the metrics are computed from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tfrobust.core.heads import Head

_MAX_LOGITS_PER_CHUNK = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """A model's predictions, as arrays `[N]`.

    Attributes:
        y_true: The true classes.
        y_pred: The predicted classes.
        confidence: The head's own confidence in the predicted class.
        nll: The negative log-likelihood of the label under the K-class distribution.
        brier: The Brier score of that distribution.
    """

    y_true: np.ndarray
    y_pred: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def from_logits(cls, head: Head, logits: np.ndarray, labels: np.ndarray, temperature: Any = 1.0) -> Self:
        """Reduces logits to predictions.

        With p the mean distribution over the S samples and c the label, the NLL is −ln p_c and the Brier score is
        Σ_k (p_k − [k = c])² (Brier 1950).

        Args:
            head: The head that converts logits to probabilities.
            logits: The logits `[S,N,K]`.
            labels: The true classes `[N]`.
            temperature: A scalar or an array `[N,1]` that divides the logits. It does not affect `y_pred`.

        Examples:
            >>> from tfrobust.core.heads import HEADS
            >>> result = Predictions.from_logits(HEADS["softmax"], np.log([[[0.8, 0.2]]]), np.array([1]))
            >>> result.y_pred.item(), round(result.nll.item(), 4), round(result.brier.item(), 2)
            (0, 1.6094, 1.28)
        """
        chunk_size = max(1, _MAX_LOGITS_PER_CHUNK // (logits.shape[0] * logits.shape[2]))
        if len(labels) > chunk_size:
            temperatures = np.broadcast_to(temperature, (len(labels), 1))
            chunks = (slice(start, start + chunk_size) for start in range(0, len(labels), chunk_size))
            return cls.concatenate(
                [cls.from_logits(head, logits[:, chunk], labels[chunk], temperatures[chunk]) for chunk in chunks]
            )
        z = np.asarray(logits, np.float64)
        rows = np.arange(len(labels))
        with np.errstate(invalid="ignore", over="ignore"):
            predicted = head.compute_class_scores(z, np).argmax(axis=1)
            log_probabilities = head.compute_log_probabilities(z / temperature, np)
            confidence = head.compute_mean_confidences(z / temperature, np)[rows, predicted]
            residuals = np.exp(log_probabilities)
        residuals[rows, labels] -= 1
        nll = 0.0 - log_probabilities[rows, labels]  # Unlike negation, this never gives −0.0.
        return cls(labels, predicted, confidence, nll, np.square(residuals).sum(axis=1))

    @classmethod
    def concatenate(cls, batches: Sequence["Predictions"]) -> Self:
        """Concatenates the predictions of `batches`."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*(np.concatenate([getattr(batch, name) for batch in batches]) for name in names))

    def take(self, indices: np.ndarray) -> "Predictions":
        """Returns the predictions for the images at `indices`."""
        return Predictions(*(getattr(self, field.name)[indices] for field in dataclasses.fields(self)))

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each prediction equals the label."""
        return self.y_pred == self.y_true
