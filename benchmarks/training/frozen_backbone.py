"""`train --freeze` on 2,000 photo files in ten new classes, relative to one forward pass of `check` over them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import tfrobust
from benchmarks.fixtures import PHOTOS_REQUIRED_MESSAGE, BenchmarkFixtures
from benchmarks.timing import time_call
from tfrobust.core.model import ModelSpec
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source
from tfrobust.models.loading import open_for_dataset

_PHOTO_COUNT = 2000
_STARTUP_PHOTO_COUNT = 60
_CLASS_COUNT = 10
_HEAD_OPTIONS: tuple[dict[str, Any], ...] = ({"head": "evidential"}, {"layers": "flipout"})


def _write_photo_dataset(fixtures: BenchmarkFixtures) -> Path:
    """Writes each photo and its horizontal flip, once. The labels are arbitrary, which does not affect the cost."""
    directory = fixtures.work_directory / "frozen"
    if not directory.exists():
        photos, _ = fixtures.load_photos(_PHOTO_COUNT // 2)
        for index in range(_PHOTO_COUNT):
            class_directory = directory / f"class{index % _CLASS_COUNT}"
            class_directory.mkdir(parents=True, exist_ok=True)
            photo = photos[index // 2 % len(photos), :, :: -1 if index % 2 else 1]
            Image.fromarray(np.rint(photo * 255).astype(np.uint8)).save(class_directory / f"{index}.jpg")
    return directory


def _time_training(fixtures: BenchmarkFixtures, data_directory: Path, **options: Any) -> tuple[float, int]:
    """Returns the seconds of `train --freeze` with `options`, and the number of images that it reads."""
    original_read = ImageDataset.read
    read_counts = []

    def read_and_count(*args: Any) -> np.ndarray:
        images = original_read(*args)
        read_counts.append(len(images))
        return images

    options |= {"model": fixtures.photo_model, "input_range": fixtures.photo_range, "freeze": True, "quiet": True}
    with mock.patch.object(ImageDataset, "read", read_and_count):
        seconds, _ = time_call(tfrobust.train, data_directory, **options)
    return seconds, sum(read_counts)


def _time_forward_pass(model_path: str, data_directory: Path) -> float:
    """Returns the seconds of a forward pass over all decoded photos, extrapolated from a quarter of them."""
    dataset = open_source(data_directory).read("train").sample(_PHOTO_COUNT // 4, seed=0)
    model = open_for_dataset(ModelSpec(source=model_path), dataset)
    batches = [255 * images for _, images in dataset.iterate_batches(model.info.batch_size)]
    model.forward(batches[0])
    return 4 * sum(time_call(model.forward, images)[0] for images in batches)


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the cost of training each head, in seconds and in forward passes."""
    if not fixtures.photo_model:
        yield PHOTOS_REQUIRED_MESSAGE
        return
    data_directory = _write_photo_dataset(fixtures)
    pass_seconds = _time_forward_pass(fixtures.photo_model, data_directory)
    for options in _HEAD_OPTIONS:
        startup_seconds, _ = _time_training(fixtures, data_directory, limit=_STARTUP_PHOTO_COUNT, epochs=1, **options)
        startup_seconds -= pass_seconds * _STARTUP_PHOTO_COUNT / _PHOTO_COUNT
        seconds, read_count = _time_training(fixtures, data_directory, **options)
        yield (
            f"{options}: {seconds:.1f} s, of which {startup_seconds:.1f} s is startup; a pass takes "
            f"{pass_seconds:.1f} s, so {(seconds - startup_seconds) / pass_seconds:.2f} passes by time and "
            f"{read_count / _PHOTO_COUNT:.2f} by image count"
        )
