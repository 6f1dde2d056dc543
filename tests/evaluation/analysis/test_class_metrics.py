"""The metrics of each class in ranking, the gate, the verdict and the report."""

import json
import shlex

import numpy as np
import pytest
from sklearn import metrics

import tfrobust
from tests.evaluation.analysis.synthetic import build_lookup_model, build_model_with_errors, run_clean_check
from tests.numpy_model import NumpyModel

OPTIONS = {"classes": "ok,defect", "checks": [], "trust_inputs": True, "quiet": True}
RNG = np.random.default_rng(0)
LABELS = (RNG.random(4000) < 0.06).astype(int)
INTENSITIES = np.clip(0.4 + 0.2 * LABELS + RNG.normal(0, 0.08, 4000), 0.05, 0.95).astype(np.float32)
# The random second row makes each image unique.
DATASET = np.stack([INTENSITIES.repeat(4).reshape(-1, 4), RNG.random((4000, 4), np.float32)], 1)[..., None], LABELS


def build_model(threshold):
    """Returns a model that predicts class 1 where the intensity exceeds `threshold`."""
    weights = np.zeros((8, 2))
    weights[0, 1] = 31
    return NumpyModel(weights, [0, -31 * threshold], shape=(2, 4, 1), is_exportable=True)


def check(models=None, out=None, **options):
    models = models or {"sensitive": build_model(0.5), "specific": build_model(0.62)}
    return tfrobust.check(models, DATASET, out, **OPTIONS | options)


def compute_recall(threshold):
    return metrics.recall_score(LABELS, threshold < INTENSITIES)


