"""The gate fails invalid models and metrics, and tests changes from a baseline."""

import re

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.evaluation.analysis.synthetic import (
    build_lookup_model,
    build_model_with_errors,
    make_comparison,
    make_one_hot_images,
    run_clean_check,
)
from tests.numpy_model import build_digit_model
from tfrobust.core.results import ValidityIssue
from tfrobust.evaluation.analysis.gate import Gate
from tfrobust.evaluation.analysis.requirement import read_requirements
from tfrobust.reporting.html import render_html

LABELS = np.arange(400) % 4
NAMES = ["cat", "dog", "fox", "hen"]


def list_outcomes(requirements, comparison, baseline=None):
    return [result.is_met for result in Gate(comparison, baseline).evaluate_all(read_requirements(requirements))]


def test_model_at_chance_fails_every_requirement():
    labels = (np.arange(400) < 40).astype(int)
    report = run_clean_check(
        {"constant": build_lookup_model(np.zeros(400, int), 2, 2.2)}, labels, require="accuracy.low>=0.8,ece<=0.1"
    )
    assert report.figures("constant")["accuracy"] == 0.9
    assert report.recommended is None
    assert len(report.failures) == 2
    assert all("at chance" in line for line in report.failures)


def test_model_with_weak_class_is_untrusted_unless_allowed():
    labels = np.repeat([0, 1, 2], [195, 195, 10])
    models = {
        "blind": build_lookup_model(labels.clip(0, 1), 3),
        "complete": build_model_with_errors(labels, slice(30), 3),
    }
    report = run_clean_check(models, labels, classes=NAMES[:3], require="accuracy>=0.9")
    assert report.ranking == ["complete", "blind"]
    assert report.models["blind"]["status"] == "weak_class"
    assert [line.split()[0] for line in report.failures] == ["blind"]
    assert "fox (0 of 10)" in report.failures[0]
    allowed = run_clean_check(models, labels, require="accuracy>=0.9", allow_weak_classes=True, rank_by="accuracy")
    assert allowed.recommended == "blind"
    assert not allowed.failures


def test_duplicates_do_not_narrow_confidence_intervals():
    models = {"a": build_model_with_errors(LABELS, slice(40), 4), "b": build_model_with_errors(LABELS, slice(44), 4)}
    outcomes = []
    for repeat_count in (1, 20):
        images = np.tile(make_one_hot_images(400), (repeat_count, 1, 1, 1))
        report = run_clean_check(models, np.tile(LABELS, repeat_count), images=images, require="accuracy.low>=0.88")
        outcomes.append((report.ties, report.failures, report.figures("a")))
    assert outcomes[0] == outcomes[1]
    assert report.ties == [["a", "b"]]
    assert len(report.failures) == 2
    assert "7,600 of the 8,000 test images are duplicates" in str(report)


def test_changes_are_paired_and_the_baseline_is_not_gated():
    models = {
        "old": build_model_with_errors(LABELS, slice(100), 4),
        "new": build_model_with_errors(LABELS, slice(80), 4),
    }
    requirements = "accuracy>=0.78,accuracy.change>=0.05,accuracy.change.low>0.02,accuracy.change.high<0.06"
    report = run_clean_check(models, LABELS, baseline="old", require=requirements)
    assert [(row["model"], row["met"]) for row in report.data["requirements"]] == [("new", True)] * 3 + [("new", False)]
    metrics = report.figures("new")
    assert metrics["accuracy_change"] == pytest.approx(0.05)
    assert metrics["accuracy_low"] < 0.77
    assert metrics["accuracy_change_low"] == pytest.approx(0.05 - 1.96 * (0.05 * 0.95 / 400) ** 0.5, abs=2e-3)
    assert report.models["new"]["regressions"]["count"] == 0


def test_model_identical_to_baseline_has_zero_change():
    models = {name: build_model_with_errors(LABELS, slice(100), 4) for name in ("old", "same")}
    requirements = "accuracy.change.low>=0,ece.change.high<=0,class:1.accuracy.change.low>=0"
    assert not run_clean_check(models, LABELS, baseline="old", require=requirements).failures


