"""Clean metrics with σ/μ and confidence intervals, against a raw compiled forward pass. Best of 3, with tracing."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import time_call

_BATCH_SIZE = 256


def _run_forward_pass(model: keras.Model, images: np.ndarray) -> np.ndarray:
    forward = tf.function(lambda batch: model(batch), [tf.TensorSpec([None, *images.shape[1:]])], autograph=False)
    return np.concatenate(
        [forward(images[start : start + _BATCH_SIZE]) for start in range(0, len(images), _BATCH_SIZE)]
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields both times for each network."""
    images, labels = fixtures.load_mnist("test")
    for network in ("table1", "cnn2", "mlp"):
        model = keras.models.load_model(fixtures.get_mnist_model(network))
        check_times = []
        pass_times = []
        for _ in range(3):
            check_times.append(time_call(tfrobust.check, model, (images, labels), checks=["coverage"], quiet=True)[0])
            pass_times.append(time_call(_run_forward_pass, model, images)[0])
        seconds = min(check_times)
        pass_seconds = min(pass_times)
        yield f"{network}: {seconds:.2f} s against {pass_seconds:.2f} s, {seconds / pass_seconds:.2f}× its time"
