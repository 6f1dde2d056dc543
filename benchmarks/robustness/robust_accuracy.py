"""`robust_accuracy` against ART's AutoPGD and a long targeted attack, on 1,000 random test images.

The models are small CNNs, trained in plain Keras normally, against FGSM and against PGD. Times are CPU seconds.
tfrobust's include tracing, the clean pass, both radii and the noise radii; the reference attacks' exclude tracing.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from art.attacks.evasion import AutoProjectedGradientDescent
from art.estimators.classification import TensorFlowV2Classifier

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.robustness.radius import sample_test_images

_IMAGE_COUNT = 1000
_MAX_TRAINING_IMAGE_COUNT = 55_000  # The attack was tuned on MNIST's last training images.
_EPOCH_COUNT = 2
_BATCH_SIZE = 100
_TRAINING_STEP_COUNTS = {"ordinary": 0, "FGSM": 1, "PGD": 5}
_AUTO_PGD_STEP_COUNT = 100
# 9 targets × 3 restarts × 50 steps are 1,350 gradients for each robust image.
_TARGETED_RESTART_COUNT = 3
_TARGETED_STEP_COUNT = 50

# Maps a model, images, labels and ε to whether each image is robust, and the total number of gradients.
ReferenceAttack = Callable[[Callable[..., tf.Tensor], np.ndarray, np.ndarray, float], tuple[np.ndarray, int]]


def train_model(images: np.ndarray, labels: np.ndarray, epsilon: float, step_count: int, seed: int) -> keras.Model:
    """Trains a CNN against `step_count` signed steps from a uniform start. One step is FGSM as in Wong et al. 2020."""
    keras.utils.set_random_seed(seed)
    convolutions = [keras.layers.Conv2D(filters, 4, 2, activation="relu") for filters in (16, 32)]
    classifier = [keras.layers.Flatten(), keras.layers.Dense(100, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input(images.shape[1:]), *convolutions, *classifier])
    epochs = [np.random.permutation(min(len(images), _MAX_TRAINING_IMAGE_COUNT)) for _ in range(_EPOCH_COUNT)]
    batches = np.concatenate(epochs).reshape(-1, _BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(4e-3, len(batches)))
    compute_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function(autograph=False)
    def train_step(batch: tf.Tensor, batch_labels: tf.Tensor, bound: tf.Tensor) -> None:
        low = tf.maximum(batch - bound, 0)
        high = tf.minimum(batch + bound, 1)
        if step_count:
            batch = tf.clip_by_value(batch + bound * tf.random.uniform(batch.shape, -1, 1), low, high)
        for step_size in np.linspace(1.25, 0.2, step_count).tolist():
            [gradient] = tf.gradients(compute_loss(batch_labels, model(batch)), batch)
            batch = tf.stop_gradient(tf.clip_by_value(batch + step_size * bound * tf.sign(gradient), low, high))
        with tf.GradientTape() as tape:
            loss = compute_loss(batch_labels, model(batch))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for index, rows in enumerate(batches):
        train_step(images[rows], labels[rows], tf.constant(epsilon * min(1.0, 3 * index / len(batches))))
    return model


def attack_with_auto_pgd(
    model: Callable[..., tf.Tensor], images: np.ndarray, labels: np.ndarray, epsilon: float
) -> tuple[np.ndarray, int]:
    """Runs ART's AutoPGD with both of its losses, as in AutoAttack. The second attacks the survivors of the first."""
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    classifier = TensorFlowV2Classifier(lambda x, training: model(x), 10, images.shape[1:], loss, clip_values=(0, 1))
    is_robust = classifier.predict(images).argmax(axis=1) == labels
    gradient_count = 0
    np.random.seed(0)
    for loss_type in ("cross_entropy", "difference_logits_ratio"):
        if not len(rows := np.flatnonzero(is_robust)):
            break
        attack = AutoProjectedGradientDescent(
            classifier, np.inf, epsilon, 2 * epsilon, _AUTO_PGD_STEP_COUNT, False, 1, 250, loss_type, verbose=False
        )
        perturbed = attack.generate(images[rows], np.eye(10, dtype=np.float32)[labels[rows]])
        assert np.abs(perturbed - images[rows]).max() <= epsilon + 1e-5
        is_robust[rows] = classifier.predict(perturbed).argmax(axis=1) == labels[rows]
        gradient_count += _AUTO_PGD_STEP_COUNT * len(rows)
    return is_robust, gradient_count


