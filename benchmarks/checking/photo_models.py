"""A default check of photo models as a process, relative to one raw forward pass over the same photos."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfrobust
from benchmarks.fixtures import PHOTO_GEOMETRY, PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures
from benchmarks.models.imagenet import ARCHITECTURES
from benchmarks.timing import time_call
from tfrobust.data.loading import open_source

_BATCH_SIZES = (8, 16, 32)


def _time_forward_pass(model: keras.Model, images: np.ndarray) -> float:
    """Returns the seconds of one traced pass of `model` over the decoded `images`, at the fastest of `_BATCH_SIZES`."""
    forward = tf.function(
        lambda batch: model(batch, training=False), [tf.TensorSpec([None, *images.shape[1:]])], autograph=False
    )

    def run_batches(inputs: np.ndarray, batch_size: int) -> None:
        for start in range(0, len(inputs), batch_size):
            forward(inputs[start : start + batch_size]).numpy()

    def time_batch_size(batch_size: int) -> float:
        return min(time_call(run_batches, images[:64], batch_size)[0] for _ in range(2))

    return time_call(run_batches, images, min(_BATCH_SIZES, key=time_batch_size))[0]


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the resource usage and the confidence interval widths for each photo model."""
    if not fixtures.photos or not fixtures.photo_model:
        yield PHOTOS_REQUIRED_MESSAGE
        return
    images = open_source(fixtures.photos).read("test").with_geometry(PHOTO_GEOMETRY).read() * 255
    for path in (Path(fixtures.photo_model), *map(fixtures.get_imagenet_model, ARCHITECTURES)):
        pass_seconds = _time_forward_pass(keras.models.load_model(path), images)
        usage = fixtures.measure_check(path, f"--dataset={fixtures.photos}", f"--input_range={fixtures.photo_range}")
        [result] = tfrobust.Report.load(fixtures.report_directory).models.values()
        accuracy = result["metrics"]["corruption_accuracy"]
        radius = result["metrics"]["radius_l2"]
        yield (
            f"{path.stem}, {len(images):,} photos: {usage}, {usage.seconds / pass_seconds:.1f} passes of "
            f"{pass_seconds:.1f} s; the corruption confidence interval is {accuracy['high'] - accuracy['low']:.3f} "
            f"wide, and the radius interval's bounds differ by {radius['high'] / radius['low']:.2f}×, "
            f"from {result['radius']['images']} searches and {result['radius']['margin_images']} margins"
        )
