import numpy as np
import pytest
from scipy import stats

import tfrobust
from tests.numpy_model import NumpyModel, run_check
from tfrobust.evaluation.checks.radius import CHECK
from tfrobust.evaluation.perturbations.radius_search import get_sample_sizes, is_interval_narrow
from tfrobust.stats.guided_median import estimate_guided_median


@pytest.mark.parametrize(("sigma", "margin_error"), [(1.0, 0.1), (1.5, 0.3), (1.0, 30)])
def test_sequential_sampling_preserves_interval_coverage(sigma, margin_error):
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(1000):
        radii = generator.lognormal(0, sigma, 1024)
        margins = radii * generator.lognormal(0, margin_error, 1024)
        for search_count, count in get_sample_sizes(is_expensive=True):
            sample = np.where(np.arange(count) < search_count, radii[:count], np.nan), margins[:count]
            if is_interval_narrow(*sample):
                break
        estimate = estimate_guided_median(*sample)
        is_covered.append(estimate.low <= 1 <= estimate.high)
    assert np.mean(is_covered) >= 0.93


def build_threshold_problem(sigma, shape=(4, 4, 1), count=500):
    """Returns a model that compares one pixel with 0.5, a data set, and its exact radii, equal in both norms."""
    generator = np.random.default_rng(0)
    images = generator.random((count, *shape), np.float32)
    labels = np.arange(count) % 2
    radii = np.minimum(0.45, 0.02 * generator.lognormal(0, sigma, count))
    images[:, 0, 0, 0] = 0.5 + (2 * labels - 1) * radii
    return NumpyModel(np.eye(images[0].size, 1) * [0, 1], [0.5, 0], shape=shape), (images, labels), radii


@pytest.mark.parametrize(
    ("sigma", "settings", "expected_count"), [(0.3, {}, 256), (3, {}, 384), (3, {"radius_images": 20}, 20)]
)
def test_sample_grows_while_radius_interval_is_wide(sigma, settings, expected_count):
    details = run_check(CHECK, *build_threshold_problem(sigma)[:2], **settings).details["radius"]
    assert details["images"] == details["margin_images"] == expected_count


class TestLargeImages:
    SHAPE = (130, 2, 1)

    def test_margins_replace_most_searches(self):
        model, dataset, radii = build_threshold_problem(1.0, self.SHAPE, 384)
        actual = run_check(CHECK, model, dataset, epsilon=0.45)
        assert actual.details["radius"]["images"] == 64
        assert actual.details["radius"]["margin_images"] == 384
        assert actual.table["margin_l2"] == pytest.approx(radii, rel=1e-3)
        np.testing.assert_array_equal(np.isnan(actual.table["radius_l2"]), ~actual.table["searched"])
        for key in ("radius_l2", "radius_linf"):
            value, low, high = actual.estimates[key]
            assert value == pytest.approx(np.median(radii), rel=0.05)
            assert high / low < 1.6
        noise_radii = actual.table["noise_radius_linf"][actual.table["under_noise"]].clip(max=1)
        interval = stats.quantile_test(noise_radii).confidence_interval()
        assert len(noise_radii) == 64
        assert actual.estimates["noise_radius_linf"] == pytest.approx((np.median(noise_radii), *interval))

    def test_sample_grows_while_robust_accuracy_interval_is_wide(self):
        model, dataset, radii = build_threshold_problem(1.0, self.SHAPE, 384)
        actual = run_check(CHECK, model, dataset, epsilon=0.02)
        _, low, high = actual.estimates["robust_accuracy"]
        assert actual.details["radius"]["images"] == 152
        assert low < np.mean(radii > 0.02) < high < low + 0.16

    def test_radius_images_disables_additional_margins(self):
        details = run_check(CHECK, *build_threshold_problem(1.0, self.SHAPE)[:2], radius_images=70).details["radius"]
        assert details["images"] == details["margin_images"] == 70

    def test_comparison_uses_guided_medians(self):
        baseline, (images, labels), radii = build_threshold_problem(0.5, self.SHAPE, 384)
        images[:, 1, 0, 0] = 0.5 + 1.5 * (images[:, 0, 0, 0] - 0.5)
        models = {"robust": NumpyModel(np.eye(260)[:, 2:3] * [0, 1], [0.5, 0], shape=self.SHAPE)}
        settings = {"checks": ["radius"], "rank_by": "radius_l2", "input_range": (0, 1), "epsilon": 0.45, "quiet": True}
        median = np.median(radii)
        requirements = [f"radius_l2.change.low>={0.35 * median}", f"radius_l2.change<={0.6 * median}"]
        report = tfrobust.check(models, (images, labels), baseline=baseline, require=requirements, **settings)
        assert report.ranking[0] == "robust"
        assert not report.failures
        rows = report.images().query("model == 'robust'")
        assert rows["radius_l2"].count() == 64
        assert rows["margin_l2"].count() == 384
