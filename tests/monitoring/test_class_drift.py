"""The relative test of each class: on counts, on simulated scores and through an export."""

import numpy as np
import pytest
from scipy import stats

import tfrobust
from benchmarks.deployment.class_drift import Scenario, count_alarms
from tests.monitoring.defects import export_defect_model, make_dataset
from tfrobust.monitoring.class_drift import ClassHistograms


def compare_frequencies(reference_counts, new_counts):
    class_names = list(map(str, range(len(new_counts))))
    return ClassHistograms(class_names, np.array(reference_counts), np.array(new_counts)).compare_frequencies(
        alpha=0.005, max_factor=1.25
    )


@pytest.fixture(scope="module")
def defect_export(tmp_path_factory):
    return export_defect_model(tmp_path_factory.mktemp("defects"), max_error=0.05)


def test_disappearance_of_a_rare_class_alarms(defect_export):
    images, _ = make_dataset(1, 5000)
    images = images[images.mean(axis=(1, 2, 3)) < 0.59]
    report = tfrobust.monitor(defect_export, images, quiet=True)
    assert [name for name, test in report.tests.items() if test.shifted] == ["class_frequency"]
    assert report.shifted
    assert report.verdict[1].startswith("Predictions of class defect have fallen from")
    assert not tfrobust.monitor(defect_export, images, class_tolerance=1000, quiet=True).shifted


def test_unchanged_frequency_does_not_alarm(defect_export):
    report = tfrobust.monitor(defect_export, make_dataset(1, 5000)[0], quiet=True)
    assert report.shifted is False
    assert "too few images" not in str(report)


def test_small_batch_names_the_class_whose_disappearance_is_undetectable(defect_export):
    report = tfrobust.monitor(defect_export, make_dataset(1, 60)[0], quiet=True)
    assert "to detect the disappearance of class defect." in str(report)


def test_change_of_two_classes_is_described_once(defect_export):
    report = tfrobust.monitor(defect_export, make_dataset(1, 1000, defect_rate=0.4)[0], quiet=True)
    assert report.tests["classes"].shifted
    assert str(report).count("defect") == 1


def test_class_that_the_reference_never_predicted_can_appear():
    result = compare_frequencies([2000, 0], [485, 15])
    assert result.shifted
    assert result.change == "Predictions of class 1 have risen from 0.00% to 3.00% of the images (15 of 500)."


def test_one_of_1000_classes_is_named_when_it_multiplies():
    new_counts = np.full(1000, 10)
    new_counts[417] = 100
    result = compare_frequencies(np.full(1000, 10), new_counts)
    assert result.shifted
    assert result.shares[0].name == "417"


def test_small_relative_changes_do_not_alarm_at_any_sample_size():
    rng = np.random.default_rng(0)
    for size in (10, 1000, 10**7):
        expected_counts = size * rng.uniform(0.85, 1.2, 1000)
        assert not compare_frequencies(rng.poisson(size, 1000), rng.poisson(expected_counts)).shifted


@pytest.mark.parametrize("scenario", [Scenario(2, 0.06, 1, 1000, 300), Scenario(5, 0.01, 1, 1000, 300)])
def test_all_tests_together_alarm_falsely_in_at_most_2_5_percent_of_trials(scenario):
    assert stats.binomtest(count_alarms(scenario, 200), 200, 0.025, alternative="greater").pvalue > 0.05
