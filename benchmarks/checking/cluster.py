"""The overhead of Dask: a default check in this process, and through a local scheduler with one worker."""

from collections.abc import Iterator
from typing import Any

import distributed

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import time_call


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the time of each workload without and with Dask."""
    workloads: dict[str, dict[str, Any]] = {
        "table1, 10,000 digits": {"models": fixtures.get_mnist_model(), "dataset": fixtures.mnist_test_file}
    }
    if fixtures.photos:
        workloads["the photo model, 200 photos"] = {
            "models": fixtures.photo_model,
            "dataset": fixtures.photos,
            "input_range": fixtures.photo_range,
            "limit": 200,
            "corruption_draws": 1000,
            "radius_images": 32,
        }
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=None
    ) as cluster:
        for scheduler in (None, cluster.scheduler_address):  # Excludes imports from timing, in both processes.
            model = fixtures.get_mnist_model("mlp")
            tfrobust.check(model, fixtures.mnist_test_file, limit=100, scheduler=scheduler, quiet=True)
        for name, options in workloads.items():
            local_seconds, _ = time_call(tfrobust.check, quiet=True, **options)
            dask_seconds, _ = time_call(tfrobust.check, scheduler=cluster.scheduler_address, quiet=True, **options)
            yield (
                f"{name}: {local_seconds:.1f} s in process, {dask_seconds:.1f} s through Dask, "
                f"{dask_seconds / local_seconds - 1:+.0%}"
            )
