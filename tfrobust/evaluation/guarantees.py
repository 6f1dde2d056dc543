"""Tests an export's guarantees on labeled images, for the served check and for `monitor`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from tfrobust.core.errors import format_list
from tfrobust.core.export_record import ExportRecord
from tfrobust.policy.thresholds import ALPHA
from tfrobust.stats.drift import compute_binomial_bounds

Status = Literal["broken", "undecided", "holds"]

_STATUSES_WORST_FIRST: tuple[Status, ...] = ("broken", "undecided", "holds")
_MAX_LISTED_CLASS_COUNT = 8


@dataclasses.dataclass(frozen=True, eq=False)
class LabeledDecisions:
    """An export's decisions `[N]` on distinct labeled images. `y_true` and `y_pred` are indices into `class_names`."""

    y_true: np.ndarray
    y_pred: np.ndarray
    is_accepted: np.ndarray
    class_names: Sequence[str]

    @property
    def is_accepted_error(self) -> np.ndarray:
        """Mask `[N]` of the images that are accepted with another label. Each is a miss of its true class."""
        return self.is_accepted & (self.y_pred != self.y_true)

    def count_classes(self, class_indices: np.ndarray) -> list[int]:
        """Returns the number of occurrences of each class in `class_indices`."""
        return np.bincount(class_indices, minlength=len(self.class_names)).tolist()


@dataclasses.dataclass(frozen=True)
class MissRateResult:
    """The test of one class's miss rate: the fraction of all its images that are accepted with another label.

    Attributes:
        name: The class name.
        status: "holds" or "broken" where that is shown with 95% confidence, and otherwise "undecided".
        max_miss_rate: The guaranteed miss rate.
        image_count: Number of images of the class, including those on which the export abstains.
        miss_count: Number of those that are accepted with another label.
        low: One-sided 95% lower confidence bound of the miss rate.
        high: One-sided 95% upper confidence bound of the miss rate.
    """

    name: str
    status: Status
    max_miss_rate: float
    image_count: int
    miss_count: int
    low: float
    high: float

    def __str__(self) -> str:
        subject = f"The guarantee of a miss rate of at most {self.max_miss_rate:.2%} for class {self.name}"
        if not self.image_count:
            return f"{subject} cannot be tested: no image outside the training data has that label."
        evidence = (
            f"{self.miss_count:,} of its {self.image_count:,} images are accepted with another label "
            f"({self.miss_count / self.image_count:.2%})"
        )
        return _describe_status(subject, self.status, evidence)


@dataclasses.dataclass(frozen=True)
class GuaranteeResult:
    """The tests of an export's guarantees on the unique, labeled images that the model was not trained on.

    Attributes:
        status: "broken" if any guarantee is, "holds" if all do, and otherwise "undecided", with 95% confidence.
        max_error: The guaranteed error rate among accepted images, or None if the export has no such guarantee.
        accepted: Number of accepted images.
        wrong: Number of those that are misclassified.
        low: One-sided 95% lower confidence bound of the error rate.
        high: One-sided 95% upper confidence bound of the error rate.
        broken_classes: If `max_error` holds for each predicted class, the classes for which it is violated.
        error_status: The status of `max_error` alone, or None without it.
        miss_rates: The test of each class of the export's `max_miss_rate`, with the worst status first.
    """

    status: Status
    max_error: float | None
    accepted: int
    wrong: int
    low: float
    high: float
    broken_classes: list[str]
    error_status: Status | None = None
    miss_rates: list[MissRateResult] = dataclasses.field(default_factory=list)

    @property
    def broken_count(self) -> int:
        """Number of broken guarantees. `max_error` counts as one, and so does each class's miss rate."""
        return [self.error_status, *(result.status for result in self.miss_rates)].count("broken")

    def list_sentences(self, status: Status | None = None) -> list[str]:
        """Describes each guarantee, with the worst status first, or only those that have `status`."""
        statuses = _STATUSES_WORST_FIRST if status is None else (status,)
        return [sentence for item in statuses for sentence in self._describe_guarantees(item)]

    def _describe_guarantees(self, status: Status) -> list[str]:
        results = [result for result in self.miss_rates if result.status == status]
        sentences = list(map(str, results[:_MAX_LISTED_CLASS_COUNT]))
        if other_names := [result.name for result in results[_MAX_LISTED_CLASS_COUNT:]]:
            sentences.append(f"The same applies to {format_list(other_names, _MAX_LISTED_CLASS_COUNT)}.")
        return [self._describe_error_rate(status), *sentences] if self.error_status == status else sentences

    def _describe_error_rate(self, status: Status) -> str:
        subject = f"The guarantee of at most {self.max_error:.2%} errors"
        if not self.accepted:
            return f"{subject} cannot be tested: no labeled image outside the training data was accepted."
        evidence = (
            f"{self.wrong:,} of {self.accepted:,} accepted images are misclassified ({self.wrong / self.accepted:.2%})"
        )
        if self.broken_classes:
            class_names = format_list(self.broken_classes, _MAX_LISTED_CLASS_COUNT)
            return f"{subject} in each class is broken for {class_names}. In total, {evidence}."
        return _describe_status(subject, status, evidence)

    def __str__(self) -> str:
        return " ".join(self.list_sentences())


