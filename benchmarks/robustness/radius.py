"""L2 and L∞ radii from `tfrobust.check`, against Foolbox tuned to each model.

tfrobust's time includes tracing, the clean pass and the noise radii. Foolbox's excludes tracing, and its tuning on an
eighth of the images.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from art.attacks.evasion import DeepFool
from art.estimators.classification import TensorFlowV2Classifier

import tfrobust
from benchmarks.baselines.foolbox_attacks import AttackConfig, FoolboxAttacker
from benchmarks.fixtures import BenchmarkFixtures, LabeledImages
from benchmarks.timing import time_call

_ROBUST_MODEL_IMAGE_COUNT = 128
_DEEPFOOL_IMAGE_COUNT = 32


def sample_test_images(source: str, count: int) -> LabeledImages:
    """Returns a seeded sample of `count` images and labels from the test split of `source`."""
    images, labels = tfrobust.load_data(source, "test")
    indices = np.random.default_rng(0).permutation(len(images))[:count]
    return images[indices], labels[indices]


def _time_check(path: Path, dataset: LabeledImages, max_pixel_value: float = 1.0) -> tuple[float, dict[str, Any]]:
    """Returns the seconds and the metrics of the radius check. As for the baselines, model loading is not timed."""
    seconds, report = time_call(
        tfrobust.check,
        {"model": keras.models.load_model(path)},
        dataset,
        input_range=(0, max_pixel_value),
        checks=["radius"],
        radius_images=len(dataset[0]),
        trust_inputs=True,
        quiet=True,
    )
    return seconds, report.figures("model")


def compare_with_foolbox(
    name: str,
    path: Path,
    dataset: LabeledImages,
    attacker: FoolboxAttacker,
    attack_configs: dict[str, AttackConfig],
    max_pixel_value: float = 1.0,
) -> str:
    """Returns a line with the times and the ratio of median radii of `check` and `attacker`, on the same `dataset`."""
    images, _ = dataset
    seconds, metrics = _time_check(path, dataset, max_pixel_value)
    foolbox_seconds = 0.0
    ratios = []
    for norm, config in attack_configs.items():
        attack_seconds, radii = time_call(attacker.compute_radii, config, images)
        foolbox_seconds += attack_seconds
        ratios.append(f"{norm} {metrics[f'radius_{norm}'] / np.median(radii):.3f}")
    return (
        f"{name}, {len(images):,} images: {seconds:.1f} s against {foolbox_seconds:.1f} s for "
        f"{' and '.join(map(str, attack_configs.values()))}, {foolbox_seconds / seconds:.1f}× as fast; "
        f"median radius relative to Foolbox: {', '.join(ratios)}"
    )


def _compare_with_deepfool(path: Path, dataset: LabeledImages) -> str:
    images, _ = dataset
    compute_logits = FoolboxAttacker(keras.models.load_model(path)).compute_logits
    classifier = TensorFlowV2Classifier(lambda x, training: compute_logits(x), 10, images.shape[1:], clip_values=(0, 1))
    attack = DeepFool(classifier, epsilon=0.02, batch_size=len(images), verbose=False)
    attack.generate(images[:2])
    seconds, metrics = _time_check(path, dataset)
    deepfool_seconds, perturbed_images = time_call(attack.generate, images)
    is_successful = np.argmax(compute_logits(perturbed_images), axis=1) != np.argmax(compute_logits(images), axis=1)
    radii = np.where(
        is_successful, np.linalg.norm((perturbed_images - images).reshape(len(images), -1), axis=1), np.inf
    )
    return (
        f"cnn2, {len(images)} images: {seconds:.1f} s against {deepfool_seconds:.1f} s for ART's DeepFool "
        f"(L2 only, compiled, successful on {is_successful.sum()}); "
        f"median radius relative to DeepFool: {metrics['radius_l2'] / np.median(radii):.3f}"
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields a comparison with Foolbox for each model, and one with DeepFool."""
    _time_check(
        fixtures.get_mnist_model("mlp"), sample_test_images(fixtures.mnist, 16)
    )  # Excludes imports from timing.
    workloads = [
        ("table1", fixtures.get_mnist_model(), fixtures.mnist, 256),
        ("cnn2", fixtures.get_mnist_model("cnn2"), fixtures.mnist, 1000),
        *((name, fixtures.get_keras_cifar_model(name), fixtures.cifar, 1000) for name in ("resnet8", "vgg6")),
    ]
    for name, path, source, image_count in workloads:
        dataset = sample_test_images(source, image_count)
        attacker = FoolboxAttacker(keras.models.load_model(path))
        yield compare_with_foolbox(name, path, dataset, attacker, attacker.tune_attacks(dataset[0][: image_count // 8]))

    path = fixtures.robust_model
    dataset = sample_test_images(fixtures.mnist, _ROBUST_MODEL_IMAGE_COUNT)
    attacker = FoolboxAttacker(keras.models.load_model(path))
    attacker.compute_radii(AttackConfig("l2", 1), dataset[0])  # Traces the model.
    yield compare_with_foolbox("PGD-trained", path, dataset, attacker, {"l2": AttackConfig("l2", 1000)})
    dataset = sample_test_images(fixtures.mnist, _DEEPFOOL_IMAGE_COUNT)
    yield _compare_with_deepfool(fixtures.get_mnist_model("cnn2"), dataset)
