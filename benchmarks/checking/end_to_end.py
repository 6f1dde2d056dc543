"""A default check of two table1 models on 10,000 images as a process, against `baselines.check_script`.

Both sample the same numbers of corrupted and attacked images. The `backbone` benchmark times checks of photo models.
"""

import dataclasses
import json
from collections.abc import Iterator

import keras

import tfrobust
from benchmarks.baselines.foolbox_attacks import FoolboxAttacker
from benchmarks.fixtures import BenchmarkFixtures
from benchmarks.timing import measure_process

_TUNING_IMAGE_COUNT = 32


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the resource usage and the metrics of the script and of `check`."""
    model_paths = [fixtures.get_mnist_model(), fixtures.get_mnist_model(seed=3, optimizer="adam", limit=8000)]
    data_path = fixtures.mnist_test_file
    results_path = fixtures.work_directory / "script.json"
    tuning_images = fixtures.load_mnist("train")[0][:_TUNING_IMAGE_COUNT]
    attack_configs = FoolboxAttacker(keras.models.load_model(model_paths[0])).tune_attacks(tuning_images).values()
    results_path.write_text(json.dumps([dataclasses.asdict(config) for config in attack_configs]))
    script_usage = measure_process("benchmarks.baselines.check_script", data_path, results_path, *model_paths)
    yield f"the script, with {' and '.join(map(str, attack_configs))}: {script_usage}"

    usage = fixtures.measure_check(*model_paths, f"--dataset={data_path}")
    yield f"tfrobust check: {usage}, {script_usage.seconds / usage.seconds:.1f}× as fast"
    report = tfrobust.Report.load(fixtures.report_directory)
    for name, script_metrics in zip(report.models, json.loads(results_path.read_text()), strict=True):
        pairs = [f"{key} {report.figures(name)[key]:.4f} / {value:.4f}" for key, value in script_metrics.items()]
        yield f"{name}, tfrobust / the script, on independent samples: {', '.join(pairs)}"
