"""Tests the predicted classes for drift: their whole distribution, and the relative change of each one."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfrobust.core.errors import format_list
from tfrobust.monitoring.drift_result import DriftResult, HistogramBin
from tfrobust.stats import drift

_MAX_BIN_COUNT = 10
_MAX_DESCRIBED_CLASS_COUNT = 3


@dataclasses.dataclass(frozen=True, eq=False)
class ClassHistograms:
    """The number of predictions `[K]` of each of `class_names`, on the reference images and on the new inputs."""

    class_names: Sequence[str]
    reference_counts: np.ndarray
    new_counts: np.ndarray

    @classmethod
    def from_predictions(cls, class_counts: list[int], y_pred: np.ndarray, class_names: Sequence[str]) -> Self:
        """Counts `y_pred` `[N]`. The reference's `class_counts` may omit trailing classes that were never predicted."""
        reference_counts = np.pad(class_counts, (0, len(class_names) - len(class_counts)))
        return cls(class_names, reference_counts, np.bincount(y_pred, minlength=len(class_names)))

    def compare_distributions(self, alpha: float, tolerance: float) -> DriftResult:
        """Tests whether the total variation distance exceeds `tolerance`."""
        bins = self._create_bins(np.argsort(-self._compute_differences(), kind="stable"))
        changes = (
            f"{item.name} from {item.before:.1%} to {item.now:.1%}" for item in bins[:_MAX_DESCRIBED_CLASS_COUNT]
        )
        return DriftResult.from_test(
            drift.compare_class_distributions(self.reference_counts, self.new_counts, alpha, tolerance),
            f"The distribution of predicted classes has changed: {'; '.join(changes)}.",
            bins,
        )

    def compare_frequencies(self, alpha: float, max_factor: float) -> DriftResult:
        """Tests whether the frequency of any class has risen or fallen by more than `max_factor`."""
        factors = self._compute_change_bounds(self.new_counts, alpha)
        # Among classes with no significant change, the order is that of the standardized difference.
        z_scores = self._compute_differences() / np.sqrt(np.maximum(self.reference_counts + self.new_counts, 1))
        class_indices = np.lexsort((-z_scores, -factors))
        changed_count = max(int(np.sum(factors > max_factor)), 1)
        changes = [self._describe_change(index) for index in class_indices[:changed_count]]
        description = "; ".join(changes[:_MAX_DESCRIBED_CLASS_COUNT])
        if changed_count > _MAX_DESCRIBED_CLASS_COUNT:
            description += f". In total, {changed_count:,} classes have changed"
        return DriftResult.from_test(
            drift.DriftTest(float(factors.max()), max_factor),
            f"Predictions of {description}.",
            self._create_bins(class_indices),
            self._describe_undetectable_classes(alpha, max_factor),
        )

    def _compute_differences(self) -> np.ndarray:
        return np.abs(self.new_counts / self.new_counts.sum() - self.reference_counts / self.reference_counts.sum())

    def _compute_change_bounds(self, new_counts: np.ndarray, alpha: float) -> np.ndarray:
        return drift.compute_frequency_change_bounds(
            self.reference_counts, self.reference_counts.sum(), new_counts, self.new_counts.sum(), alpha
        )

    def _create_bin(self, class_index: int) -> HistogramBin:
        return HistogramBin(
            self.class_names[class_index],
            float(self.reference_counts[class_index] / self.reference_counts.sum()),
            float(self.new_counts[class_index] / self.new_counts.sum()),
        )

    def _create_bins(self, class_indices: np.ndarray) -> list[HistogramBin]:
        return list(map(self._create_bin, class_indices[:_MAX_BIN_COUNT]))

    def _describe_change(self, class_index: int) -> str:
        item = self._create_bin(class_index)
        verb = "risen" if item.now > item.before else "fallen" if item.now < item.before else "gone"
        return (
            f"class {item.name} have {verb} from {item.before:.2%} to {item.now:.2%} of the images "
            f"({self.new_counts[class_index]:,} of {self.new_counts.sum():,})"
        )

    def _describe_undetectable_classes(self, alpha: float, max_factor: float) -> str | None:
        """Names the classes of the reference that would raise no alarm even with no new prediction, rarest first."""
        factors = self._compute_change_bounds(np.zeros_like(self.new_counts), alpha)
        class_indices = np.argsort(self.reference_counts, kind="stable")
        is_undetectable = (factors <= max_factor) & (self.reference_counts > 0)
        if not (names := [self.class_names[index] for index in class_indices[is_undetectable[class_indices]]]):
            return None
        return (
            "There are too few images, here or in the export's test set, to detect the disappearance of "
            f"{'class' if len(names) == 1 else 'classes'} {format_list(names, _MAX_DESCRIBED_CLASS_COUNT)}."
        )