def attack_every_target(
    model: Callable[..., tf.Tensor], images: np.ndarray, labels: np.ndarray, epsilon: float
) -> tuple[np.ndarray, int]:
    """Runs targeted PGD with momentum from random vertices of the ε-ball, with a step that decays from 2ε."""
    scores = model(images).numpy()
    is_robust = scores.argmax(axis=1) == labels
    gradient_count = 0
    generator = np.random.default_rng(0)

    @tf.function(reduce_retracing=True)
    def run_restart(clean: tf.Tensor, start: tf.Tensor, classes: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        low = tf.maximum(clean - epsilon, 0)
        high = tf.minimum(clean + epsilon, 1)
        perturbed = tf.clip_by_value(start, low, high)
        momentum = tf.zeros_like(clean)
        is_correct = tf.ones_like(classes, tf.bool)
        for step_size in epsilon * (1 + tf.cos(tf.linspace(0.0, np.pi, _TARGETED_STEP_COUNT))):
            logits = model(perturbed)
            is_correct &= tf.argmax(logits, axis=1) == classes
            [gradient] = tf.gradients(logits, perturbed, tf.one_hot(targets, 10) - tf.one_hot(classes, 10))
            momentum = 0.5 * momentum + tf.math.l2_normalize(gradient, axis=[1, 2, 3])
            perturbed = tf.clip_by_value(perturbed + step_size * tf.sign(momentum), low, high)
        return is_correct

    for targets in np.tile(np.argsort(-scores, axis=1).T[1:], (_TARGETED_RESTART_COUNT, 1)):
        if not len(rows := np.flatnonzero(is_robust)):
            break
        start = images[rows] + generator.choice(np.array([-1, 1], np.float32), images[rows].shape)
        is_robust[rows] = run_restart(images[rows], start, labels[rows].astype(np.int64), targets[rows]).numpy()
        gradient_count += _TARGETED_STEP_COUNT * len(rows)
    return is_robust, gradient_count


def compare_attacks(path: Path, dataset: str, epsilon: float) -> Iterator[str]:
    """Yields a line for `tfrobust.check` and for each reference attack, on the model at `path`."""
    images, labels = sample_test_images(dataset, _IMAGE_COUNT)
    model = keras.models.load_model(path)

    def format_result(name: str, accuracy: float, gradient_count: int, start_time: float) -> str:
        seconds = time.process_time() - start_time
        return f"  {name}: {accuracy:.1%}, {gradient_count / len(images):,.0f} gradients per image, {seconds:.1f} s"

    start_time = time.process_time()
    options: dict[str, Any] = {
        "checks": "radius",
        "epsilon": epsilon,
        "radius_images": len(images),
        "input_range": (0, 1),
    }
    report = tfrobust.check({"model": model}, (images, labels), trust_inputs=True, quiet=True, **options)
    metrics = report.figures("model")
    gradient_count = report.models["model"]["radius"]["gradients"]
    yield format_result("tfrobust", metrics["robust_accuracy"], gradient_count, start_time)
    yield f"  clean accuracy: {metrics['accuracy']:.1%}"

    compiled = tf.function(model, [tf.TensorSpec([None, *images.shape[1:]])], autograph=False)
    compiled(images[:1])
    attacks: dict[str, ReferenceAttack] = {"AutoPGD": attack_with_auto_pgd, "targeted PGD": attack_every_target}
    for name, attack in attacks.items():
        start_time = time.process_time()
        is_robust, gradient_count = attack(compiled, images, labels, epsilon)
        yield format_result(name, is_robust.mean(), gradient_count, start_time)


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the comparison of the attacks for each dataset and training method."""
    # Ordinary models are attacked at a smaller ε, at which their robust accuracy is not 0.
    datasets = [("MNIST", fixtures.mnist, 0.3, 0.1), ("CIFAR-10", fixtures.cifar, 8 / 255, 2 / 255)]
    for name, dataset, training_epsilon, ordinary_epsilon in datasets:
        for method, step_count in _TRAINING_STEP_COUNTS.items():
            if not (path := fixtures.work_directory / f"robust_accuracy_{name}_{method}.keras").exists():
                train_model(*tfrobust.load_data(dataset, "train"), training_epsilon, step_count, seed=0).save(path)
            epsilon = training_epsilon if step_count else ordinary_epsilon
            yield f"{name}, {method} training, ε = {epsilon:.3g}"
            yield from compare_attacks(path, dataset, epsilon)
