"""The record of an export: its thresholds, its guarantees and its results on held-out images."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.export_summary import format_export_summary
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Preprocessing

TFLITE_FILE = "model.tflite"


@dataclasses.dataclass(frozen=True)
class ClassCounts:
    """The outcomes of one class on the held-out images of an export.

    Attributes:
        name: The class name.
        images: The number of images labeled with this class.
        accepted: The number of those that were accepted.
        wrong: The number of those that were accepted and misclassified (false negatives).
        answers: The number of accepted images predicted as this class.
        wrong_answers: The number of those that have another label (false positives).
        covered: The number of `images` whose prediction set contains this class. None without prediction sets.
    """

    name: str
    images: int
    accepted: int
    wrong: int
    answers: int
    wrong_answers: int
    covered: int | None = None

    @property
    def miss_rate(self) -> float:
        """The fraction of `images` that were accepted with another label. 0 without images."""
        return self.wrong / max(self.images, 1)


@dataclasses.dataclass(frozen=True)
class ExportRecord:
    """The thresholds, guarantees and held-out results of an export. `str(record)` is a readable summary.

    >>> record = ExportRecord(
    ...     head="softmax", layer="dense1", no_features=None, always_positive=False, temperature=1.5,
    ...     min_confidence=0.9, max_distance=None, max_error=0.02, accepted_share=0.85, accepted_error=0.01,
    ...     images=2000, class_names=["cat", "dog"], model="cnn",
    ... )
    >>> print(str(record).splitlines()[0])
    Exported cnn. It accepts 85.0% of 2,000 held-out images, with an error rate of 1.00% on those.

    Attributes:
        head: The key in `core.heads.HEADS` that defines the meaning of the logits.
        layer: The name of the feature layer, or None if the model has none.
        no_features: The reason why `layer` is None.
        always_positive: Whether the feature layer has a strictly positive activation, such as a sigmoid.
        temperature: The divisor of the logits for the outputs `probabilities` and `confidence`.
        min_confidence: The minimum confidence of an accepted input. With `class_min_confidence`, the minimum of those.
        max_distance: The maximum cosine distance from an accepted input to the nearest centroid. None if the export
            has no distance test.
        max_error: The guaranteed upper bound on the error rate among accepted inputs. None if there is no such bound.
        accepted_share: The acceptance rate on the held-out images.
        accepted_error: The error rate among the accepted held-out images.
        images: The number of held-out images that the guarantee is based on.
        class_names: The class names in output order.
        preprocessing: How images are resized for the input tensor, whose pixel range is always 0 to 1.
        data_range: The pixel range of the image files, if they do not use the full range of their dtype.
        model: The name of the exported model.
        compared: The `selection_metric` of each candidate model by name. None for one that could not be exported.
        class_min_confidence: With per-class guarantees, the confidence threshold of each predicted class. A class
            with a threshold of None is never accepted.
        max_miss_rate: By class name, the guaranteed upper bound on the fraction of that class's inputs that are
            accepted with another label.
        min_log_odds: By class name, the threshold on the model's log odds that satisfies `max_miss_rate`.
        flagged_share: The fraction of the held-out images of the other classes that get the label of a class in
            `max_miss_rate`, or an abstention. None if there are no such images.
        costs: The cost of each true class (row) and label (column), if the label minimizes the expected cost.
        class_biases: The offsets of the log probabilities, which were fitted with `temperature`.
        abstain_cost: The cost of an abstention. The export abstains if the expected cost of its label is higher.
        expected_cost: With `costs` or `abstain_cost`, the mean cost of a held-out image. Without `abstain_cost`, it is
            that of an accepted one.
        classes: The outcomes of each class.
        unknown_accepted: The acceptance rate on all out-of-distribution (OOD) images.
        unknown_sets: The acceptance rate on each OOD dataset by name.
        max_unknown_accepted: The guaranteed upper bound on the acceptance rate of each OOD dataset.
        set_coverage: The probability that the prediction set `plausible` contains the label, averaged over
            calibration sets.
        set_coverage_low: The 95% lower confidence bound of that probability for this calibration set.
        min_probability: The probability from which any class is in the prediction set.
        min_log_probability: The logarithm of `min_probability`. The graph compares log probabilities, because
            probabilities can underflow to 0.
        class_min_log_probability: The threshold of each class, which is at most `min_log_probability`.
        mean_set_size: The mean number of classes in a prediction set.
        notes: Remarks on how the export was calibrated.
        reference: The `stats.drift.DriftReference` that `monitor` compares new inputs with. None in format 1.
        source_digest: The digest of the source model, by which `check` finds that model's training record.
        trained_ids: The ids of the training images. Only exports of format 2 store them.
        path: The directory or `.tflite` file that the record was read from.
    """

    head: str
    layer: str | None
    no_features: str | None
    always_positive: bool
    temperature: float
    min_confidence: float
    max_distance: float | None
    max_error: float | None
    accepted_share: float
    accepted_error: float
    images: int
    class_names: list[str]
    preprocessing: Preprocessing = dataclasses.field(default_factory=lambda: Preprocessing(range=(0.0, 1.0)))
    data_range: Bounds | None = None
    model: str = "the model"
    compared: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    class_min_confidence: Sequence[float | None] | None = None
    max_miss_rate: Mapping[str, float] = dataclasses.field(default_factory=dict)
    min_log_odds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    flagged_share: float | None = None
    costs: Sequence[Sequence[float]] | None = dataclasses.field(default=None, repr=False)
    class_biases: Sequence[float] | None = dataclasses.field(default=None, repr=False)
    abstain_cost: float | None = None
    expected_cost: float | None = None
    classes: Sequence[ClassCounts] = dataclasses.field(default_factory=list, repr=False)
    unknown_accepted: float | None = None
    unknown_sets: Mapping[str, float] = dataclasses.field(default_factory=dict)
    max_unknown_accepted: float | None = None
    set_coverage: float | None = None
    set_coverage_low: float | None = None
    min_probability: float | None = None
    min_log_probability: float | None = None
    class_min_log_probability: Sequence[float] | None = dataclasses.field(default=None, repr=False)
    mean_set_size: float | None = None
    notes: Sequence[str] = dataclasses.field(default_factory=list)
    reference: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    source_digest: str | None = dataclasses.field(default=None, repr=False)
    trained_ids: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    path: Path | None = dataclasses.field(default=None, compare=False)

    @property
    def selection_metric(self) -> str:
        """The attribute by which this export is compared with those of other models.

        A confidence threshold turns errors into abstentions, so a cost that ignores abstentions does not compare them.
        """
        has_confidence_threshold = self.max_error is not None or self.max_unknown_accepted is not None
        if self.abstain_cost is not None or (self.costs is not None and not has_confidence_threshold):
            return "expected_cost"
        return "flagged_share" if self.flagged_share is not None and self.max_error is None else "accepted_share"

    def __str__(self) -> str:
        return format_export_summary(self)
