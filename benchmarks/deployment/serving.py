"""The latency of an export's `serving_default`, against the faster of `model.export` and a `tf.function`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures, LabeledImages
from benchmarks.timing import time_call

_MIN_TOTAL_SECONDS = 12
_MIN_ROUND_COUNT = 4
_CALLS_PER_ROUND = 5


def _measure_median_latencies(functions: list[Callable[[], Any]]) -> np.ndarray:
    """Returns the median seconds of each of `functions`, excluding a first warmup round.

    The functions alternate after several calls, so that each has warm caches and all get the same system noise.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_ROUND_COUNT or _CALLS_PER_ROUND * np.sum(rounds[1:]) < _MIN_TOTAL_SECONDS:
        rounds.append(
            [float(np.median([time_call(function)[0] for _ in range(_CALLS_PER_ROUND)])) for function in functions]
        )
    return np.median(rounds[1:], axis=0)


def _compare_latencies(name: str, model_path: Path, export_directory: Path, max_pixel_value: float) -> Iterator[str]:
    model = keras.models.load_model(model_path, compile=False)
    keras_export_directory = export_directory.with_name("keras_export")
    model.export(keras_export_directory, verbose=False)
    export = tf.saved_model.load(str(export_directory))
    keras_export = tf.saved_model.load(str(keras_export_directory))
    serve = export.signatures["serving_default"]
    serve_keras = keras_export.signatures["serving_default"]
    image_shape = serve.structured_input_signature[1]["images"].shape[1:]
    [keras_input_name] = serve_keras.structured_input_signature[1]
    compiled_model = tf.function(lambda images: model(images), [tf.TensorSpec([None, *image_shape])], autograph=False)
    for batch_size in (1, 32):
        images = tf.random.stateless_uniform([batch_size, *image_shape], (0, 0))
        # Signatures get keyword arguments: for a positional one, TensorFlow first formats an error message.
        functions: list[Callable[[], Any]] = [
            partial(serve, images=images),
            partial(serve_keras, **{keras_input_name: images * max_pixel_value}),
            partial(compiled_model, images * max_pixel_value),
        ]
        export_ms, keras_export_ms, function_ms = 1e3 * _measure_median_latencies(functions)
        yield (
            f"{name}, batch {batch_size}: {export_ms:.2f} ms against {keras_export_ms:.2f} and {function_ms:.2f} ms, "
            f"{export_ms / min(keras_export_ms, function_ms):.2f}× the faster"
        )


def _make_photo_splits(fixtures: BenchmarkFixtures) -> tuple[LabeledImages, LabeledImages]:
    """Returns 10 shifted copies of 100 photos as a training split, from which centroids are fitted, and the photos."""
    images, labels = tfrobust.load_data(fixtures.photos, "test")
    images = np.rint(tf.image.resize(images[:100], (224, 224)).numpy() * 255).astype(np.uint8)
    labels = labels[:100]
    shifted_images = np.concatenate([np.roll(images, shift, axis=2) for shift in range(1, 11)])
    return (shifted_images, np.tile(labels, 10)), (images, labels)


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the latencies for each model and batch size."""
    directory = fixtures.work_directory / "served"
    model_path = fixtures.get_mnist_model()
    tfrobust.export(model_path, fixtures.mnist, directory, limit=2000, max_error=0.05, overwrite=True, quiet=True)
    yield from _compare_latencies("table1", model_path, directory, 1)
    if fixtures.photo_model:
        model_path = Path(fixtures.photo_model)
        splits = _make_photo_splits(fixtures)
        record = tfrobust.export(
            model_path, splits, directory, input_range=fixtures.photo_range, max_error=0.4, overwrite=True, quiet=True
        )
        assert record.max_distance is not None, "The latency must include the distance test."
        yield from _compare_latencies(model_path.stem, model_path, directory, 255)