@pytest.mark.parametrize(
    ("key", "score_fn"),
    [
        ("class:defect.recall", metrics.recall_score),
        ("class:defect.precision", metrics.precision_score),
        ("class:defect.f1", metrics.f1_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
    ],
)
def test_figures_match_scikit_learn(key, score_fn):
    row = check(baseline="sensitive").to_frame().loc["specific"]
    expected, baseline_value = (score_fn(LABELS, threshold < INTENSITIES) for threshold in (0.62, 0.5))
    assert row[key] == pytest.approx(expected, abs=1e-3)
    assert row[f"{key}_change"] == pytest.approx(expected - baseline_value, abs=1e-3)


def test_average_precision_matches_scikit_learn():
    expected = metrics.average_precision_score(LABELS, INTENSITIES)
    assert check().figures("specific")["class:defect.average_precision"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("rank_by", "expected"),
    [
        (None, "sensitive"),
        ("accuracy", "specific"),
        ("class:Defect.accuracy", "sensitive"),
        ("class:defect.precision", "specific"),
    ],
)
def test_ranking(rank_by, expected):
    assert check(rank_by=rank_by).data["verdict"][0] == f"Ship {expected}."


def test_ranking_by_unknown_class_raises():
    with pytest.raises(tfrobust.InputError, match=r"rank_by=.*Did you mean 'defect'"):
        check(rank_by="class:defekt.recall")


def test_requirements_on_classes():
    report = check(require="class:defect.recall.low>=0.7,class:defect.precision>=0.5")
    assert [line.split(" (")[0] for line in report.failures] == [
        "specific fails class:defect.recall.low>=0.7",
        "sensitive fails class:defect.precision>=0.5",
    ]
    assert "precision of class defect" in str(report)


@pytest.mark.parametrize("requirement", ["class:2.precision>=0", "class:2.precision<=1"])
def test_undefined_precision_fails_the_gate(tmp_path, requirement):
    labels = np.repeat([0, 1, 2], [50, 50, 5])
    report = run_clean_check(build_lookup_model(labels.clip(0, 1), 3), labels, tmp_path, require=requirement)
    assert "the class is never predicted" in report.failures[0]
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(("rank_by", "prefix"), [(None, "Regression"), ("accuracy", "Trade-off")])
def test_verdict_states_recall_loss_against_the_baseline(rank_by, prefix):
    assert (
        f"{prefix}: specific has significantly lower recall than the baseline sensitive on class defect "
        f"({compute_recall(0.62):.1%} against {compute_recall(0.5):.1%})."
    ) in check(baseline="sensitive", rank_by=rank_by).data["verdict"]


def test_verdict_states_recall_loss_against_another_candidate():
    verdict = " ".join(check(rank_by="accuracy").data["verdict"])
    assert "Trade-off: specific has significantly lower recall than sensitive on class defect" in verdict


@pytest.mark.parametrize(("other_class_count", "is_stated"), [(0, True), (9, False)])
def test_recall_losses_are_controlled_for_the_number_of_classes(other_class_count, is_stated):
    """Seven losses and no gain have a one-sided p of 1/128, which is above 2.5% / 10."""
    labels = np.repeat(np.arange(10), 20)
    errors = [*range(7), *range(20, 20 + 20 * other_class_count, 20)]
    models = {"new": build_model_with_errors(labels, errors, 10), "old": build_lookup_model(labels, 10)}
    assert ("lower recall" in " ".join(run_clean_check(models, labels, baseline="old").data["verdict"])) == is_stated


def test_majority_baseline_is_stated():
    assert f"majority class, ok, scores {np.mean(LABELS == 0):.1%} accuracy and 50.0% balanced" in str(check())


def test_limit_does_not_bias_accuracy_or_precision():
    labels = np.repeat([0, 1], [990, 10])
    model = build_lookup_model(np.zeros(1000, int), 2)
    figures = run_clean_check({"constant": model}, labels, limit=50).figures("constant")
    assert figures["accuracy"] == pytest.approx(0.99)
    assert figures["class:0.precision"] == pytest.approx(0.99)


def test_many_classes_report_the_weakest_and_the_requested():
    labels = np.arange(300) % 150
    model = build_model_with_errors(labels, slice(100), 150)
    figures = run_clean_check({"model": model}, labels, require="class:140.f1>0.5").figures("model")
    assert {key for key in figures if key.endswith(".recall")} == {
        f"class:{index}.recall" for index in [*range(100), 140]
    }


def test_class_name_is_escaped(tmp_path):
    check(out=tmp_path, classes="ok,<b>|x", rank_by="class:<b>|x.recall")
    assert "<b>|" not in (tmp_path / "report.html").read_text()
    assert "<b>|" not in (tmp_path / "summary.md").read_text().partition("```")[0]


def test_costs_rank_a_model_that_never_predicts_the_class():
    uninformative = NumpyModel(np.eye(8)[:, 4:6], shape=(2, 4, 1))
    report = check({"shifted": build_model(1.5), "uninformative": uninformative}, costs="defect:20")
    assert report.data["rank_by"] == "expected_cost"
    assert report.recommended == "shifted"
    assert report.models["uninformative"]["status"] == "at_chance"
    assert any("precision on class defect" in sentence for sentence in report.data["verdict"])
    assert "--costs=defect:20" in shlex.split(report.data["next_command"])


def test_unknown_class_in_costs_raises():
    with pytest.raises(tfrobust.InputError, match="defekt"):
        check(costs="defekt:20")


def test_classes_are_paired_by_name_across_output_orders():
    reordered = build_model(0.62)
    reordered = reordered.replace(
        weights=reordered.weights[:, ::-1], bias=reordered.bias[::-1], class_names=("defect", "ok")
    )
    models = {"old": build_model(0.5).replace(class_names=("ok", "defect")), "new": reordered}
    dataset = DATASET[0], np.array(["ok", "defect"])[LABELS]
    report = tfrobust.check(models, dataset, baseline="old", **OPTIONS | {"classes": None})
    figures = report.figures("new")
    assert figures["class:defect.recall_change"] == pytest.approx(compute_recall(0.62) - compute_recall(0.5))
    assert figures["class:defect.average_precision_change"] == pytest.approx(0, abs=1e-3)
    assert "lower recall than the baseline old on class defect" in " ".join(report.data["verdict"])


@pytest.mark.parametrize(("options", "expected"), [({}, "defect"), ({"costs": "ok:3"}, "ok")])
def test_curves_show_the_costly_or_else_the_rarer_class(options, expected):
    assert list(check(**options).models["specific"]["class_curves"]) == [expected]
