import numpy as np

from tfrobust.core.policy import AbstentionReason
from tfrobust.evaluation.guarantees import LabeledDecisions
from tfrobust.monitoring.class_recall import ClassRecall, compute_class_recalls
from tfrobust.monitoring.decisions import Decisions


def test_only_unique_labeled_scored_and_untrained_images_are_selected():
    ids = np.uint64([1, 1, 2, 2, 7, 9, 0])
    predicted = np.array([0, 0, 0, 0, 0, 0, -1])
    reason = np.where(predicted < 0, AbstentionReason.UNREADABLE_FILE, AbstentionReason.ACCEPTED)
    decisions = Decisions(ids, predicted, np.ones(7), np.zeros(7), reason, {}, ["a", "b"])
    labeled = decisions.select_labeled(np.array([0, 0, 0, 1, 0, -1, 1]), ids == 7)
    assert labeled.y_true.tolist() == [0, 1]
    assert labeled.y_pred.tolist() == [0, 0]


def test_classes_are_sorted_by_recall_among_accepted_images():
    y_true = np.array([0, 1, 1, 2, 2, 2])
    y_pred = np.array([0, 1, 0, 2, 0, 0])
    is_accepted = np.array([False, True, False, True, True, False])
    results = compute_class_recalls(LabeledDecisions(y_true, y_pred, is_accepted, list("abcd")))
    assert results == [ClassRecall("c", 3, 2, 1), ClassRecall("b", 2, 1, 1), ClassRecall("a", 1, 0, 0)]
    assert results[0].recall == 1 / 2
    assert results[0].miss_rate == 1 / 3