def test_better_baseline_is_recommended():
    models = {
        "old": build_model_with_errors(LABELS, slice(10), 4),
        "new": build_model_with_errors(LABELS, slice(5, 45), 4),
    }
    report = run_clean_check(models, LABELS, baseline="old")
    assert report.data["verdict"][0] == "Keep the baseline, old."
    assert report.models["new"]["regressions"]["count"] == 35


def test_class_recall_requirements():
    models = {"old": build_model_with_errors(LABELS, [], 4), "new": build_model_with_errors(LABELS, slice(1, 80, 4), 4)}
    requirements = "class:Cat.accuracy>=1,class:dog.accuracy>=0.9,class:dog.accuracy.change>=-0.1"
    rows = run_clean_check(models, LABELS, classes=NAMES, baseline="old", require=requirements).data["requirements"]
    assert [(row["value"], row["met"]) for row in rows] == [(1, True), (0.8, False), (pytest.approx(-0.2), False)]


def test_requirement_on_class_without_images_fails():
    model = build_lookup_model(LABELS, 5)
    assert "no test image" in run_clean_check(model, LABELS, require="class:4.accuracy>=0").failures[0]


def test_requirement_on_unknown_class_raises_before_measuring():
    model = build_lookup_model(LABELS, 5)
    with pytest.raises(tfrobust.InputError, match="Did you mean 'dog'"):
        run_clean_check(model, LABELS, classes=[*NAMES, "owl"], require="class:dogs.accuracy>=0")
    assert model.forward_image_count < len(LABELS)


def test_gradient_masking_fails_only_gradient_based_metrics():
    issue = ValidityIssue("hidden_gradients", "no gradient", ("radius_l2",))
    comparison = make_comparison(
        masked={"radius_l2": [9.0] * 20, "validity_issues": (issue,)}, plain={"radius_l2": [9.0] * 20}
    )
    assert list_outcomes("radius_l2.low>=2,accuracy>=0.9", comparison) == [False, True, True, True]
    assert list_outcomes("radius_l2.change>=-1", comparison, "masked") == [False]


def test_l2_requirement_is_tested_at_the_smallest_input_size():
    comparison = make_comparison(small={"radius_l2": [1.0] * 20}, big={"radius_l2": [4.0] * 20, "shape": (112, 112, 1)})
    results = Gate(comparison).evaluate_all(read_requirements("radius_l2>=2"))
    assert [(result.value, result.is_met) for result in results] == [(1, False)] * 2
    assert "smallest input size, 28×28×1" in results[1].description
    assert list_outcomes("radius_l2.change>=0,radius_l2.change<=0", comparison, "small") == [True, True]


def test_baseline_is_gated_if_it_is_the_only_model():
    assert list_outcomes("accuracy>=0.9,accuracy.change.low>=0", make_comparison(a={"accuracy": [1, 0] * 20}), "a") == [
        False,
        True,
    ]


def test_upsampled_input_does_not_improve_l2_rank_or_gate():
    small = build_digit_model()
    x, y = kit.load_digits(count=100)
    upsampled_weights = small.hidden.reshape(28, 28, -1).repeat(2, axis=0).repeat(2, axis=1).reshape(56 * 56, -1) / 4
    models = {"small": small, "big": small.replace(hidden=upsampled_weights, shape=(56, 56, 1))}
    options = {"checks": "radius", "radius_images": 16, "rank_by": "radius_l2", "resize": "area", "quiet": True}
    report = tfrobust.check(models, (x.repeat(2, axis=1).repeat(2, axis=2), y), **options, require="radius_l2>=1.3")
    radii = report.to_frame().radius_l2
    assert radii["big"] == pytest.approx(2 * radii["small"], rel=0.02)
    assert radii["big"] > 1.3
    assert report.ties == [report.ranking]
    assert len(report.failures) == 2
    assert "per pixel" in str(report)
    page = render_html(report.analysis, {}, is_standalone=False)
    displayed_radii = list(map(float, re.findall(r"<code>radius_l2</code></td>\s*<td>([\d.]+)", page)))
    assert displayed_radii == pytest.approx([radii["small"]] * 2, rel=0.02)
