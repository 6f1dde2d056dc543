"""The corruptions check: its sampling, its reproducibility and its confidence intervals."""

import dataclasses
import json
import types

import numpy as np
import pytest
from PIL import Image
from scipy import special

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model, build_evaluation_context, run_check
from tfrobust.corruptions import SUITES, corrupt, draw_cells
from tfrobust.evaluation.checks.corruptions import CHECK, average_by_image
from tfrobust.evaluation.perturbations import corrupted_predictions
from tfrobust.stats import intervals
from tfrobust.stats.image_random import ImageRandom

IMAGES, LABELS = kit.load_digits(count=40)
COLOR_IMAGES = IMAGES * np.float32([1, 0.9, 0.8])
OPTIONS = {"input_range": (0, 1), "checks": ["corruptions"], "quiet": True}


def compute_details(images, **settings):
    channel_count = images.shape[3]
    hidden_weights = build_digit_model().hidden.repeat(channel_count, axis=0) / channel_count
    model = build_digit_model(hidden=hidden_weights, shape=(28, 28, channel_count))
    return run_check(CHECK, model, (images, LABELS), **settings).details["corruptions"]


@pytest.mark.parametrize(
    ("images", "settings", "expected"),
    [
        (IMAGES, {}, SUITES["digits"]),
        (COLOR_IMAGES, {}, SUITES["common"]),
        (IMAGES, {"corruption_suite": "common"}, SUITES["common"]),
        (IMAGES, {"corruption_kinds": ["fog", "rotation"]}, ["rotation", "fog"]),
    ],
)
def test_kinds_depend_on_images_and_settings(images, settings, expected):
    assert list(compute_details(images, **settings)["by_kind"]) == list(expected)


@pytest.mark.parametrize(
    ("images", "kinds", "expected"),
    [(COLOR_IMAGES, ["jpeg"], "common"), (IMAGES, ["fog"], "common"), (COLOR_IMAGES, ["jpeg", "rotation"], "digits")],
)
def test_suite_depends_on_requested_kinds(images, kinds, expected):
    assert compute_details(images, corruption_kinds=kinds)["suite"] == expected


@pytest.mark.parametrize(
    ("count", "settings", "expected_shape"),
    [
        (40, {}, (40, 15)),
        (40, {"full_grid": True}, (40, 60)),
        (40, {"corruption_draws": 100}, (40, 3)),
        (40, {"corruption_draws": 9999}, (40, 60)),
        (200, {"corruption_draws": 60}, (60, 1)),
    ],
)
def test_draw_count(count, settings, expected_shape):
    dataset = kit.load_digits(count=count)[0], np.arange(count) % 10
    result = run_check(CHECK, build_digit_model(), dataset, **settings)
    assert result.table["cell"].shape == expected_shape
    assert result.details["corruptions"]["full_grid"] == (expected_shape[1] == 60)


@pytest.mark.parametrize("suite", SUITES)
def test_row_depends_only_on_seed_and_image(suite):
    def compute_confidence(rows, seed=0):
        dataset = IMAGES[rows], LABELS[rows]
        return run_check(CHECK, build_digit_model(), dataset, corruption_suite=suite, seed=seed).table["confidence"]

    subset = np.arange(39, 9, -1)
    expected = compute_confidence(np.arange(40))[subset]
    assert compute_confidence(subset) == pytest.approx(expected, abs=1e-4)
    assert compute_confidence(subset, seed=1) != pytest.approx(expected, abs=1e-4)


def test_report_with_empty_cells_is_valid_json(tmp_path):
    report = tfrobust.check({"model": build_digit_model()}, kit.load_digits(count=2), out=tmp_path, **OPTIONS)
    details = report.models["model"]["corruptions"]
    cells = [cell for kind in details["by_kind"].values() for cell in kind["by_severity"]]
    assert sum(cell["images"] for cell in cells) == 30
    assert json.loads(json.dumps(details, allow_nan=False)) == details
    assert all((cell["accuracy"] is None) == (cell["images"] == 0) for cell in cells)
    assert [preview["kind"] for preview in details["strip"]] == ["clean", *SUITES["digits"]]


