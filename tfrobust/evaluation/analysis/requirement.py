"""`Requirement`: one condition of `--require`."""

import dataclasses
import operator
import re
from typing import Any, Self

from tfrobust.core.parsers import make_float_parser
from tfrobust.evaluation.catalog import get_metric
from tfrobust.evaluation.metric_key import KEY_PATTERN, MetricKey

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_REQUIREMENT_PATTERN = re.compile(
    rf"(?P<key>{KEY_PATTERN})\s*(?P<comparison>>=|<=|>|<)\s*(?P<bound>[^\s%]+)\s*(?P<percent>%)?"
)
# A class name may contain commas, so a condition on a class extends to the first comma after its comparison operator.
_LIST_ITEM_PATTERN = re.compile(r"\s*class:.+?\.[a-z][.\w]*\s*[<>][^,]*|[^,]+")


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A bound on a metric.

    Attributes:
        metric_key: The number that is bounded.
        comparison: One of ">=", "<=", ">" and "<".
        bound: The right-hand side of the comparison.
    """

    metric_key: MetricKey
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: Any) -> Self:
        """Parses a `MetricKey`, a comparison operator, and a number or a percentage.

        Raises:
            ValueError: If `text` has another form, names an unknown metric, or has a bound that is out of range.

        Examples:
            >>> str(Requirement.parse("class:tabby cat.accuracy.change.low >= -2%"))
            'class:tabby cat.accuracy.change.low>=-0.02'
        """
        if not (match := _REQUIREMENT_PATTERN.fullmatch(str(text).strip())):
            raise ValueError(
                f"cannot parse {str(text).strip()!r}. Expected a form such as 'accuracy>=0.99', 'ece.high<=0.02', "
                "'accuracy.change.low>=-0.01' or 'class:NAME.recall>=0.9', quoted so that the shell does not treat "
                "> and < as redirections."
            )
        bound = make_float_parser()(match["bound"])
        key = MetricKey.parse(match["key"])
        if match["percent"]:
            bound = round(bound / 100, 12)
        if get_metric(key.base_key).is_fraction and abs(bound) > 1:
            raise ValueError(f"{key.metric} ranges from 0 to 1, got {bound:g}. Write {bound:g}% or {bound / 100:g}.")
        return cls(key, match["comparison"], bound)

    def is_met_by(self, value: float) -> bool:
        """Returns whether `value` satisfies the bound, ignoring rounding error: 0.89 − 0.9 is at least −0.01."""
        return _COMPARISONS[self.comparison](round(value, 12), self.bound)

    def __str__(self) -> str:
        return f"{self.metric_key}{self.comparison}{self.bound!r}"


def read_requirements(value: Any) -> tuple[Requirement, ...]:
    """Parses `value`: a comma-separated list of conditions, or a sequence of such lists.

    Raises:
        ValueError: If a list is empty, or a condition is invalid.
    """
    texts = [value] if isinstance(value, str | Requirement) else list(value)
    if any(not str(text).replace(",", "").strip() for text in texts):
        raise ValueError("a requirement is empty. Expected a condition such as 'accuracy>=0.99', or omit the setting.")
    conditions = (condition for text in texts for condition in _LIST_ITEM_PATTERN.findall(str(text)))
    return tuple(Requirement.parse(condition) for condition in conditions if condition.strip())
