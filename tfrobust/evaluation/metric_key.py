"""`MetricKey`: the parsed form of `[class:NAME.]METRIC[.change][.low|.high]`."""

import dataclasses
import re
from typing import Self

from tfrobust.core.errors import create_unknown_name_error
from tfrobust.evaluation.catalog import CLASS_METRICS, METRICS, make_class_key

KEY_PATTERN = r"(?:class:(?P<class_name>.+?)\.)?(?P<metric>\w+)(?P<change>\.change)?(?:\.(?P<end>value|low|high))?"
# On the images of one class, accuracy is recall.
_CLASS_METRIC_ALIASES = {"accuracy": "recall", "corruption_accuracy": "corruption_recall"}


@dataclasses.dataclass(frozen=True)
class MetricKey:
    """Identifies one number of a model's results.

    Attributes:
        metric: A key of `catalog.METRICS`, or with `class_name` of `catalog.CLASS_METRICS` or an alias of one.
        end: "value", or the "low" or "high" end of the confidence interval.
        is_change: Whether the baseline's metric is subtracted from the model's.
        class_name: The class that the metric is restricted to, or None for all images.
    """

    metric: str
    end: str = "value"
    is_change: bool = False
    class_name: str | None = None

    @classmethod
    def parse(cls, text: object) -> Self:
        """Parses `[class:NAME.]METRIC[.change][.low|.high]`.

        Raises:
            ValueError: If `text` has another form, or names an unknown metric.

        Examples:
            >>> MetricKey.parse("class:tabby cat.accuracy.change.low")
            MetricKey(metric='accuracy', end='low', is_change=True, class_name='tabby cat')
        """
        match = re.fullmatch(KEY_PATTERN, str(text).strip())
        if match is None:
            raise create_unknown_name_error("metric", str(text), METRICS)
        metric = match["metric"]
        if match["class_name"] is not None:
            if metric not in CLASS_METRICS | _CLASS_METRIC_ALIASES:
                raise create_unknown_name_error("class metric", metric, CLASS_METRICS)
        elif metric not in METRICS:
            if metric in CLASS_METRICS:
                raise ValueError(f"{metric} is a metric of one class. Expected class:NAME.{metric}, got {text!r}.")
            raise create_unknown_name_error("metric", metric, METRICS)
        return cls(metric, match["end"] or "value", bool(match["change"]), match["class_name"])

    @property
    def base_key(self) -> str:
        """The key without its suffixes and with an alias resolved, as `catalog.get_metric` takes it."""
        if self.class_name is None:
            return self.metric
        return make_class_key(self.class_name, _CLASS_METRIC_ALIASES.get(self.metric, self.metric))

    @property
    def column_name(self) -> str:
        """The key as `Report.figures` and `Report.to_frame` spell it, such as `class:cat.recall_change_low`."""
        return self._join_components("_")

    def __str__(self) -> str:
        return self._join_components(".")

    def _join_components(self, separator: str) -> str:
        components = [
            self.metric if self.class_name is None else make_class_key(self.class_name, self.metric),
            "change" if self.is_change else None,
            None if self.end == "value" else self.end,
        ]
        return separator.join(filter(None, components))


def parse_base_key(text: object) -> str:
    """Parses `[class:NAME.]METRIC`, as in `--rank_by`, and returns its `MetricKey.base_key`.

    Raises:
        ValueError: If `text` names an unknown metric, or has `.change`, `.low` or `.high`.

    Examples:
        >>> parse_base_key("ece"), parse_base_key("class:cat.accuracy")
        ('ece', 'class:cat.recall')
    """
    key = MetricKey.parse(text)
    if key.is_change or key.end != "value":
        raise ValueError(f"expected a metric without a suffix, such as {key.base_key!r}, got {text!r}.")
    return key.base_key
