"""Typed results of the analysis, which `tfrobust.reporting` renders and stores."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from tfrobust.core.preprocessing import Shape
from tfrobust.core.results import Estimate, ValidityIssue
from tfrobust.evaluation.analysis.comparison import SharedValues, find_metric_caveat
from tfrobust.evaluation.analysis.image_table import ImageTable, StoredImageTable
from tfrobust.evaluation.catalog import get_metric
from tfrobust.metrics.validity import get_class_name

NOT_FINITE_REASON = "its outputs are NaN or infinite"
_MAX_FEATURED_MODEL_COUNT = 3


class Provenance(TypedDict):
    """The inputs and environment of a run. The keys are those of `provenance` in `report.json`.

    Attributes:
        created: Time of the run, in ISO 8601 format.
        versions: Version of each package that affects the results.
        dataset: Name of the test data.
        images: Number of test images, including duplicates.
        checks: Names of the selected checks.
        settings: Value of each option, as JSON.
        notes: Notes on the data.
        sources: The `dataset`, `validation`, `classes` and `ood` arguments, where they are paths or names.
    """

    created: str
    versions: Mapping[str, str]
    dataset: str
    images: int
    checks: Sequence[str]
    settings: Mapping[str, Any]
    notes: NotRequired[Sequence[str]]
    sources: NotRequired[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking:
    """The order of the models, and which of their differences are statistically significant.

    Attributes:
        metric_key: The ranking metric.
        order: Names of the measured models, from best to worst.
        best_model: The trusted model that ranks first, or None if no model is eligible.
        shared_values: The values that determine `order`, if the models were measured on different images.
        ties: Groups of models that do not differ significantly from the first of their group.
        trade_offs: For clean accuracy and L2 radius, a model that is significantly better than `best_model`, if any.
        break_even: Fraction of corrupted inputs above which `best_model` makes fewer errors than
            `trade_offs["accuracy"]`.
        nakajima_order: Names by Nakajima's rule: ascending σ/μ, then descending mean confidence.
    """

    metric_key: str
    order: list[str]
    best_model: str | None
    shared_values: SharedValues | None
    ties: list[list[str]]
    trade_offs: dict[str, str]
    break_even: float | None
    nakajima_order: list[str]


@dataclasses.dataclass(frozen=True)
class RequirementResult:
    """The outcome of one requirement for one model.

    Attributes:
        requirement: The requirement in the syntax of `--require`.
        value: The tested value, or None if it was not measured.
        description: `value` as text, with the reason if it is missing or invalid.
    """

    requirement: str
    metric_key: str
    model_name: str
    value: float | None
    is_met: bool
    description: str


@dataclasses.dataclass(frozen=True)
class ImagePrediction:
    """A test image that a report lists.

    Attributes:
        index: Index among the test images.
        name: Path within the source, or row number.
        predicted: The predicted class, or None for an image that is listed because a duplicate has another label.
    """

    index: int
    name: str | int
    label: str
    predicted: str | None
    confidence: float | None


@dataclasses.dataclass(frozen=True)
class ImageList:
    """The `count` of unique images that satisfy a condition, and the first few `examples`."""

    count: int
    examples: list[ImagePrediction]


class ConfusionCount(NamedTuple):
    """A nonzero cell of a confusion matrix. `label` and `predicted` are output indices."""

    label: int
    predicted: int
    image_count: int


class ClassRecall(NamedTuple):
    """The number of test images of one class, and of correct predictions among them."""

    class_index: int
    name: str
    correct_count: int
    image_count: int

    @property
    def value(self) -> float:
        """The recall."""
        return self.correct_count / self.image_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """All that a report states about one model.

    Attributes:
        status: "ok", "not_finite", "failed", or the kind of a `ValidityIssue` that applies to the whole model.
        description: How its inputs were preprocessed and its outputs interpreted.
        metrics: Estimates by metric key, including `class:NAME.METRIC`, at the model's own input size.
        rescaled_metrics: The per-pixel metrics at the smallest input size of the run, if its own is larger.
        changes: Paired differences from the baseline, by metric key.
        failure: The error that stopped its evaluation, if any.
        skip_reasons: For each check that did not run, the reason.
        facts: Its source, format, input shape, penultimate layer and the like, as JSON.
        image_count: Number of unique images measured, or None without results.
        excluded_count: Number of test images excluded because it was trained on them.
        regressions: Its misclassifications of images that the baseline classifies correctly.
        details: The curves and tables of its checks, merged from each `CheckResult.details`.
    """

    status: str
    description: str
    metrics: dict[str, Estimate]
    rescaled_metrics: dict[str, Estimate]
    changes: dict[str, Estimate]
    validity_issues: list[ValidityIssue]
    failure: str | None
    skip_reasons: dict[str, str]
    notes: list[str]
    facts: dict[str, Any]
    has_training_leakage: bool
    image_count: int | None = None
    excluded_count: int
    reused_checks: list[str]
    reused_row_count: int
    class_names: list[str]
    misclassifications: ImageList | None = None
    regressions: ImageList | None = None
    details: dict[str, Any]

    @property
    def error(self) -> str | None:
        """The reason why the model could not be measured, or None if it was."""
        return self.failure or (NOT_FINITE_REASON if self.status == "not_finite" else None)

    @functools.cached_property
    def confusion_counts(self) -> list[ConfusionCount]:
        """The nonzero cells of the confusion matrix."""
        return [ConfusionCount(*cell) for cell in self.details["confusion"]]

    @functools.cached_property
    def class_recalls(self) -> list[ClassRecall]:
        """The recall of each class that has test images, in ascending order. Larger classes come first in a tie."""
        image_counts = collections.Counter[int]()
        correct_counts = collections.Counter[int]()
        for cell in self.confusion_counts:
            image_counts[cell.label] += cell.image_count
            if cell.label == cell.predicted:
                correct_counts[cell.label] = cell.image_count
        recalls = [
            ClassRecall(index, get_class_name(self.class_names, index), correct_counts[index], image_count)
            for index, image_count in image_counts.items()
        ]
        return sorted(recalls, key=lambda recall: (recall.value, -recall.image_count))

    def compute_precision(self, class_index: int) -> float | None:
        """Returns the precision of the class `class_index`, or None if it is never predicted."""
        counts = {cell.label: cell.image_count for cell in self.confusion_counts if cell.predicted == class_index}
        return counts.get(class_index, 0) / sum(counts.values()) if counts else None

    def get_comparable_metric(self, key: str) -> Estimate | None:
        """Returns the metric `key` as it is compared between models, or None if it was not measured."""
        return self.rescaled_metrics.get(key) or self.metrics.get(key)

    def get_caveat(self, key: str) -> str | None:
        """Returns a short label that marks the metric `key` as invalid, or None if it is valid."""
        caveat = find_metric_caveat(key, self.details, self.validity_issues)
        return caveat.label if caveat else None

    def get_significant_change_sign(self, key: str) -> int:
        """Returns 1 or -1 if the metric `key` is significantly better or worse than the baseline's, and else 0."""
        change = self.changes[key]
        return get_metric(key).direction * ((change.low > 0) - (change.high < 0))

    def list_image_lists(self) -> list[ImageList]:
        """Returns `misclassifications` and `regressions`, where present."""
        return [images for images in (self.misclassifications, self.regressions) if images]


