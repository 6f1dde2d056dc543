"""Results are cached as they complete, reused only while valid, and independent of the other models."""

import dataclasses
import shutil

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model
from tfrobust.evaluation.catalog import CHECKS

IMAGES, LABELS = kit.load_digits(count=120)
REVERSED_DATASET = IMAGES[::-1], LABELS[::-1]
ALL_CHECKS = kit.SMALL_SAMPLE_OPTIONS | {"trust_inputs": True, "ood": kit.load_clothes(20)}
FAST_CHECKS = ALL_CHECKS | {"checks": "coverage,corruptions"}
LOADING_IMAGE_COUNT = 8  # The batch dependence test runs four images, as a batch and one by one.


def get_metrics(report):
    """Returns the deterministic metrics of the model named "model"."""
    return {key: value for key, value in report.figures("model").items() if not key.startswith("latency")}


def run_checks(out, dataset=(IMAGES, LABELS), model=None, **options):
    return tfrobust.check({"model": model or build_digit_model()}, dataset, out, **options)


def count_forward_images(out, dataset=(IMAGES, LABELS), model=None, **options):
    """Runs the checks, and returns the number of images that the model processed after loading."""
    model = model or build_digit_model()
    run_checks(out, dataset, model, **options)
    return model.forward_image_count - LOADING_IMAGE_COUNT


def list_cache_files(out):
    return sorted(path.name for path in out.rglob("*.npz"))


def test_unchanged_rerun_is_served_from_cache(tmp_path):
    first = run_checks(tmp_path, **ALL_CHECKS)
    model = build_digit_model()
    second = run_checks(tmp_path, model=model, **ALL_CHECKS)
    assert model.forward_image_count == LOADING_IMAGE_COUNT
    assert second.figures("model") == first.figures("model")
    assert second.images().equals(first.images())
    assert "reused" in str(second).lower()
    assert "reused" not in str(first).lower()


def perturb_one_pixel():
    images = IMAGES.copy()
    images[77, 0, 0] += 0.001
    return images, LABELS


INPUT_CHANGES = {
    "weight": lambda: {"model": build_digit_model(bias=build_digit_model().bias + np.eye(10)[3])},
    "pixel": lambda: {"dataset": perturb_one_pixel()},
    "label": lambda: {"dataset": (IMAGES, np.where(np.arange(120) == 77, (LABELS + 1) % 10, LABELS))},
    "input range": lambda: {"input_range": (0, 1.1)},
    "head": lambda: {"model": build_digit_model(head="sigmoid")},
    "threshold": lambda: {"threshold": 0.3},
    "seed": lambda: {"seed": 1},
    "draw count": lambda: {"corruption_draws": 600},
    "limit": lambda: {"limit": 90},
    "OOD images": lambda: {"ood": kit.load_clothes(30), "checks": "ood"},
    "validation images": lambda: {"validation": kit.load_digits("train", 50), "checks": "clean"},
}


@pytest.fixture(scope="module")
def cached_run(tmp_path_factory):
    """The output directory and the report of a run with all checks."""
    out = tmp_path_factory.mktemp("cached_run")
    return out, run_checks(out, **ALL_CHECKS)


