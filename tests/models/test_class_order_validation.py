import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel
from tfrobust.models.class_order_validation import compute_sign_test_p_value, find_better_class_order

CLASS_NAMES = ["airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CHECK_OPTIONS = {"checks": "coverage", "quiet": True}


def simulate_predictions(rng, class_count, image_count, accuracy):
    """Returns labels and predictions for classes of varying frequency and recall. Half of errors go to one neighbor."""
    priors = rng.dirichlet(np.full(class_count, rng.choice([0.5, 50])))
    y_true = rng.choice(class_count, image_count, p=priors)
    recalls = rng.beta(8 * accuracy, 8 * (1 - accuracy), class_count)
    neighbors = (np.arange(class_count) ^ 1) % class_count
    errors = np.where(rng.random(image_count) < 0.5, neighbors[y_true], rng.integers(class_count, size=image_count))
    return y_true, np.where(rng.random(image_count) < recalls[y_true], y_true, errors)


@given(st.integers(1, 60), st.integers(0, 60))
def test_sign_test_matches_scipy(win_count, loss_count):
    expected = stats.binomtest(win_count, win_count + loss_count, alternative="greater").pvalue
    assert compute_sign_test_p_value(win_count, loss_count) == pytest.approx(expected)


def test_swapped_directories_raise_with_correct_classes_flag(tmp_path):
    labels = np.arange(200) % 10
    images = np.random.default_rng(0).random((200, 16)) * 0.2 + np.eye(16)[labels] * 0.8
    kit.write_class_directories(tmp_path, images.reshape(-1, 4, 4), np.array(CLASS_NAMES)[labels])
    models = {"model": NumpyModel(10 * np.eye(16, 10), shape=(4, 4, 1))}
    with pytest.raises(tfrobust.InputError, match="bird is output 2, not 1; car is output 1, not 2") as error:
        tfrobust.check(models, tmp_path, **CHECK_OPTIONS)
    suggested_classes = re.search(r"--classes=(\S+)", error.value.message)[1]
    assert suggested_classes == ",".join(CLASS_NAMES)
    for options, expected in (({"classes": suggested_classes}, 1), ({"trust_inputs": True}, 0.8)):
        assert tfrobust.check(models, tmp_path, **CHECK_OPTIONS, **options).figures("model")["accuracy"] == expected


def test_swap_among_200_classes_is_detected_on_full_test_set():
    labels = np.arange(2400) % 200
    images = (np.random.default_rng(0).random((2400, 256)) * 0.2 + np.eye(256)[labels] * 0.8).reshape(-1, 16, 16, 1)
    kernel = 20 * np.eye(256, 200)[:, [*range(198), 199, 198]]
    with pytest.raises(tfrobust.InputError, match="198 is output 199"):
        tfrobust.check(NumpyModel(kernel, shape=(16, 16, 1)), (images, labels), **CHECK_OPTIONS)


def test_false_alarm_rate_is_below_1_percent():
    rng = np.random.default_rng(0)
    alarms = []
    for _ in range(600):
        class_count = rng.choice([2, 3, 10, 100, 1000])
        image_count = rng.choice([10, 30, 100, 1000, 5000])
        y_true, y_pred = simulate_predictions(rng, class_count, image_count, rng.choice([0.5, 0.6, 0.8, 0.95]))
        alarms.append(find_better_class_order(y_true, y_pred, class_count, is_assumed=False) is not None)
    assert np.mean(alarms) < 0.01


@pytest.mark.parametrize("class_count", [2, 3, 10, 100])
def test_permutation_is_recovered(class_count):
    rng = np.random.default_rng(class_count)
    y_true = np.arange(40 * class_count) % class_count
    permutation = np.roll(np.arange(class_count), 1)
    y_pred = np.where(rng.random(len(y_true)) < 0.8, permutation[y_true], rng.integers(class_count, size=len(y_true)))
    assert (find_better_class_order(y_true, y_pred, class_count, is_assumed=False) == permutation).all()


def test_low_accuracy_is_not_reported_as_permutation():
    y_true = np.arange(100) % 2
    y_pred = np.where(np.arange(100) < 59, y_true, 1 - y_true)
    assert find_better_class_order(y_true, y_pred, 2, is_assumed=False) is None


def test_class_with_zero_recall_is_not_reported_as_permutation():
    y_true = np.arange(500) % 10
    assert find_better_class_order(y_true, np.where(y_true == 9, 4, y_true), 10, is_assumed=False) is None
