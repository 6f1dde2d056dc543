"""Draws the conclusions of `monitor` from an export's decisions."""

import collections
import dataclasses
from typing import Any

import numpy as np

from tfrobust.config.monitor import MonitorConfig
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.keywords import format_for_caller
from tfrobust.core.policy import AbstentionReason
from tfrobust.evaluation.guarantees import GuaranteeResult, check_guarantees
from tfrobust.monitoring.class_recall import ClassRecall, compute_class_recalls
from tfrobust.monitoring.decision_table import DecisionTable
from tfrobust.monitoring.decisions import Decisions
from tfrobust.monitoring.drift import run_drift_tests
from tfrobust.monitoring.drift_result import DriftResult
from tfrobust.monitoring.inputs import MonitorInputs
from tfrobust.monitoring.labels import LabelResolver

OUTLIER_COUNT = 24
# Above this alarm threshold for confidence, the verdict warns that the test has little power.
_MAX_SENSITIVE_LIMIT = 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorResult:
    """The conclusions of a `monitor` run.

    Attributes:
        has_drift: Whether any of `drift_tests` alarms. None instead of False for an export of format 1, which supports
            only some of the tests.
        unique_count: Number of scored images, with duplicates counted once.
        reference_acceptance_rate: The acceptance rate on the export's test images.
        abstention_counts: Number of abstentions by reason, in descending order.
        guarantee: The tests of the export's guarantees, or None without labels or without a guarantee.
        class_recalls: With labels, the outcomes of each class, by ascending recall among accepted inputs.
        outliers: The `DecisionTable` rows of the most out-of-distribution images.
        verdict: Sentences, with the most important first.
    """

    export_name: str
    dataset_name: str
    has_drift: bool | None
    input_count: int
    unique_count: int
    acceptance_rate: float
    reference_acceptance_rate: float
    abstention_counts: dict[str, int]
    tolerance: float
    drift_tests: dict[str, DriftResult]
    guarantee: GuaranteeResult | None
    notes: list[str]
    outliers: list[dict[str, Any]]
    verdict: list[str]
    class_recalls: list[ClassRecall] = dataclasses.field(default_factory=list)

    @property
    def has_alarm(self) -> bool:
        """Whether the inputs have drifted or a guarantee is broken."""
        return bool(self.has_drift) or (self.guarantee is not None and self.guarantee.status == "broken")


def _find_training_images(record: ExportRecord, inputs: MonitorInputs, decisions: Decisions) -> np.ndarray | None:
    """Returns a mask `[N]` of the training images that `record` or the source identifies, or None if neither can."""
    if record.trained_ids is not None and len(record.trained_ids):
        return np.isin(decisions.ids, record.trained_ids)
    source = inputs.source
    if source.is_training_split:
        return decisions.is_scored
    if "train" not in source.splits or source.splits["train"].is_streamed:
        return None
    scored_indices = np.flatnonzero(decisions.is_scored)
    is_training_image = np.zeros_like(decisions.is_scored)
    is_training_image[scored_indices] = source.is_in_training_split(inputs.dataset.take(scored_indices))
    return is_training_image


def _describe_duplicates_and_leakage(
    decisions: Decisions, is_training_image: np.ndarray | None, *, has_labels: bool, has_drift: bool
) -> list[str]:
    """Returns notes on duplicates, and on training images where those affect a result."""
    notes = []
    if decisions.duplicate_count:
        notes.append(
            f"{decisions.duplicate_count:,} of the images are duplicates. The tests of scores, classes and labels "
            "count each image once."
        )
    if is_training_image is None:
        if has_labels:
            notes.append(
                "The results on labels cannot exclude the model's training images: the export stores no hashes of "
                "them, and the data has no training split to compare with."
            )
    elif (has_labels or has_drift) and (training_count := int(is_training_image[decisions.unique_indices].sum())):
        notes.append(
            f"The model was trained on {training_count:,} of the images."
            + (" It is more confident on those, which can look like drift." if has_drift else "")
            + (" The results on labels exclude them." if has_labels else "")
        )
    return notes


