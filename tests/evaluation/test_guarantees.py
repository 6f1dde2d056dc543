import dataclasses

import numpy as np
import pytest
from scipy import stats

from tests import kit
from tfrobust.evaluation.guarantees import LabeledDecisions, check_guarantees
from tfrobust.storage.export_record import read_export_record

RECORD = dataclasses.replace(read_export_record(kit.ROOT / "tests/fixtures/format1/export"), max_error=0.01)
MISS_RATE_RECORD = dataclasses.replace(RECORD, max_error=None, max_miss_rate={"b": 0.05})


def make_decisions(y_true, y_pred, is_accepted=True, class_names=("a", "b")):
    is_accepted = np.broadcast_to(is_accepted, len(y_true))
    return LabeledDecisions(np.array(y_true, int), np.array(y_pred, int), is_accepted, class_names)


def make_misses(image_count, miss_count):
    """Returns decisions on `image_count` images of class b, and on 10,000 correctly classified images of class a."""
    return make_decisions([0] * 10_000 + [1] * image_count, np.arange(10_000 + image_count) >= 10_000 + miss_count)


# 0.99^299 is the first power under 0.05. For X ~ Binomial(100, 0.01), P(X ≥ 3) = 0.079 and P(X ≥ 4) = 0.018.
@pytest.mark.parametrize(
    ("count", "error_count", "status"),
    [(299, 0, "holds"), (298, 0, "undecided"), (100, 3, "undecided"), (100, 4, "broken")],
)
def test_status_follows_exact_binomial_tests(count, error_count, status):
    result = check_guarantees(RECORD, make_decisions(np.arange(count) < error_count, [0] * count))
    assert result.status == status
    assert result.accepted == count
    assert result.wrong == error_count
    assert f"{error_count} of {count}" in str(result)


def test_guarantee_is_undecided_without_accepted_images():
    result = check_guarantees(RECORD, make_decisions([1, 1], [0, 0], is_accepted=False))
    assert result.status == "undecided"
    assert "cannot be tested" in str(result)


def test_per_class_guarantee_is_broken_by_one_class():
    decisions = make_decisions([0] * 5010 + [1] * 10, [0] * 5000 + [1] * 20)
    assert check_guarantees(RECORD, decisions).status == "holds"
    result = check_guarantees(dataclasses.replace(RECORD, class_min_confidence=[0.5, 0.5]), decisions)
    assert result.status == "broken"
    assert result.broken_classes == ["b"]


# 0.95^59 is the first power under 0.05. For X ~ Binomial(100, 0.05), P(X ≥ 9) = 0.063 and P(X ≥ 10) = 0.028.
@pytest.mark.parametrize(
    ("image_count", "miss_count", "status"),
    [(59, 0, "holds"), (58, 0, "undecided"), (100, 9, "undecided"), (100, 10, "broken"), (0, 0, "undecided")],
)
def test_miss_rate_status_follows_exact_binomial_tests(image_count, miss_count, status):
    result = check_guarantees(MISS_RATE_RECORD, make_misses(image_count, miss_count))
    assert result.status == status
    assert [(item.name, item.status) for item in result.miss_rates] == [("b", status)]
    assert result.broken_count == (status == "broken")
    assert "errors" not in str(result)


def test_abstention_is_an_image_of_the_class_but_not_a_miss():
    decisions = make_decisions([1, 1, 1, 1, 0], [0, 0, 0, 1, 1], is_accepted=[True, False, False, True, True])
    result = check_guarantees(MISS_RATE_RECORD, decisions)
    assert "1 of its 4 images are accepted with another label (25.00%)" in str(result)


# P(X ≥ 10) = 0.028 is above half of the significance level, and P(X ≥ 11) = 0.011 is below it.
@pytest.mark.parametrize(("miss_count", "status"), [(10, "undecided"), (11, "broken")])
def test_error_and_miss_rate_guarantees_share_the_significance_level(miss_count, status):
    result = check_guarantees(dataclasses.replace(MISS_RATE_RECORD, max_error=0.01), make_misses(100, miss_count))
    assert result.error_status == "holds"
    assert result.status == status
    assert "miss rate" in result.list_sentences()[0]


def test_class_without_images_takes_no_share_of_the_significance_level():
    record = dataclasses.replace(MISS_RATE_RECORD, max_miss_rate={"c": 0.05, "b": 0.05})
    result = check_guarantees(record, dataclasses.replace(make_misses(100, 10), class_names=("a", "b", "c")))
    assert [(item.name, item.status) for item in result.miss_rates] == [("b", "broken"), ("c", "undecided")]


def test_export_without_guarantee_has_no_result():
    assert check_guarantees(dataclasses.replace(RECORD, max_error=None), make_misses(100, 50)) is None


def test_guarantees_that_hold_exactly_are_broken_in_at_most_5_percent_of_trials():
    rng = np.random.default_rng(0)
    class_names = list("abcde")
    record = dataclasses.replace(RECORD, max_error=0.1, max_miss_rate=dict.fromkeys(class_names, 0.1))
    y_true = np.arange(1000) % 5
    predictions = (y_true + (rng.random((500, 1000)) < 0.1)) % 5
    broken_count = sum(
        check_guarantees(record, make_decisions(y_true, y_pred, class_names=class_names)).status == "broken"
        for y_pred in predictions
    )
    assert stats.binomtest(broken_count, 500, 0.05, alternative="greater").pvalue > 0.05


def test_sentences_of_many_classes_are_summarized():
    class_names = list(map(str, range(1000)))
    record = dataclasses.replace(MISS_RATE_RECORD, max_miss_rate=dict.fromkeys(class_names, 0.05))
    sentences = check_guarantees(record, make_decisions(range(1000), range(1000), True, class_names)).list_sentences()
    assert len(sentences) == 9
    assert sentences[-1].endswith("and 984 more.")
