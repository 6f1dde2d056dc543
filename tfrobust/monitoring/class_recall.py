"""The recall of each class among the labeled inputs that an export accepts."""

import dataclasses
import math

from tfrobust.evaluation.guarantees import LabeledDecisions
from tfrobust.stats.drift import compute_binomial_bounds


@dataclasses.dataclass(frozen=True)
class ClassRecall:
    """The outcomes of the labeled images of one class.

    Attributes:
        name: The class name.
        image_count: Number of images with this label.
        accepted_count: Number of those that are accepted.
        correct_count: Number of those that are accepted with this label.
    """

    name: str
    image_count: int
    accepted_count: int
    correct_count: int

    @property
    def recall(self) -> float:
        """The fraction of the accepted images that get their label. It requires `accepted_count` > 0."""
        return self.correct_count / self.accepted_count

    @property
    def recall_interval(self) -> tuple[float, float]:
        """The exact 95% confidence interval of `recall`."""
        return compute_binomial_bounds(self.correct_count, self.accepted_count, 0.025)

    @property
    def miss_rate(self) -> float:
        """The fraction of all images that are accepted with another label."""
        return (self.accepted_count - self.correct_count) / self.image_count


def compute_class_recalls(decisions: LabeledDecisions) -> list[ClassRecall]:
    """Returns the classes that have images, by ascending recall. Those with no accepted image come last."""
    results = map(
        ClassRecall,
        decisions.class_names,
        decisions.count_classes(decisions.y_true),
        decisions.count_classes(decisions.y_true[decisions.is_accepted]),
        decisions.count_classes(decisions.y_true[decisions.is_accepted & ~decisions.is_accepted_error]),
    )
    return sorted(
        (result for result in results if result.image_count),
        key=lambda result: (result.recall if result.accepted_count else math.inf, -result.accepted_count),
    )