def has_equal_metrics(models: Iterable[ModelSummary], first_key: str, second_key: str) -> bool:
    """Returns whether two metrics coincide for all `models`, as a balanced and a plain one do on balanced data."""
    return all(model.metrics.get(first_key) == model.metrics.get(second_key) for model in models)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Analysis:
    """The results of a `check` run, and every conclusion drawn from them.

    Attributes:
        models: Summaries by model name, in the order given.
        verdict: Sentences, of which the first is the recommendation.
        weaknesses: Sentences on `ranking.best_model`.
        nakajima_comparison: Sentences on whether Nakajima's rule agrees with `ranking`.
        next_command: The shell command that exports the selected model, if there is one.
        next_command_notes: Sentences that explain `next_command`.
        common_shape: The smallest input shape, or None if all inputs have the same size.
        suspect_labels: The images that are probably mislabeled.
        thumbnails: Base64 PNGs by `ImagePrediction.index`.
        image_table: The per-image results. None for a report of format 1.
    """

    models: dict[str, ModelSummary]
    ranking: Ranking
    baseline: str | None
    requirement_results: list[RequirementResult]
    verdict: list[str]
    weaknesses: list[str]
    nakajima_comparison: list[str] = dataclasses.field(default_factory=list)
    next_command: str | None
    next_command_notes: list[str] = dataclasses.field(default_factory=list)
    notes: list[str]
    common_shape: Shape | None
    suspect_labels: ImageList
    thumbnails: dict[int, str]
    provenance: Provenance
    image_table: ImageTable | StoredImageTable | None

    @property
    def model_names(self) -> list[str]:
        """All names in ranking order, followed by those of the models without results."""
        return list(dict.fromkeys([*self.ranking.order, *self.models]))

    @property
    def featured_names(self) -> list[str]:
        """The top-ranked models, whose misclassifications the report shows."""
        return self.ranking.order[:_MAX_FEATURED_MODEL_COUNT]

    @property
    def unmet_requirements(self) -> list[RequirementResult]:
        """The results that fail the gate."""
        return [result for result in self.requirement_results if not result.is_met]
