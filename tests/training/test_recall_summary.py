"""The recall of each class at the end of a training run, and its warnings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tfrobust
from tests.rare_class import build_threshold_model, make_rare_class_data
from tfrobust.config.train import TrainConfig
from tfrobust.training.plan import make_plan
from tfrobust.training.recall_summary import find_degraded_classes, format_recalls


@given(st.integers(1, 25), st.integers(0, 8), st.integers(1, 20))
def test_degraded_classes_follow_the_one_sided_binomial_test(lost_count, gained_count, class_count):
    before = np.repeat([True, False, True], [lost_count, gained_count, 5])
    after = np.repeat([False, True, True], [lost_count, gained_count, 5])
    results_before = dict.fromkeys(range(class_count), before)
    p_value = stats.binomtest(lost_count, lost_count + gained_count, alternative="greater").pvalue
    expected_classes = [0] if p_value <= 0.05 / class_count else []
    assert find_degraded_classes(results_before, results_before | {0: after}) == expected_classes


def test_fine_tuning_reports_recall_before_and_after_and_warns_of_a_loss(cli, tmp_path):
    images, labels = make_rare_class_data(1000)
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    build_threshold_model(0.5).save(tmp_path / "base.keras")
    flags = ["--classes=good,defect", "--class_weight=defect:0", "--learning_rate=1", "--validation_fraction=0.5"]
    flags += [f"--model={tmp_path}/base.keras", "--input_range=0:1", "--trust_inputs", "--epochs=1"]
    status, output, errors = cli("train", f"--dataset={tmp_path}/data.npz", f"--out={tmp_path}/run", *flags)
    assert status == 0, errors

    plan = make_plan((images, labels), TrainConfig(validation_fraction=0.5))
    is_detected = plan.validation.read()[plan.validation.y_true == 1].mean(axis=(1, 2, 3)) > 0.5
    recall_before = f"{is_detected.mean():.3f} ({is_detected.sum()} of {len(is_detected)})"
    recall_after = f"0.000 (0 of {len(is_detected)})"
    assert f"defect {recall_before} -> {recall_after}" in " ".join(output.split())
    assert f"significantly worse than the base model's: defect from {recall_before} to {recall_after}." in output
    assert "class defect is never predicted" in output
    assert "--class_weight" in output


def test_added_class_has_no_recall_before_training(capfd):
    images, labels = make_rare_class_data(300)
    options = {"epochs": 1, "trust_inputs": True}
    base_model = tfrobust.train((images, labels), network="mlp", classes=["b", "c"], quiet=True, **options)
    names = np.array(["b", "c", "a"])[np.where(np.arange(300) < 60, 2, labels)]
    tfrobust.train((images[::-1, ::-1], names[::-1]), model=base_model, **options)
    summary = " ".join(capfd.readouterr().err.split())
    assert " a new class -> " in summary
    assert " b 1.000 (11 of 11) -> " in summary


@pytest.fixture(scope="module")
def plan_with_many_classes():
    labels = np.append(np.arange(800) % 20, 20)
    return make_plan((np.random.default_rng(0).random((801, 4, 4, 1)), labels), TrainConfig())


def test_many_classes_are_reduced_to_the_worst(plan_with_many_classes):
    y_true = plan_with_many_classes.validation.y_true
    heading, *rows, unknown_line, warning = format_recalls(
        plan_with_many_classes, np.where(y_true == 17, 0, y_true), None
    ).splitlines()
    assert heading == "Held-out recall of the worst 5 of 20 classes:"
    assert len(rows) == 5
    assert rows[0] == "  17  0.000 (0 of 2)"
    assert unknown_line == "No image of class 20 is held out, so the recall is unknown."
    assert "class 17 is never predicted" in warning
    assert "balanced" not in warning
