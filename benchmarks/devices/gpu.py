"""The first GPU against the CPU and against `model.fit`: equal metrics, a default check on 2 cores, and epoch times.

Without a GPU, both sides run on the CPU.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import keras
import numpy as np

import tfrobust
from benchmarks.fixtures import PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures, LabeledImages
from benchmarks.timing import time_call
from tfrobust.backends.tensorflow.device import get_device_name
from tfrobust.backends.tensorflow.private_api import list_layers
from tfrobust.config.train import TrainConfig
from tfrobust.evaluation.catalog import get_check_name
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.trainer.distribution import detect_fastest_precision

_CORE_COUNT = 2  # As in Colab.
_EPOCH_COUNT = 3
_BATCH_SIZE = 48
_MAX_DIGIT_COUNT = 24_000
_MAX_PHOTO_COUNT = 1000
_VALIDATION_FRACTION = 0.001
_STARTUP_CODE = """
import sys, keras, numpy
model = keras.models.load_model(sys.argv[1])
model(numpy.zeros((1, 224, 224, 3), "float32"))
"""


@contextlib.contextmanager
def _limit_cores() -> Iterator[None]:
    """Restricts the processes that are started within the context to `_CORE_COUNT` cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:_CORE_COUNT])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _run_default_check(fixtures: BenchmarkFixtures) -> tuple[float, Mapping[str, Any]]:
    """Returns the seconds of a default check as a process, and the model's entry in its report."""
    flags = [f"--dataset={fixtures.photos}", f"--input_range={fixtures.photo_range}"]
    usage = fixtures.measure_check(fixtures.photo_model, *flags)
    [result] = tfrobust.Report.load(fixtures.report_directory).models.values()
    return usage.seconds, result


def _compare_metrics(metrics: Mapping[str, Any], cpu_metrics: Mapping[str, Any]) -> Iterator[str]:
    clean_keys = [key for key in cpu_metrics if get_check_name(key) == "clean"]
    differences = {key: abs(metrics[key]["value"] - cpu_metrics[key]["value"]) for key in clean_keys}
    worst_key = max(differences, key=differences.__getitem__)
    yield f"Clean metrics differ from the CPU's by at most {differences[worst_key]:.1e}, in {worst_key} (target: 1e-4)"
    other_keys = [key for key in cpu_metrics if get_check_name(key) not in ("clean", "cost")]
    outliers = [
        f"{key} is {metrics[key]['value']:.5g}, against {cpu_metrics[key]['value']:.5g}"
        for key in other_keys
        if not cpu_metrics[key]["low"] - 1e-4 <= metrics[key]["value"] <= cpu_metrics[key]["high"] + 1e-4
    ]
    summary = f"{len(other_keys) - len(outliers)} of {len(other_keys)} other metrics lie within the CPU's intervals"
    yield "; ".join([f"{summary} (target: all)", *outliers])


def _compare_checks(fixtures: BenchmarkFixtures) -> Iterator[str]:
    with _limit_cores():
        command = [sys.executable, "-c", _STARTUP_CODE, str(fixtures.photo_model)]
        # The first process also fills the caches of the file system and of CUDA's compiler.
        startup_seconds = min(time_call(subprocess.run, command, check=True, capture_output=True)[0] for _ in range(2))
        seconds, result = _run_default_check(fixtures)
    yield (
        f"A default check on {_CORE_COUNT} cores takes {seconds:.1f} s, {seconds - startup_seconds:.1f} s beyond the "
        f"{startup_seconds:.1f} s that Keras needs to start and classify one image (target: 20 s for ResNet-18)"
    )
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="-1"):
        cpu_seconds, cpu_result = _run_default_check(fixtures)
    yield f"Without the GPU, on {len(os.sched_getaffinity(0))} cores, it takes {cpu_seconds:.1f} s"
    yield from _compare_metrics(result["metrics"], cpu_result["metrics"])


def _time_epoch(fit: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Returns the seconds of the fastest epoch of `fit` after the first, which compiles the model."""
    end_times = []
    timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: end_times.append(time.perf_counter()))
    fit(*arguments, batch_size=_BATCH_SIZE, epochs=_EPOCH_COUNT, callbacks=[timer], **options)
    return float(np.diff(end_times).min())


def _compare_epochs(
    name: str, keras_model: keras.Model, dataset: LabeledImages, pixel_scale: int, **options: Any
) -> str:
    """Times `train` with `options`, and `model.fit` without augmentation, on `dataset` in [0, 1]."""
    precision = detect_fastest_precision()
    options |= {"precision": precision, "validation_fraction": _VALIDATION_FRACTION, "quiet": True}
    seconds = _time_epoch(tfrobust.train, dataset, **options)
    for layer in list_layers(keras_model):
        layer.dtype_policy = precision
    keras_model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    keras_seconds = _time_epoch(keras_model.fit, dataset[0] * pixel_scale, dataset[1], verbose=0)
    return (
        f"An epoch of {name} on {len(dataset[1]):,} images in {precision} takes {seconds:.2f} s, against "
        f"{keras_seconds:.2f} s for model.fit: {seconds / keras_seconds:.2f}× its time (target: 1×)"
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the device's name, and each measurement with its target."""
    if not fixtures.photos or not fixtures.photo_model:
        yield PHOTOS_REQUIRED_MESSAGE
        return
    yield f"Device: {get_device_name()}"
    yield from _compare_checks(fixtures)
    images, labels = (array[:_MAX_DIGIT_COUNT] for array in fixtures.load_mnist("train"))
    model = build_network(TrainConfig(network="table1"), "softmax", images.shape[1:], 10, len(images))
    yield _compare_epochs("table1", model, (images, labels), 1, network="table1", optimizer="adam")
    options = {"model": fixtures.photo_model, "input_range": fixtures.photo_range, "optimizer": "adam"}
    model = keras.models.load_model(fixtures.photo_model)
    photos = fixtures.load_photos(_MAX_PHOTO_COUNT)
    yield _compare_epochs("--photo_model with --augment=robust", model, photos, 255, augment="robust", **options)
