"""An optimized evaluation without `check`: python -m benchmarks.baselines.check_script DATA.npz RESULTS.json MODEL...

It compiles each model, generates as many corrupted images as `check` does and reuses them for all models, and attacks
as many images. RESULTS.json initially contains the tuned Foolbox configurations, and is overwritten with the metrics.
It uses tfrobust's corruptions, so that both measure the same quantity. It renders no report, and computes no
confidence intervals, rotation metrics, temperature or noise radius.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from scipy import special
from sklearn import metrics

from benchmarks.baselines.foolbox_attacks import AttackConfig, FoolboxAttacker
from tfrobust.corruptions import SEVERITY_COUNT, SUITES, corrupt
from tfrobust.stats.image_random import ImageRandom

_BATCH_SIZE = 250
_ATTACKED_IMAGE_COUNT = 256
_CALIBRATION_BIN_COUNT = 15


def _apply_in_batches(function: Callable[[np.ndarray], list[tf.Tensor]], images: np.ndarray) -> list[np.ndarray]:
    batch_outputs = [function(images[start : start + _BATCH_SIZE]) for start in range(0, len(images), _BATCH_SIZE)]
    return [np.concatenate(output) for output in zip(*batch_outputs, strict=True)]


def _corrupt_images(images: np.ndarray) -> np.ndarray:
    """Applies one random pair of corruption and severity to each of `images`."""
    corruptions = [(kind, severity) for kind in SUITES["digits"] for severity in range(1, SEVERITY_COUNT + 1)]
    index_groups = np.array_split(np.random.default_rng(1).permutation(len(images)), len(corruptions))
    corrupted_images = np.empty_like(images)
    for (kind, severity), indices in zip(corruptions, index_groups, strict=True):
        pixels = corrupt(images[indices], "digits", kind, severity, ImageRandom(indices.astype(np.uint64)))
        corrupted_images[indices] = pixels / np.float32(255)
    return corrupted_images


def _compute_metrics(
    model: keras.Model, images: np.ndarray, corrupted_images: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    feature_model = keras.Model(model.input, [model.output, model.layers[-2].output])

    @tf.function(input_signature=[tf.TensorSpec([None, *images.shape[1:]])], autograph=False)
    def compute_logits_and_coverage(batch: tf.Tensor) -> list[tf.Tensor]:
        logits, features = feature_model(batch, training=False)
        return [logits, tf.reduce_mean(tf.cast(features > 0, tf.float32), axis=1)]

    logits, coverage = _apply_in_batches(compute_logits_and_coverage, images)
    corrupted_logits, _ = _apply_in_batches(compute_logits_and_coverage, corrupted_images)
    probabilities = special.softmax(logits.astype(float), axis=1)
    y_pred = probabilities.argmax(axis=1)
    confidences = probabilities.max(axis=1)
    bin_errors = np.bincount(
        np.ceil(confidences * _CALIBRATION_BIN_COUNT).astype(int), (y_pred == labels) - confidences
    )
    return {
        "accuracy": metrics.accuracy_score(labels, y_pred),
        "macro_f1": metrics.f1_score(labels, y_pred, average="macro"),
        "nll": metrics.log_loss(labels, probabilities),
        "ece": float(np.abs(bin_errors).sum() / len(labels)),
        "coverage_cv": float(coverage.std() / coverage.mean()),
        "corruption_accuracy": metrics.accuracy_score(labels, corrupted_logits.argmax(axis=1)),
    }


def main(data_path: str, results_path: str, *model_paths: str) -> None:
    """Evaluates `model_paths` on `data_path` with the attacks in `results_path`, and writes the metrics there."""
    attack_configs = [AttackConfig(**fields) for fields in json.loads(Path(results_path).read_text())]
    with np.load(data_path) as archive:
        images = archive["x"] / np.float32(255)
        labels = archive["y"]
    corrupted_images = _corrupt_images(images)
    attacked_images = images[np.random.default_rng(2).permutation(len(images))[:_ATTACKED_IMAGE_COUNT]]
    results = []
    for model in map(keras.models.load_model, model_paths):
        attacker = FoolboxAttacker(model)
        median_radii = {
            f"radius_{config.norm}": float(np.median(attacker.compute_radii(config, attacked_images)))
            for config in attack_configs
        }
        results.append(_compute_metrics(model, images, corrupted_images, labels) | median_radii)
    Path(results_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
