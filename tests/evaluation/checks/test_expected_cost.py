"""The expected cost check: its value and details, and the images that its decision rule is fitted on."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import tfrobust
from tests.numpy_model import NumpyModel, run_check
from tfrobust.core.errors import CheckSkippedError, InputError
from tfrobust.evaluation.checks.expected_cost import CHECK

PREVALENCE = 0.06
OPTIONS = {"costs": "defect:20", "classes": "ok,defect"}
CROSS_FIT = "each half of the test images, for the other half"


def make_images(count, seed=0, prevalence=PREVALENCE):
    """Returns images whose first pixel is N(0.4, 0.08²) for class 0 and N(0.6, 0.08²) for class 1, and the labels."""
    generator = np.random.default_rng(seed)
    labels = (np.arange(count) < prevalence * count).astype(int)
    images = generator.random((count, 2, 3, 1))
    images[:, 0, 0, 0] = (0.4 + 0.2 * labels + generator.normal(0, 0.08, count)).clip(0, 1)
    return images, labels


def build_model(threshold=0.6, slope=31.0):
    """Returns a model whose argmax is class 1 where the first pixel exceeds `threshold`."""
    return NumpyModel([[0, slope]] + [[0, 0]] * 5, [0, -slope * threshold], shape=(2, 3, 1))


def compute_bayes_cost():
    threshold = 0.5 + 0.08**2 / 0.2 * np.log((1 - PREVALENCE) / (20 * PREVALENCE))
    return 20 * PREVALENCE * stats.norm.cdf(threshold, 0.6, 0.08) + (1 - PREVALENCE) * stats.norm.sf(
        threshold, 0.4, 0.08
    )


@pytest.mark.parametrize(("threshold", "slope"), [(0.6, 31), (0.5, 31), (0.9, 300)])
def test_interval_contains_the_bayes_cost_for_any_bias_and_scale(threshold, slope):
    estimate = run_check(CHECK, build_model(threshold, slope), make_images(4000), **OPTIONS).estimates["expected_cost"]
    assert estimate.low < compute_bayes_cost() < estimate.high


def test_details_match_scikit_learn():
    images, labels = make_images(1000)
    result = run_check(CHECK, build_model(), (images, labels), **OPTIONS)
    details = result.details["decision_rule"]
    predicted = result.table["predicted"]
    cost_matrix = np.array([[0, 1], [20, 0]])
    argmax_confusion = metrics.confusion_matrix(labels, images[:, 0, 0, 0] > 0.6)
    expected_cost = (metrics.confusion_matrix(labels, predicted) * cost_matrix).sum() / 1000
    assert result.estimates["expected_cost"].value == pytest.approx(expected_cost)
    assert details["argmax_cost"] == pytest.approx((argmax_confusion * cost_matrix).sum() / 1000)
    assert details["flagged_fraction"] == pytest.approx(predicted.mean())
    assert details["constant_class"] == "defect"
    assert details["constant_cost"] == pytest.approx(0.94)
    for key, compute_scores in {"recall": metrics.recall_score, "precision": metrics.precision_score}.items():
        expected = compute_scores(labels, predicted, average=None)
        assert [row[key] for row in details["classes"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("validation", "expected_source", "has_note"),
    [
        pytest.param(None, CROSS_FIT, False, id="no_validation_data"),
        pytest.param(make_images(500, seed=1), "500 validation images", False, id="disjoint"),
        pytest.param(make_images(500), CROSS_FIT, True, id="test_images"),
        pytest.param(make_images(500, seed=1, prevalence=0), CROSS_FIT, True, id="one_class"),
    ],
)
def test_rule_is_not_fitted_on_scored_images(validation, expected_source, has_note):
    result = run_check(CHECK, build_model(), make_images(500), validation=validation, **OPTIONS)
    assert result.details["decision_rule"]["fitted_on"] == expected_source
    assert ("not fitted on them" in " ".join(result.notes)) == has_note


def test_predictions_do_not_depend_on_test_labels_with_validation_data():
    images, labels = make_images(500)
    first, second = (
        run_check(CHECK, build_model(), (images, test_labels), validation=make_images(500, seed=1), **OPTIONS)
        for test_labels in (labels, labels[::-1])
    )
    assert first.table["predicted"].tolist() == second.table["predicted"].tolist()


def test_cross_fitting_is_invariant_to_image_order():
    images, labels = make_images(500)
    forward = run_check(CHECK, build_model(), (images, labels), **OPTIONS)
    backward = run_check(CHECK, build_model(), (images[::-1], labels[::-1]), **OPTIONS)
    assert backward.table["predicted"][::-1].tolist() == forward.table["predicted"].tolist()


def test_rule_from_balanced_validation_data_is_adjusted_to_the_test_frequencies():
    validation = make_images(2000, seed=1, prevalence=0.5)
    result = run_check(CHECK, build_model(), make_images(4000), validation=validation, **OPTIONS)
    assert result.estimates["expected_cost"].low < compute_bayes_cost()
    assert "other class frequencies" in " ".join(result.notes)


def test_few_images_of_a_costly_class_are_noted():
    result = run_check(CHECK, build_model(), make_images(100), **OPTIONS)
    assert "fewer than 5 images of defect" in " ".join(result.notes)


def test_costly_class_without_test_images_is_noted():
    result = run_check(CHECK, build_model(), make_images(100, prevalence=0), validation=make_images(500, 1), **OPTIONS)
    assert "no test image: defect" in " ".join(result.notes)


def test_test_images_of_one_class_are_not_cross_fitted():
    with pytest.raises(CheckSkippedError, match="at least 2 classes"):
        run_check(CHECK, build_model(), make_images(100, prevalence=0), **OPTIONS)


def test_unknown_class_is_an_input_error():
    with pytest.raises(InputError, match="Did you mean 'defect'"):
        run_check(CHECK, build_model(), make_images(100), costs="defects:20", classes="ok,defect")


@pytest.mark.parametrize("validation", [None, make_images(4000, 1, prevalence=0.01)], ids=["cross_fit", "validation"])
def test_oversampling_by_limit_is_undone(validation):
    dataset = make_images(4000, prevalence=0.01)
    options = {"validation": validation, "limit": 60, "costs": "defect:20", "classes": "ok,defect"}
    result = run_check(CHECK, build_model(), dataset, **options)
    details = result.details["decision_rule"]
    miss_rate, false_positive_rate = (1 - details["classes"][index]["recall"] for index in (1, 0))
    assert details["classes"][1]["image_count"] == 10
    assert details["constant_cost"] == pytest.approx(0.01 * 20)
    assert result.estimates["expected_cost"].value == pytest.approx(0.01 * 20 * miss_rate + 0.99 * false_positive_rate)
    # The Bayes rule flags 3% of class 0 at a prevalence of 1%, and 24% at the sample's prevalence of 17%.
    assert false_positive_rate < 0.13


def test_rule_recall_and_precision_can_be_required():
    requirements = "class:defect.rule_recall>=0.75,class:defect.rule_precision>=0.9"
    report = tfrobust.check(
        build_model(), make_images(2000), checks="clean", require=requirements, quiet=True, **OPTIONS
    )
    [failure] = report.failures
    assert "rule_precision" in str(failure)


def test_editing_the_cost_file_invalidates_the_cached_result(tmp_path):
    model = build_model()
    path = tmp_path / "costs.csv"

    def measure_cost(text):
        path.write_text(text)
        options = {"costs": path, "classes": "ok,defect", "checks": "clean", "quiet": True}
        return tfrobust.check({"a": model}, make_images(500), tmp_path / "report", **options).figures("a")[
            "expected_cost"
        ]

    first_cost = measure_cost("0,1\n20,0\n")
    assert measure_cost("0,2\n40,0\n") == pytest.approx(2 * first_cost)
