"""The coverage check against a direct count of active neurons."""

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model, run_check
from tfrobust.core.errors import CheckSkippedError
from tfrobust.evaluation.checks.coverage import CHECK

IMAGES, LABELS = kit.load_digits()


@pytest.mark.parametrize("threshold", [0, 0.5])
def test_metrics_match_direct_count(threshold):
    is_active = build_digit_model().compute_features(IMAGES) > threshold
    coverages = is_active.mean(1)
    result = run_check(CHECK, build_digit_model(), threshold=threshold)
    expected = [coverages.mean(), coverages.std() / coverages.mean(), coverages.var() / coverages.mean()]
    assert [estimate.value for estimate in result.estimates.values()] == pytest.approx(expected)
    assert result.details["coverage"]["never_firing"] == pytest.approx(1 - is_active.any(0).mean())


def test_index_of_saturated_layer_is_flagged_and_not_ranked():
    sparse = build_digit_model()
    saturated = sparse.replace(
        hidden=np.pad(sparse.hidden, ((0, 0), (0, 1500))),
        offset=np.pad(sparse.offset, (0, 1500), constant_values=1),
        weights=np.pad(sparse.weights, ((0, 1500), (0, 0))),
    )
    report = tfrobust.check({"saturated": saturated, "sparse": sparse}, (IMAGES, LABELS), **kit.FAST_CHECK_OPTIONS)
    assert report.figures("saturated")["coverage_cv"] < report.figures("sparse")["coverage_cv"]
    assert report.data["nakajima_ranking"] == ["sparse"]
    assert "meaningless" in str(report)


def test_inactive_layer_has_mean_but_no_index():
    result = run_check(CHECK, build_digit_model(), threshold=1e6)
    assert list(result.estimates) == ["coverage_mean"]
    assert "no neuron" in result.skip_reason


def test_model_without_features_is_skipped():
    with pytest.raises(CheckSkippedError, match="no hidden"):
        run_check(CHECK, NumpyModel(np.ones((784, 10))))
