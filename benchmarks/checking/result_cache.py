"""A default `tfrobust.check` with an empty output directory, and the same call again with its cached results."""

import shutil
from collections.abc import Iterator
from typing import Any

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import time_call


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the uncached and the cached time of each workload."""
    output_directory = fixtures.work_directory / "rerun"

    def time_two_checks(**options: Any) -> list[float]:
        shutil.rmtree(output_directory, ignore_errors=True)
        return [time_call(tfrobust.check, out=output_directory, quiet=True, **options)[0] for _ in range(2)]

    workloads: dict[str, dict[str, Any]] = {
        f"{network}, 10,000 digits": {"models": fixtures.get_mnist_model(network), "dataset": fixtures.mnist_test_file}
        for network in ("mlp", "cnn2")
    }
    workloads["a CIFAR-10 model, 10,000 files"] = {
        "models": fixtures.cifar_models[0],
        "dataset": fixtures.cifar,
        "input_range": "0:1",
    }
    if fixtures.photos:
        workloads["the photo model, 100 photos"] = {
            "models": fixtures.photo_model,
            "dataset": fixtures.photos,
            "input_range": fixtures.photo_range,
            "limit": 100,
        }
    # Excludes imports from timing.
    time_two_checks(models=fixtures.get_mnist_model("mlp"), dataset=fixtures.mnist_test_file, limit=100)
    for name, options in workloads.items():
        seconds, cached_seconds = time_two_checks(**options)
        yield f"{name}: {seconds:.2f} s, then {cached_seconds:.2f} s, {seconds / cached_seconds:.1f}× as fast"
