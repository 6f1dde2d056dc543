"""A default check of 200 JPEG files of 12 megapixels, and of one of 79, against the same images in small files."""

import resource
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

import tfrobust
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import ResourceUsage, time_call

_FILE_COUNT = 200
# Sizes are (width, height), as in Pillow.
_TRAINING_SIZE = (200, 150)
_SMALL_SIZE = (400, 300)
_LARGE_SIZE = (4000, 3000)
_HUGE_SIZE = (10_260, 7700)


def _write_photos(directory: Path, size: tuple[int, int], count: int) -> Path:
    """Writes random crops of scikit-learn's two photos as two classes, with sensor noise. Skips existing files."""
    rng = np.random.default_rng(0)
    noise = np.random.default_rng(1).integers(8, size=(size[1], size[0], 1), dtype=np.uint8)
    for index in range(count):
        class_name = ("china", "flower")[index % 2]
        left, top = rng.integers(100, size=2)
        if not (path := directory / class_name / f"{index}.jpg").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            photo = Image.fromarray(np.minimum(load_sample_image(f"{class_name}.jpg"), 247))
            crop = photo.resize(size, Image.Resampling.BILINEAR, (left, top, left + 432, top + 324))
            Image.fromarray(np.asarray(crop) + noise).save(path, quality=92)
    return directory


def _decode_files(directory: Path) -> None:
    for path in directory.rglob("*.jpg"):
        with Image.open(path) as image:
            image.load()


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the additional cost of large files, relative to decoding each of them once."""
    root = fixtures.work_directory / "large_files"
    small_directory = _write_photos(root / "small", _SMALL_SIZE, _FILE_COUNT)
    large_directory = _write_photos(root / "large", _LARGE_SIZE, _FILE_COUNT)
    huge_directory = _write_photos(root / "huge", _HUGE_SIZE, 1)
    _write_photos(huge_directory, _SMALL_SIZE, _FILE_COUNT)
    if not (model_path := root / "model/model.keras").exists():
        training_directory = _write_photos(root / "training", _TRAINING_SIZE, _FILE_COUNT)
        tfrobust.train(training_directory, model_path.parent, image_size=64, epochs=2, quiet=True)

    def measure_check(directory: Path) -> tuple[ResourceUsage, float]:
        """Returns the resource usage and the CPU seconds of a check of `directory`."""
        initial_cpu_seconds = _get_child_cpu_seconds()
        usage = fixtures.measure_check(model_path, f"--dataset={directory}")
        return usage, _get_child_cpu_seconds() - initial_cpu_seconds

    start_cpu_time = time.process_time()
    decoding_seconds, _ = time_call(_decode_files, large_directory)
    decoding_cpu_seconds = time.process_time() - start_cpu_time
    yield f"decoding each large file once, with Pillow in one thread: {decoding_seconds:.1f} s"
    small_usage, small_cpu_seconds = measure_check(small_directory)
    large_usage, large_cpu_seconds = measure_check(large_directory)
    yield f"small files: {small_usage}; large files: {large_usage}"
    overhead = (large_usage.seconds - small_usage.seconds) / decoding_seconds
    cpu_overhead = (large_cpu_seconds - small_cpu_seconds) / decoding_cpu_seconds
    yield f"large files add {overhead:.2f}× the decoding time, or {cpu_overhead:.2f}× in CPU time"
    huge_usage, _ = measure_check(huge_directory)
    yield f"small files and one of 79 megapixels: {huge_usage.megabytes:.0f} MB"
