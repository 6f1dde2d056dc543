"""`ModelResult`: the results of all checks on one model."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from tfrobust.core.model import ModelInfo, ModelSpec
from tfrobust.core.results import CheckResult, ValidityIssue


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ModelResult:
    """The input of the analysis and the report, for one model.

    Attributes:
        spec: The model as the user specified it. The source of an ensemble is None.
        info: The model's metadata.
        description: One line on its preprocessing and on the interpretation of its outputs.
        class_names: Its class names in output order, from the model or else the data. Empty if neither has names.
        label_to_class: The model's output index for each label of the data, or -1.
        omitted_counts: For each of its classes `[K]`, the number of test images that `--limit` omitted.
        results: The results by check name. That of a skipped check has only `skip_reason`. The tables have no rows for
            duplicates or for the model's training images, and their labels are output indices.
        validity_issues: The issues from its checks, and from leakage.
        notes: The notes on the model and from its checks.
        excluded_count: The number of test images that were excluded for leakage.
        reused_checks: The checks whose results came from the cache.
        reused_row_count: The number of cached per-image rows that the other checks reused.
        is_not_finite: Whether it gave NaN or infinite outputs, in which case it has no results.
        failure: The error that ended its evaluation, in which case it has no results.
        load_probabilities: Reads its class probabilities `[N,K]` from disk, for the rows of the clean check's table.
    """

    spec: ModelSpec
    info: ModelInfo
    description: str
    class_names: tuple[str, ...]
    label_to_class: np.ndarray
    omitted_counts: np.ndarray
    results: Mapping[str, CheckResult] = dataclasses.field(default_factory=dict)
    validity_issues: tuple[ValidityIssue, ...] = ()
    notes: tuple[str, ...] = ()
    excluded_count: int = 0
    reused_checks: tuple[str, ...] = ()
    reused_row_count: int = 0
    is_not_finite: bool = False
    failure: str | None = None
    load_probabilities: Callable[[], np.ndarray] | None = None
