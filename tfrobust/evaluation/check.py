"""`Check`: the definition of one measurement of a model."""

import dataclasses
from collections.abc import Callable, Mapping

from tfrobust.core.model import ModelInfo
from tfrobust.core.results import CheckResult, Metric, Table
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.evaluation.data import Dependency


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """A measurement, and the inputs that its cached result depends on.

    A cached result is reused while the model, the test images, `version`, `settings` and `dependencies` are unchanged.

    Attributes:
        name: The name in `--checks`.
        version: Increment it whenever the check's results would change.
        metrics: The metrics that it can report, by key.
        class_metrics: The metrics of one class, by the name that follows `class:NAME.`. Its table needs the column
            `label`, and `class_table.build_class_table` derives their columns from it.
        run: Measures the model and returns a row for each image, or raises `CheckSkippedError`.
        summarize: Converts that table to estimates, details and validity issues.
        settings: The fields of `MeasurementConfig` that it reads, apart from `seed`.
        dependencies: Its inputs other than the model and the test images.
        is_applicable: Returns whether the check applies to a model. If not, it is omitted without a skip reason.
        image_columns: The columns of its table that are written to `images.csv`.
    """

    name: str
    version: int
    metrics: Mapping[str, Metric]
    class_metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    run: Callable[[EvaluationContext], Table]
    summarize: Callable[[Table, EvaluationContext], CheckResult]
    settings: tuple[str, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    is_applicable: Callable[[ModelInfo], bool] = lambda info: True
    image_columns: tuple[str, ...] = ()
