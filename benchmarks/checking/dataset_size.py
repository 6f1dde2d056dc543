"""A default check of cnn1 on 10,000 and on 100,000 images as a process, from PNG files and from TFDS."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from benchmarks.fixtures import BenchmarkFixtures


def _write_class_directories(root: Path, images: np.ndarray, labels: np.ndarray) -> str:
    """Writes any missing PNG files under `root`, and returns the value of `--dataset`."""
    directory = root / f"images_{len(images)}"
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        if not (path := directory / str(label) / f"{index}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(path)
    return str(directory)


def _write_tfds_dataset(root: Path, images: np.ndarray, labels: np.ndarray) -> str:
    """Writes a TFDS dataset under `root` unless it exists, and returns the value of `--dataset`."""
    name = f"digits{len(images)}"
    if (root / name).exists():
        return name
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    features = {
        "image": tfds.features.Tensor(shape=images.shape[1:], dtype=np.uint8, encoding="bytes"),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    examples = enumerate({"image": image, "label": label} for image, label in zip(images, labels, strict=True))
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "1.0.0", tfds.features.FeaturesDict(features), {"test": examples}, data_dir=root
    )
    return name


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the resource usage for each data format and size, and the ratio between the sizes."""
    test_images, labels = fixtures.load_mnist("test")
    model_path = fixtures.get_mnist_model("cnn1")
    pixels = np.rint(test_images * 255).astype(np.uint8)
    images = np.concatenate([np.roll(pixels, divmod(index, 3), (1, 2)) for index in range(10)])
    for format_name, write_dataset in (("class directories", _write_class_directories), ("TFDS", _write_tfds_dataset)):
        usages = []
        for image_count in (10_000, 100_000):
            source = write_dataset(fixtures.work_directory, images[:image_count], np.resize(labels, image_count))
            with mock.patch.dict(os.environ, TFDS_DATA_DIR=str(fixtures.work_directory)):
                usages.append(fixtures.measure_check(model_path, f"--dataset={source}", "--ood=sample:fashion"))
            yield f"{format_name}, {image_count:,} images: {usages[-1]}"
        yield f"{format_name}: {usages[1].format_relative_to(usages[0])}"