def _describe_status(subject: str, status: Status, evidence: str) -> str:
    if status == "undecided":
        return f"{subject} is not shown to be broken: {evidence}. Confirming it requires more labeled images."
    return f"{subject} {'holds' if status == 'holds' else 'is broken'}: {evidence}."


def _test_rate(event_count: int, sample_size: int, max_rate: float, violation_alpha: float) -> Status:
    """Runs both exact one-sided binomial tests of a rate against `max_rate`."""
    if compute_binomial_bounds(event_count, sample_size, violation_alpha)[0] > max_rate:
        return "broken"
    return "holds" if compute_binomial_bounds(event_count, sample_size, ALPHA)[1] <= max_rate else "undecided"


def _get_worst_status(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=_STATUSES_WORST_FIRST.index)


def _test_miss_rates(record: ExportRecord, decisions: LabeledDecisions, violation_alpha: float) -> list[MissRateResult]:
    image_counts = decisions.count_classes(decisions.y_true)
    miss_counts = decisions.count_classes(decisions.y_true[decisions.is_accepted_error])
    results = []
    for name, max_miss_rate in record.max_miss_rate.items():
        index = decisions.class_names.index(name)
        status = _test_rate(miss_counts[index], image_counts[index], max_miss_rate, violation_alpha)
        low, high = compute_binomial_bounds(miss_counts[index], image_counts[index], ALPHA)
        results.append(MissRateResult(name, status, max_miss_rate, image_counts[index], miss_counts[index], low, high))
    return sorted(results, key=lambda item: (_STATUSES_WORST_FIRST.index(item.status), item.max_miss_rate - item.low))


def check_guarantees(record: ExportRecord, decisions: LabeledDecisions) -> GuaranteeResult | None:
    """Tests `decisions` against `record.max_error` and `record.max_miss_rate`.

    Any one test can show a violation, so all tests that have images divide the significance level. Confirmation
    requires every test to pass, so it needs no correction.

    Args:
        record: The export's record. If it has a confidence threshold for each class, `max_error` is also tested for
            each predicted class.
        decisions: The export's decisions on a random sample of its inputs.

    Returns:
        None if `record` has neither guarantee.
    """
    if record.max_error is None and not record.max_miss_rate:
        return None
    prediction_counts = decisions.count_classes(decisions.y_pred[decisions.is_accepted])
    error_counts = decisions.count_classes(decisions.y_pred[decisions.is_accepted_error])
    accepted_count = sum(prediction_counts)
    error_count = sum(error_counts)
    is_per_class = record.max_error is not None and record.class_min_confidence is not None
    tested_classes = np.flatnonzero(prediction_counts).tolist() if is_per_class else []
    label_names = {decisions.class_names[index] for index in np.unique(decisions.y_true)}
    test_count = (record.max_error is not None) + len(tested_classes) + len(label_names & record.max_miss_rate.keys())
    violation_alpha = ALPHA / max(test_count, 1)

    error_status = None
    class_statuses = {}
    if record.max_error is not None:
        error_status = _test_rate(error_count, accepted_count, record.max_error, violation_alpha)
        class_statuses = {
            index: _test_rate(error_counts[index], prediction_counts[index], record.max_error, violation_alpha)
            for index in tested_classes
        }
        if class_statuses and error_status != "broken":
            error_status = _get_worst_status(class_statuses.values())
    miss_rates = _test_miss_rates(record, decisions, violation_alpha)
    low, high = compute_binomial_bounds(error_count, accepted_count, ALPHA)
    return GuaranteeResult(
        status=_get_worst_status([error_status or "holds", *(result.status for result in miss_rates)]),
        max_error=record.max_error,
        accepted=accepted_count,
        wrong=error_count,
        low=low,
        high=high,
        broken_classes=[decisions.class_names[index] for index, status in class_statuses.items() if status == "broken"],
        error_status=error_status,
        miss_rates=miss_rates,
    )
