"""The alarm rates of `monitor` on batches of 500 new or corrupted CIFAR-10 images. Nothing is timed."""

import dataclasses
from collections.abc import Iterator

import numpy as np

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.backends.served_model import ServedModel, open_export
from tfrobust.config.monitor import MonitorConfig
from tfrobust.corruptions import SEVERITY_COUNT, SUITES, corrupt
from tfrobust.data.loading import open_source
from tfrobust.monitoring.decisions import Decisions, compute_decisions
from tfrobust.monitoring.drift import run_drift_tests
from tfrobust.stats.image_random import ImageRandom

_BATCH_SIZE = 500
_CLEAN_BATCH_COUNT = 200
_CORRUPTED_IMAGE_COUNT = 1000
_CALIBRATION_SIZES = (5000, 1000)
_LARGE_ACCURACY_DROP = 0.05
# Each scenario of corrupted images, with its minimum drop in accuracy.
_CORRUPTION_SCENARIOS = {
    "accuracy drop of 5 points or more": _LARGE_ACCURACY_DROP,
    "accuracy drop of 2 to 5 points": 0.02,
    "accuracy drop under 2 points": -np.inf,
}
_SCENARIOS = ("clean batches", "all clean images", "1% noise images", *_CORRUPTION_SCENARIOS)


def _compute_decisions(model: ServedModel, images: np.ndarray) -> Decisions:
    return compute_decisions(model, open_source(images).read("unknown"), quiet=True)


def _has_drift(model: ServedModel, decisions: Decisions, indices: np.ndarray) -> bool:
    """Returns whether any drift test raises an alarm on the rows `indices` of `decisions`."""
    columns = {
        key: getattr(decisions, key)[indices] for key in ("ids", "predicted", "confidence", "distance", "reason")
    }
    tests = run_drift_tests(model.record, dataclasses.replace(decisions, **columns), MonitorConfig.tolerance)
    return any(test.shifted for test in tests.values())


def _format_alarm_rate(alarms: list[bool]) -> str:
    return f"{sum(alarms)} of {len(alarms)} ({np.mean(alarms):.1%})" if alarms else "0 of 0"


def _export_models(
    fixtures: BenchmarkFixtures, images: np.ndarray, labels: np.ndarray
) -> list[tuple[int, ServedModel]]:
    """Exports each CIFAR-10 model with each of `_CALIBRATION_SIZES`, and returns the pairs of size and export."""
    exports = []
    for size in _CALIBRATION_SIZES:
        for index, model_path in enumerate(fixtures.cifar_models):
            directory = fixtures.work_directory / f"monitored_{size}_{index}"
            tfrobust.export(
                model_path,
                (images[:size], labels[:size]),
                directory,
                input_range=(0, 1),
                max_error=0.2,
                allow_weak_classes=True,
                overwrite=True,
                quiet=True,
            )
            exports.append((size, open_export(directory)))
    return exports


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the alarm rate for each calibration size and scenario."""
    rng = np.random.default_rng(0)
    images, labels = tfrobust.load_data(fixtures.cifar)
    calibration_indices, test_indices = np.split(rng.permutation(len(images)), [max(_CALIBRATION_SIZES)])
    subset_indices = test_indices[:_CORRUPTED_IMAGE_COUNT]
    exports = _export_models(fixtures, images[calibration_indices], labels[calibration_indices])

    alarms: dict[tuple[int, str], list[bool]] = {(size, name): [] for size in _CALIBRATION_SIZES for name in _SCENARIOS}
    contaminated_images = images[test_indices]
    contaminated_images[::100] = rng.random(contaminated_images[::100].shape)
    all_rows = np.arange(len(test_indices))
    subset_accuracies = []
    test_accuracies = []
    for size, model in exports:
        decisions = _compute_decisions(model, images[test_indices])
        is_correct = decisions.predicted == labels[test_indices]
        subset_accuracies.append(is_correct[:_CORRUPTED_IMAGE_COUNT].mean())
        test_accuracies.append(is_correct.mean())
        batches = (rng.choice(all_rows, _BATCH_SIZE, replace=False) for _ in range(_CLEAN_BATCH_COUNT))
        alarms[size, "clean batches"] += [_has_drift(model, decisions, rows) for rows in batches]
        alarms[size, "all clean images"].append(_has_drift(model, decisions, all_rows))
        decisions = _compute_decisions(model, contaminated_images)
        alarms[size, "1% noise images"].append(_has_drift(model, decisions, all_rows))

    missed_corruptions = []
    subset_batches = np.arange(_CORRUPTED_IMAGE_COUNT).reshape(-1, _BATCH_SIZE)
    for kind in SUITES["common"]:
        for severity in range(1, SEVERITY_COUNT + 1):
            image_random = ImageRandom(subset_indices.astype(np.uint64))
            corrupted_images = corrupt(images[subset_indices], "common", kind, severity, image_random)
            for (size, model), clean_accuracy in zip(exports, subset_accuracies, strict=True):
                decisions = _compute_decisions(model, corrupted_images)
                accuracy_drop = clean_accuracy - np.mean(decisions.predicted == labels[subset_indices])
                batch_alarms = [_has_drift(model, decisions, rows) for rows in subset_batches]
                scenario = next(name for name, min_drop in _CORRUPTION_SCENARIOS.items() if accuracy_drop >= min_drop)
                alarms[size, scenario] += batch_alarms
                if accuracy_drop >= _LARGE_ACCURACY_DROP and not all(batch_alarms):
                    missed_corruptions.append((accuracy_drop, f"{kind} {severity}"))

    if fixtures.cifar_corrupted:
        cifar_c = dict(np.load(fixtures.cifar_corrupted))
        for (size, model), clean_accuracy in zip(exports, test_accuracies, strict=True):
            decisions = _compute_decisions(model, cifar_c["x"])
            for kind in np.unique(cifar_c["kind"]):
                rows = np.flatnonzero(cifar_c["kind"] == kind)
                if clean_accuracy - np.mean(decisions.predicted[rows] == cifar_c["y"][rows]) >= _LARGE_ACCURACY_DROP:
                    key = (size, "CIFAR-10-C corruptions with an accuracy drop of 5 points or more")
                    alarms.setdefault(key, []).append(_has_drift(model, decisions, rows[:_BATCH_SIZE]))

    accuracies = ", ".join(f"{accuracy:.3f}" for accuracy in subset_accuracies[: len(fixtures.cifar_models)])
    yield f"accuracies on {_CORRUPTED_IMAGE_COUNT:,} clean images: {accuracies}"
    for (size, scenario), scenario_alarms in alarms.items():
        yield f"export calibrated on {size:,}; {scenario}: alarms on {_format_alarm_rate(scenario_alarms)}"
    if missed_corruptions:
        accuracy_drop, corruption = max(missed_corruptions)
        yield f"largest accuracy drop without an alarm in some batch: {corruption}, {100 * accuracy_drop:.1f} points"
