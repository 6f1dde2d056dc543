"""The gate: tests each model against each requirement of `--require`."""

import dataclasses
from collections.abc import Iterable, Sequence

from tfrobust.core.errors import format_list
from tfrobust.core.preprocessing import format_shape
from tfrobust.core.results import Estimate
from tfrobust.evaluation.analysis import undersampling
from tfrobust.evaluation.analysis.comparison import Comparison, get_invalid_reason, get_model_issues, has_results
from tfrobust.evaluation.analysis.records import NOT_FINITE_REASON, RequirementResult
from tfrobust.evaluation.analysis.requirement import Requirement
from tfrobust.evaluation.catalog import get_check_name, split_key
from tfrobust.evaluation.metric_key import MetricKey
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.metrics.validity import get_class_name

_MAX_LISTED_CLASS_COUNT = 5


class _NotMeasuredError(Exception):
    """A requirement has no value to test. The message gives the reason."""


def _explain_missing_metric(comparison: Comparison, name: str, key: str) -> str:
    model = comparison.models[name]
    if not has_results(model):
        return f"its evaluation failed: {model.failure}" if model.failure else NOT_FINITE_REASON
    check_name = get_check_name(key)
    if check_name not in model.results:
        return f"{key} applies only to exports" if check_name == "served" else f"{check_name} is not in --checks"
    class_name, metric_name = split_key(key)
    if class_name is not None and model.results[check_name].table:
        if not comparison.has_class_images(name, key):
            return "the class has no test image"
        if metric_name.endswith("precision"):
            return "the class is never predicted"
    return model.results[check_name].skip_reason or f"{key} does not apply to this model and data"


def _find_validity_issue(model: ModelResult, key: str) -> str | None:
    """Returns the reason why `model`, or its metric `key`, is invalid, or None if both are valid."""
    return next((issue.reason for issue in get_model_issues(model)), get_invalid_reason(model, key))


@dataclasses.dataclass(frozen=True)
class Gate:
    """Tests requirements. One whose metric is missing, invalid or insufficiently sampled is not met.

    Attributes:
        baseline: Name of the model that `.change` requirements compare with.
        label_names: Class names of the test data.
        allow_weak_classes: If true, a class that `--limit` undersamples fails only the requirements on that class.
    """

    comparison: Comparison
    baseline: str | None = None
    label_names: Sequence[str] = ()
    allow_weak_classes: bool = False

    def evaluate_all(self, requirements: Iterable[Requirement]) -> list[RequirementResult]:
        """Tests `requirements` on every model but the baseline.

        A baseline that is the only model is tested, so that the gate never passes vacuously.
        """
        names = [name for name in self.comparison.models if name != self.baseline] or list(self.comparison.models)
        return [self.evaluate(requirement, name) for requirement in requirements for name in names]

    def evaluate(self, requirement: Requirement, name: str) -> RequirementResult:
        """Tests `requirement` on the model `name`."""
        key = self.comparison.classes.canonicalize_key(requirement.metric_key.base_key)
        try:
            value = self._estimate(requirement.metric_key, name).as_dict()[requirement.metric_key.end]
        except _NotMeasuredError as error:
            return RequirementResult(str(requirement), key, name, None, False, f"not measured: {error}")
        description = f"{value:.6g}"
        if self.comparison.common_shape and self.comparison.get_scale(name, key) != 1:
            description += f" at the smallest input size, {format_shape(self.comparison.common_shape)}"
        model = self.comparison.models[name]
        is_met = False
        if reason := _find_validity_issue(model, key):
            description += f", but not trusted: {reason}"
        elif reason := self._describe_untested_classes(requirement.metric_key, name):
            description += f", but not fully tested: {reason}"
        else:
            is_met = requirement.is_met_by(value)
        return RequirementResult(str(requirement), key, name, value, is_met, description)

    def _estimate(self, metric_key: MetricKey, name: str) -> Estimate:
        """Returns the estimate of `metric_key` for the model `name`, or raises `_NotMeasuredError`."""
        key = metric_key.base_key
        models = self.comparison.models
        baseline = self.baseline if metric_key.is_change else None
        if (estimate := self.comparison.estimate(name, key)) is None:
            raise _NotMeasuredError(_explain_missing_metric(self.comparison, name, key))
        if baseline is not None:
            if self.comparison.estimate(baseline, key) is None:
                raise _NotMeasuredError(f"for the baseline, {_explain_missing_metric(self.comparison, baseline, key)}")
            if reason := _find_validity_issue(models[baseline], key):
                raise _NotMeasuredError(f"the baseline is not trusted: {reason}")
            if (difference := self.comparison.estimate_difference(name, baseline, key)) is None:
                raise _NotMeasuredError("the model and the baseline ran on different devices")
            return difference.estimate
        return estimate

    def _describe_untested_classes(self, metric_key: MetricKey, name: str) -> str | None:
        """Describes the classes with too few measured images to test `metric_key` on, if there are any."""
        model = self.comparison.models[name]
        is_untested = undersampling.is_possibly_weak(model) & (not self.allow_weak_classes)
        needs_every_class = metric_key.metric == "worst_class_accuracy"
        if needs_every_class:
            is_untested |= undersampling.is_undersampled(model)
        elif metric_key.class_name is not None:
            class_index = self.comparison.classes.find_index(name, metric_key.class_name)
            is_untested[class_index] |= undersampling.is_undersampled(model)[class_index]
        if is_untested.any():
            return undersampling.describe_undersampling(model, is_untested)
        if needs_every_class:
            _, image_counts = undersampling.count_measured_images(model)
            absent_names = [
                get_class_name(model.class_names, index)
                for index in model.label_to_class[: len(self.label_names)].tolist()
                if index >= 0 and not image_counts[index]
            ]
            if absent_names:
                return f"there is no test image of {format_list(absent_names, _MAX_LISTED_CLASS_COUNT)}"
        return None
