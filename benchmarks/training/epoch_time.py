"""An epoch of table1 on 4,800 images, against `model.fit` at equal precision and batch size. Best of 4 epochs."""

import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import OBJECTIVES
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.trainer.distribution import detect_fastest_precision
from tfrobust.training.trainer.fitting import make_loss

_TRAINING_IMAGE_COUNT = 4800
_VALIDATION_IMAGE_COUNT = 5
_EPOCH_COUNT = 5


class _EpochTimer(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self._durations: list[float] = []

    @property
    def min_seconds(self) -> float:
        """The duration of the fastest epoch, excluding the first, which traces the model."""
        return min(self._durations[1:])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._durations.append(time.perf_counter() - self._start_time)


def _time_tfrobust_epoch(images: np.ndarray, labels: np.ndarray, **options: Any) -> float:
    timer = _EpochTimer()
    image_count = _TRAINING_IMAGE_COUNT + _VALIDATION_IMAGE_COUNT
    options |= {"network": "table1", "epochs": _EPOCH_COUNT, "validation_fraction": 0.001}
    tfrobust.train((images[:image_count], labels[:image_count]), callbacks=[timer], quiet=True, **options)
    return timer.min_seconds


def _time_keras_epoch(images: np.ndarray, labels: np.ndarray, head: str) -> float:
    timer = _EpochTimer()
    config = TrainConfig(network="table1", head=head)
    model = build_network(config, head, images.shape[1:], 10, _TRAINING_IMAGE_COUNT)
    for layer in model.layers[1:]:
        layer.dtype_policy = detect_fastest_precision()
    model.compile("adam", make_loss(config))
    images = images[:_TRAINING_IMAGE_COUNT]
    model.fit(images, labels[: len(images)], config.batch_size, _EPOCH_COUNT, verbose=0, callbacks=[timer])
    return timer.min_seconds


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the epoch time of each head and of each variational layer family."""
    images, labels = fixtures.load_mnist("train")
    seconds_by_head = {}
    for head in OBJECTIVES:
        seconds = _time_tfrobust_epoch(images, labels, head=head)
        keras_seconds = _time_keras_epoch(images, labels, head)
        seconds_by_head[head] = seconds
        yield f"{head}: {seconds:.2f} s against {keras_seconds:.2f} s, {seconds / keras_seconds:.2f}× its time"
    for family in ("sparse_vd", "flipout"):
        seconds = _time_tfrobust_epoch(images, labels, layers=family)
        yield f"{family}: {seconds:.2f} s, {seconds / seconds_by_head['softmax']:.2f}× an epoch with plain layers"
