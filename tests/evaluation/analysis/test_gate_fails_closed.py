"""The gate does not pass without evidence."""

import keras
import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.evaluation.analysis.synthetic import (
    build_lookup_model,
    build_model_with_errors,
    make_one_hot_images,
    run_clean_check,
)

LABELS = np.arange(400) % 4
RARE_LABELS = np.repeat([0, 1, 2], [190, 190, 20])


@pytest.mark.parametrize(
    ("baseline", "status"),
    [
        (build_lookup_model(np.zeros(400, int), 4), "at_chance"),
        (build_lookup_model(LABELS.clip(0, 2), 4), "weak_class"),
        (build_lookup_model(LABELS, 4, margin=np.nan), "not_finite"),
    ],
)
def test_invalid_baseline_fails_every_change_requirement(baseline, status):
    requirements = "accuracy>=0.9,accuracy.change.low>=0,class:3.accuracy.change>=0,nll.change<=0"
    report = run_clean_check(
        {"old": baseline, "new": build_model_with_errors(LABELS, [0], 4)}, LABELS, baseline="old", require=requirements
    )
    assert report.models["old"]["status"] == status
    assert [row["met"] for row in report.data["requirements"]] == [True, False, False, False]


def test_nan_model_exits_with_status_1(cli, tmp_path):
    model = kit.build_small_cnn(keras)
    model.set_weights([weight * np.nan for weight in model.get_weights()])
    model.save(tmp_path / "nan.keras")
    status, _, errors = cli(
        "check", tmp_path / "nan.keras", "--dataset=sample:mnist", "--input_range=0:1", "--limit=20"
    )
    assert status == 1
    assert "nan could not be measured" in errors


@pytest.mark.parametrize("require", ["", " , ", [""], ["accuracy>=0.9", " "]])
def test_empty_requirement_is_an_error(require):
    with pytest.raises(tfrobust.InputError, match="a requirement is empty"):
        run_clean_check(build_lookup_model(LABELS, 4), LABELS, require=require)


@pytest.mark.parametrize("require", [(), [], None])
def test_no_requirement_is_the_default(require):
    assert run_clean_check(build_lookup_model(LABELS, 4), LABELS, require=require).data["requirements"] == []


def test_saturated_models_are_not_assumed_identical():
    """With no error in 400 images, the confidence interval still includes a loss of about 1 point."""
    models = {"old": build_lookup_model(LABELS, 4, margin=50.0), "new": build_lookup_model(LABELS, 4, margin=90.0)}
    assert run_clean_check(models, LABELS, baseline="old", require="accuracy.change.low>=0").failures


def test_limit_samples_enough_images_to_detect_a_weak_class():
    report = run_clean_check(
        {"model": build_lookup_model(RARE_LABELS.clip(0, 1), 3)}, RARE_LABELS, limit=80, require="accuracy>=0.5"
    )
    assert "class 2 (0 of 10)" in report.failures[0]


@pytest.mark.parametrize(
    ("predicted", "requirement", "options", "is_met"),
    [
        (RARE_LABELS.clip(0, 1), "accuracy>=0.5", {}, False),
        (RARE_LABELS.clip(0, 1), "accuracy>=0.5", {"allow_weak_classes": True}, True),
        (RARE_LABELS, "accuracy>=0.5", {}, True),
        (RARE_LABELS, "class:0.accuracy>=0.5", {}, True),
        (RARE_LABELS, "class:2.accuracy>=0.5", {"allow_weak_classes": True}, False),
        (RARE_LABELS, "worst_class_accuracy>=0.5", {"allow_weak_classes": True}, False),
    ],
)
def test_limit_too_small_for_a_class(predicted, requirement, options, is_met):
    report = run_clean_check(
        {"model": build_lookup_model(predicted, 3)}, RARE_LABELS, limit=29, require=requirement, **options
    )
    [row] = report.data["requirements"]
    assert row["met"] == is_met
    assert ("fewer than 10 images of class 2" in row["found"]) != is_met
    assert "fewer than 10 images of class 2" in report.models["model"]["notes"][-1]


def test_class_that_limit_omits_entirely_fails():
    report = run_clean_check({"model": build_lookup_model(LABELS, 4)}, LABELS, limit=3, require="accuracy>=0")
    assert report.models["model"]["notes"][-1].count("(0 of 0 correct)") == 1
    assert report.failures


def test_lowest_recall_needs_every_named_class():
    labels = LABELS.clip(0, 2) + 1
    options = {"classes": "defect,a,b,c", "require": "worst_class_accuracy>=0.9", "images": make_one_hot_images(400)}
    assert "no test image of defect" in run_clean_check(build_lookup_model(labels, 4), labels, **options).failures[0]