@pytest.mark.parametrize("change", INPUT_CHANGES)
def test_changed_input_invalidates_cache(change, cached_run, tmp_path, monkeypatch):
    cached_directory, cached_report = cached_run
    shutil.copytree(cached_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(tfrobust.Report, "write_into", lambda *_: None)
    actual = get_metrics(run_checks(tmp_path, **FAST_CHECKS | INPUT_CHANGES[change]()))
    expected = get_metrics(run_checks(None, **FAST_CHECKS | INPUT_CHANGES[change]()))
    assert actual == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert actual != {key: get_metrics(cached_report).get(key) for key in actual}


def test_only_new_images_and_new_check_versions_are_measured(tmp_path, monkeypatch):
    options = {"checks": "coverage,corruptions", "corruption_kinds": "contrast", "full_grid": True}
    options |= {"trust_inputs": True, "quiet": True}
    assert count_forward_images(tmp_path, (IMAGES[:100], LABELS[:100]), **options) == 100 * (1 + 5)
    model = build_digit_model()
    report = run_checks(tmp_path, REVERSED_DATASET, model, **options)
    assert model.forward_image_count - LOADING_IMAGE_COUNT == 20 * (1 + 5)
    assert get_metrics(report) == pytest.approx(get_metrics(run_checks(None, **options)), rel=1e-6)
    file_count = len(list_cache_files(tmp_path))
    monkeypatch.setitem(CHECKS, "corruptions", dataclasses.replace(CHECKS["corruptions"], version=10**6))
    assert count_forward_images(tmp_path, REVERSED_DATASET, **options) == 120 * 5
    assert len(list_cache_files(tmp_path)) == file_count


def test_results_of_replaced_model_are_evicted(tmp_path):
    run_checks(tmp_path, **FAST_CHECKS)
    old_files = set(list_cache_files(tmp_path))
    run_checks(tmp_path, model=build_digit_model(1), **FAST_CHECKS)
    assert old_files & set(list_cache_files(tmp_path)) == {name for name in old_files if name.endswith("-ids.npz")}


def test_model_without_digest_is_never_cached(tmp_path):
    for _ in range(2):
        assert count_forward_images(tmp_path, model=build_digit_model(digest=None), **FAST_CHECKS) > 120


class FailingModel(NumpyModel):
    """Raises `error` from the forward pass that would exceed `max_image_count` images in total."""

    def __init__(self, max_image_count, error):
        vars(self).update(vars(build_digit_model(1)), max_image_count=max_image_count, error=error)

    def forward(self, images):
        if self.forward_image_count + len(images) > self.max_image_count:
            raise self.error
        return super().forward(images)


def test_interrupted_run_keeps_completed_checks(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_checks(tmp_path, model=FailingModel(200, KeyboardInterrupt()), **FAST_CHECKS)
    assert count_forward_images(tmp_path, model=build_digit_model(1), **FAST_CHECKS | {"checks": "coverage"}) == 0


@pytest.mark.parametrize("max_image_count", [50, 300], ids=["in preprocessing validation", "in a check"])
@pytest.mark.parametrize("error", [RuntimeError("the kernel failed"), MemoryError()])
def test_failing_model_does_not_affect_other_models(max_image_count, error):
    models = {"failing": FailingModel(max_image_count, error), "model": build_digit_model()}
    report = tfrobust.check(models, (IMAGES, LABELS), **FAST_CHECKS | {"trust_inputs": False}, require="accuracy>0.1")
    assert list(report.failed) == ["failing"]
    assert (str(error) or "memory") in report.failed["failing"]
    assert report.recommended == "model"
    assert get_metrics(report) == get_metrics(run_checks(None, **FAST_CHECKS))
    assert len(report.failures) == 1


def test_results_are_independent_of_other_models_batch_size_and_image_order(cached_run):
    expected = get_metrics(cached_run[1])
    models = {"other": build_digit_model(1), "model": build_digit_model()}
    assert get_metrics(tfrobust.check(models, (IMAGES, LABELS), **ALL_CHECKS)) == expected
    small_batch_report = run_checks(None, model=build_digit_model(batch_size=7), **ALL_CHECKS)
    assert get_metrics(small_batch_report) == pytest.approx(expected, rel=2e-3)
    assert get_metrics(run_checks(None, REVERSED_DATASET, **ALL_CHECKS)) == pytest.approx(expected, rel=2e-3)


def test_duplicate_images_change_no_metric(cached_run):
    rows = np.concatenate([np.arange(120), np.zeros(300, int), np.arange(60)])
    assert get_metrics(run_checks(None, (IMAGES[rows], LABELS[rows]), **ALL_CHECKS)) == get_metrics(cached_run[1])
