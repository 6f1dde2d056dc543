"""The overhead of a default `CoverageProbe` in `model.fit` on the MNIST training split."""

from collections.abc import Iterator
from typing import Any

import keras

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import time_call
from tfrobust.config.train import TrainConfig
from tfrobust.training.model_building.networks import build_network


class _TimedProbe(tfrobust.CoverageProbe):
    seconds = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self.seconds += time_call(super().on_train_begin, logs)[0]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds += time_call(super().on_epoch_end, epoch, logs)[0]


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the probe's time for each network, relative to the training time without it."""
    images, labels = fixtures.load_mnist("train")
    probe_dataset = fixtures.load_mnist("test")
    for network, epoch_count in (("table1", 1), ("cnn1", 4), ("mlp", 4)):
        model = build_network(TrainConfig(network=network), "softmax", images.shape[1:], 10, len(images))
        probe = _TimedProbe(probe_dataset)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        total_seconds, _ = time_call(model.fit, images, labels, epochs=epoch_count, verbose=0, callbacks=[probe])
        training_seconds = total_seconds - probe.seconds
        yield (
            f"{network}, {epoch_count} epoch(s): {probe.seconds:.2f} s in addition to {training_seconds:.1f} s, "
            f"{probe.seconds / training_seconds:.1%}"
        )
