import numpy as np
import pytest

from tfrobust.core.export_record import ClassCounts
from tfrobust.policy.class_outcomes import count_class_outcomes, find_majority_error_classes
from tfrobust.policy.scores import DecisionScores


def test_counts_by_true_and_predicted_class():
    scores = DecisionScores(np.array([0, 1, 1, 1, 0]), np.ones(5), np.zeros(5), np.array([0, 0, 0, 1, 1]))
    assert count_class_outcomes(scores, np.array([True, True, False, True, False]), ["a", "b", "c"]) == [
        ClassCounts("a", images=3, accepted=2, wrong=1, answers=1, wrong_answers=0),
        ClassCounts("b", images=2, accepted=1, wrong=0, answers=2, wrong_answers=1),
        ClassCounts("c", 0, 0, 0, 0, 0),
    ]


@pytest.mark.parametrize(
    ("counts", "is_significant"),
    [((8, 8, 0, 0), True), ((0, 0, 40, 30), True), ((3, 3, 0, 0), False), ((40, 23, 40, 23), False)],
)
def test_majority_error_requires_significance(counts, is_significant):
    other_classes = [ClassCounts("common", 500, 500, 0, 500, 0), *[ClassCounts("single", 1, 1, 1, 1, 1)] * 1000]
    assert bool(find_majority_error_classes([ClassCounts("cat", 40, *counts), *other_classes])) == is_significant
