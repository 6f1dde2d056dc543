"""Commands as processes, on workloads for which startup, tracing and plotting dominate."""

import shutil
from collections.abc import Iterator

import keras
import numpy as np

from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import measure_process

_MODEL_COUNTS = (1, 5, 50)


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the resource usage of each command."""
    directory = fixtures.work_directory / "startup"
    dataset_flag = f"--dataset={fixtures.mnist_test_file}"
    mlp_path = fixtures.get_mnist_model("mlp")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    commands = {
        "--help": ["tfrobust", "--help"],
        "importing Keras alone": ["keras.src.version"],
        "demo": ["tfrobust", "demo", f"--out={directory / 'demo'}"],
        "train mlp": [
            "tfrobust",
            "train",
            "--network=mlp",
            f"--dataset={fixtures.mnist}",
            f"--out={directory / 'mlp'}",
        ],
        "export mlp": ["tfrobust", "export", str(mlp_path), dataset_flag, f"--out={directory / 'export'}"],
    }
    for name, command in commands.items():
        yield f"{name}: {measure_process(*command)}"

    model = keras.models.load_model(mlp_path)
    rng = np.random.default_rng(0)
    weights = model.get_weights()
    model_paths = [directory / f"{index}.keras" for index in range(max(_MODEL_COUNTS))]
    for path in model_paths:
        model.set_weights([weight + rng.normal(0, 0.01, weight.shape) for weight in weights])
        model.save(path)
    for model_count in _MODEL_COUNTS:
        yield f"check {model_count} mlp: {fixtures.measure_check(*model_paths[:model_count], dataset_flag)}"
