"""cnn1 after 10 epochs of `--adversarial=0.3`, on 1,000 MNIST test images at ε = 0.3. Madry et al. report 0.885."""

from collections.abc import Iterator
from typing import Any

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.robustness.robust_accuracy import compare_attacks
from benchmarks.timing import time_call

_EPSILON = 0.3


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the training time, and the robust accuracy under each attack."""
    output_directory = fixtures.work_directory / "adversarial"
    options: dict[str, Any] = {"network": "cnn1", "adversarial": _EPSILON, "epochs": 10}
    seconds, _ = time_call(tfrobust.train, fixtures.mnist, output_directory, overwrite=True, quiet=True, **options)
    yield f"trained in {seconds:.0f} s"
    yield from compare_attacks(output_directory / "model.keras", fixtures.mnist, _EPSILON)