def test_mixed_size_images_are_corrupted_once_for_all_models(tmp_path, monkeypatch):
    for index, image in enumerate(kit.load_digits(count=30, dtype=np.uint8)[0]):
        label = index % 10
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).resize((70 + index, 80)).save(tmp_path / str(label) / f"{index}.png")
    corrupted_shapes = []

    def record_and_corrupt(images, *arguments):
        corrupted_shapes.extend(image.shape for image in images)
        return corrupt(images, *arguments)

    monkeypatch.setattr(corrupted_predictions, "corrupt", record_and_corrupt)
    options = OPTIONS | {"corruption_draws": 60, "classes": list("0123456789")}
    report = tfrobust.check({"first": build_digit_model(), "second": build_digit_model(1)}, tmp_path, **options)
    assert sorted(corrupted_shapes) == sorted(2 * [(80, 70 + index, 1) for index in range(30)])
    single_report = tfrobust.check({"second": build_digit_model(1)}, tmp_path, **options)
    assert report.models["second"]["corruptions"] == single_report.models["second"]["corruptions"]


def test_kinds_without_training_augmentation_are_reported_separately():
    dataset = IMAGES, LABELS
    context = build_evaluation_context(build_digit_model(), dataset, full_grid=True)
    table = CHECK.run(context)
    record = types.SimpleNamespace(augmented_kinds=("shift", "contrast", "fog"))
    model = dataclasses.replace(context.model, backend=build_digit_model(training=record))
    details = CHECK.summarize(table, dataclasses.replace(context, model=model)).details["corruptions"]
    other_kinds = sorted(set(SUITES["digits"]) - {"shift", "contrast"})
    expected = run_check(CHECK, build_digit_model(), dataset, full_grid=True, corruption_kinds=other_kinds)
    assert details["augmented_kinds"] == ["contrast", "shift"]
    assert details["other_kinds"]["accuracy"]["value"] == pytest.approx(expected.estimates["corruption_accuracy"].value)


def test_sampled_interval_covers_full_grid_accuracy():
    dataset = kit.load_digits(count=200)
    full_result = run_check(CHECK, build_digit_model(), dataset, full_grid=True)
    results = [run_check(CHECK, build_digit_model(), dataset, corruption_draws=400, seed=seed) for seed in range(20)]
    true_accuracy = full_result.estimates["corruption_accuracy"].value
    estimates = [result.estimates["corruption_accuracy"] for result in results]
    assert sum(estimate.low <= true_accuracy <= estimate.high for estimate in estimates) >= 19
    assert results[0].details["corruptions"]["by_severity"][0]["ece"] is None
    assert full_result.details["corruptions"]["by_severity"][0]["ece"] > 0


@pytest.mark.parametrize(("image_count", "draws_per_image"), [(50, 60), (50, 15), (1000, 2), (1000, 10)])
def test_interval_coverage_with_correlated_draws(image_count, draws_per_image):
    rng = np.random.default_rng(0)
    cell_effects = np.tile(np.linspace(3, -3, 5), 12) + np.repeat(np.linspace(-1, 1, 12), 5)
    cell_accuracies = special.expit(rng.normal(2, 2.5, (100_000, 1)) + cell_effects).mean(axis=0)
    is_covered = {5: [], 60: []}  # By the number of cells: those of one kind, and all.
    for _ in range(1000):
        cells = draw_cells(ImageRandom(rng.integers(2**63, size=image_count, dtype=np.uint64)), 12, draws_per_image)
        is_correct = rng.random(cells.shape) < special.expit(rng.normal(2, 2.5, (image_count, 1)) + cell_effects[cells])
        for cell_count, outcomes in is_covered.items():
            estimate = intervals.estimate_proportion(average_by_image(is_correct, cells < cell_count))
            outcomes.append(estimate.low <= cell_accuracies[:cell_count].mean() <= estimate.high)
    assert min(map(np.mean, is_covered.values())) >= 0.93


def test_model_ties_with_equivalent_model_behind_average_pooling():
    small = build_digit_model()
    images, labels = kit.load_digits(count=100)
    upsampled_weights = small.hidden.reshape(28, 28, -1).repeat(4, axis=0).repeat(4, axis=1).reshape(112 * 112, -1) / 16
    large = NumpyModel(small.weights, small.bias, upsampled_weights, small.offset, (112, 112, 1))
    dataset = images.repeat(4, axis=1).repeat(4, axis=2), labels
    options = OPTIONS | {"checks": ["corruptions", "radius"], "corruption_draws": 300, "radius_images": 40}
    report = tfrobust.check({"small": small, "large": large}, dataset, resize="area", rank_by="radius_l2", **options)
    small_metrics = report.figures("small")
    large_metrics = report.figures("large")
    for key in ("corruption_accuracy", "radius_l2_per_pixel", "radius_linf", "noise_radius_linf", "robust_accuracy"):
        assert small_metrics[key] == pytest.approx(large_metrics[key], rel=0.005)
    assert large_metrics["radius_l2"] == pytest.approx(4 * small_metrics["radius_l2"], rel=0.005)
    assert list(map(set, report.data["ties"])) == [{"small", "large"}]