def _describe_drift(result: MonitorResult, record: ExportRecord) -> list[str]:
    if result.has_drift is None:
        return ["A full test for drift needs a new export: this one has format 1, and stores no score distributions."]
    if result.has_drift:
        alarms = {name: test for name, test in result.drift_tests.items() if test.shifted}
        alarms.pop("acceptance", None)  # The verdict gives that rate in a sentence of its own.
        if "class_frequency" in alarms and len(alarms["class_frequency"].shares) == 2:
            alarms.pop("classes", None)  # One frequency determines the distribution of two classes.
        changes = [test.change for test in alarms.values()]
        if record.max_error is not None:
            return ["The inputs have drifted, so the export's guarantee does not cover them.", *changes]
        if record.max_miss_rate:  # A miss rate is conditional on the class, so a new class mix does not affect it.
            return ["The inputs have drifted, so the export's guarantee may not cover them.", *changes]
        return ["The inputs have drifted from the export's test images.", *changes]
    sentences = ["No drift was detected."]
    limit = result.drift_tests["confidence"].limit if result.unique_count else 1
    if limit > _MAX_SENSITIVE_LIMIT:
        sentences.append(
            f"With so few images, here or in the export's test set, a change in {min(limit, 1):.0%} of the inputs "
            "could be missed."
        )
    return sentences + [test.caveat for test in result.drift_tests.values() if test.caveat]


def _list_verdict_sentences(result: MonitorResult, record: ExportRecord) -> list[str]:
    sentences = _describe_drift(result, record)
    if result.guarantee:
        is_only_alarm = result.has_alarm and not result.has_drift
        guarantee_sentences = result.guarantee.list_sentences()
        sentences = guarantee_sentences + sentences if is_only_alarm else sentences + guarantee_sentences
    if result.class_recalls and (worst := result.class_recalls[0]).accepted_count:
        sentences.append(
            f"Lowest recall among accepted inputs: class {worst.name}, {worst.recall:.1%} "
            f"({worst.correct_count:,} of {worst.accepted_count:,})."
        )
    subject = "The acceptance rate has fallen: the" if result.drift_tests["acceptance"].shifted else "The"
    sentences.append(
        f"{subject} export accepts {result.acceptance_rate:.1%} of these {result.input_count:,} inputs, against "
        f"{result.reference_acceptance_rate:.1%} of its test images."
    )
    if result.abstention_counts:
        counts = (f"{count:,} {reason}" for reason, count in result.abstention_counts.items())
        sentences.append(f"Abstentions: {', '.join(counts)}.")
    return sentences


def analyze_decisions(
    export_name: str, record: ExportRecord, inputs: MonitorInputs, decisions: Decisions, config: MonitorConfig
) -> tuple[MonitorResult, DecisionTable]:
    """Tests `decisions` for drift and, if `inputs` have labels, against the guarantees in `record`.

    Returns:
        The conclusions, and the per-image results.

    Raises:
        InputError: The sources of labels in `inputs` disagree.
    """
    drift_tests = run_drift_tests(record, decisions, config.tolerance, config.class_tolerance)
    label_resolver = LabelResolver(inputs, record.class_names, decisions)
    y_true = label_resolver.resolve(config.label_column) if config.labels else None
    is_training_image = _find_training_images(record, inputs, decisions)
    has_drift = any(test.shifted for test in drift_tests.values())
    notes = [*inputs.notes, *label_resolver.notes]
    notes += _describe_duplicates_and_leakage(
        decisions, is_training_image, has_labels=y_true is not None, has_drift=has_drift
    )
    labeled = None if y_true is None else decisions.select_labeled(y_true, is_training_image)
    table = DecisionTable(inputs.dataset, decisions, y_true)
    reason_counts = collections.Counter(decisions.reason[~decisions.is_accepted].tolist())
    result = MonitorResult(
        export_name=export_name,
        dataset_name=inputs.dataset.name,
        has_drift=has_drift or (False if record.reference else None),
        input_count=len(inputs.dataset),
        unique_count=len(decisions.unique_indices),
        acceptance_rate=float(decisions.is_accepted.mean()),
        reference_acceptance_rate=record.accepted_share,
        abstention_counts={AbstentionReason(reason).text: count for reason, count in reason_counts.most_common()},
        tolerance=config.tolerance,
        drift_tests=drift_tests,
        guarantee=check_guarantees(record, labeled) if labeled else None,
        class_recalls=compute_class_recalls(labeled) if labeled else [],
        notes=list(map(format_for_caller, notes)),
        outliers=list(table.iterate_rows(decisions.find_outliers(OUTLIER_COUNT))),
        verdict=[],
    )
    return dataclasses.replace(result, verdict=_list_verdict_sentences(result, record)), table
