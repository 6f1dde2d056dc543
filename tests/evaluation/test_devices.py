"""Checks on a GPU host. The device queries are mocked, except in the tests marked `gpu`."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.mock_gpu import mock_gpu
from tests.numpy_model import build_digit_model
from tfrobust.evaluation.executors import cluster
from tfrobust.evaluation.executors.executor import LocalExecutor

GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"
OPTIONS = {"input_range": (0, 1), "quiet": True}


def remove_variable(name):
    return {key: value for key, value in os.environ.items() if key != name}


@pytest.mark.parametrize(
    ("first_gpu", "second_gpu", "expected"),
    [(None, "T4", ["clean"]), ("T4", "A100", ["clean"]), ("T4", "T4", ["clean", "cost"])],
)
def test_latency_is_reused_only_on_the_same_device(keras_model_path, tmp_path, first_gpu, second_gpu, expected):
    for name in (first_gpu, second_gpu):
        with mock_gpu(name):
            entry = kit.check_model(keras_model_path, checks="cost", out=tmp_path)
    assert entry["reused"] == expected


def test_report_names_the_device(keras_model_path, tmp_path):
    with mock_gpu("Tesla T4"):
        entry = kit.check_model(keras_model_path, out=tmp_path)
    assert entry["facts"]["device"] == "GPU (Tesla T4)"
    assert "GPU (Tesla T4)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("device", "has_winner"), [("CPU", True), (None, True), ("GPU (Tesla T4)", False)])
def test_latency_is_ranked_only_on_one_device(device, has_winner):
    models = {"first": build_digit_model(0), "second": build_digit_model(1, device=device)}
    report = tfrobust.check(models, kit.load_digits(), checks="cost", rank_by="latency_ms", **OPTIONS)
    assert (report.recommended is not None) == has_winner


def test_metrics_do_not_depend_on_batch_size_or_threads(keras_model_path):
    options = {"checks": "coverage,corruptions,rotation,radius", **kit.SMALL_SAMPLE_OPTIONS, "radius_images": 40}
    dataset = kit.load_digits(count=100)
    with mock_gpu(None):
        expected = kit.check_model(keras_model_path, dataset, batch_size=7, **options)
    with mock_gpu():
        kit.assert_same_metrics(kit.check_model(keras_model_path, dataset, **options), expected, 1e-3)


@pytest.mark.parametrize(("batch_size", "capacity", "expected"), [(3, 3, 3), (200, 300, 200), (64, 20, 16)])
def test_function_gets_the_specified_batch_size_or_what_fits(batch_size, capacity, expected):
    model = build_digit_model()
    batch_sizes = []

    def classify(images):
        if len(images) > capacity:
            raise RuntimeError("CUDA out of memory")
        batch_sizes.append(len(images))
        return model.compute_class_scores(images)

    kit.check_model(classify, batch_size=batch_size, trust_inputs=True)
    assert max(batch_sizes) == expected


def test_two_shards_of_a_gpu_model_run_concurrently():
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_shard(model, shard):
        barrier.wait()
        return shard

    results = LocalExecutor().map_shards(wait_for_other_shard, build_digit_model(device="GPU"), range(4))
    assert list(results) == [0, 1, 2, 3]


@pytest.mark.parametrize("device", ["CPU", None, "CPU and GPU"])
def test_other_models_run_in_the_calling_thread(device):
    results = LocalExecutor().map_shards(lambda *_: threading.get_ident(), build_digit_model(device=device), range(4))
    assert set(results) == {threading.get_ident()}


@pytest.mark.parametrize(("environment", "expected"), [({}, "true"), ({GROWTH_VARIABLE: "false"}, "false")])
def test_command_line_enables_memory_growth_by_default(environment, expected):
    code = f"""
import atexit, os
from tfrobust.cli.main import main
atexit.register(lambda: print(os.environ["{GROWTH_VARIABLE}"]))
main()
"""
    assert kit.run_python(code, "--help", env=remove_variable(GROWTH_VARIABLE) | environment).split()[-1] == expected


def test_library_does_not_enable_memory_growth(keras_model_path, monkeypatch):
    monkeypatch.delenv(GROWTH_VARIABLE)
    kit.check_model(keras_model_path)
    assert GROWTH_VARIABLE not in os.environ


@pytest.mark.parametrize(("is_client", "expected"), [(True, None), (False, "true")])
def test_worker_enables_memory_growth_unless_it_is_the_client(monkeypatch, is_client, expected):
    monkeypatch.delenv(GROWTH_VARIABLE)
    client_process = cluster._get_process_identity() if is_client else ("client", 1)
    empty_pickle = cluster.cloudpickle.dumps(())
    cluster._run_on_worker(client_process, lambda model, shard: {}, "token", empty_pickle, None, empty_pickle)
    assert os.environ.get(GROWTH_VARIABLE) == expected


@pytest.mark.gpu
def test_gpu_metrics_equal_cpu_metrics(keras_model_path, tmp_path):
    images, labels = kit.load_digits()
    np.savez(tmp_path / "test.npz", x=images, y=labels)
    command = [sys.executable, "-m", "tfrobust", "check", keras_model_path, f"--dataset={tmp_path}/test.npz"]
    flags = ["--input_range=0:1", "--checks=clean,coverage", f"--out={tmp_path}/report"]
    subprocess.run([*command, *flags], env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}, check=True)
    [cpu_entry] = tfrobust.Report.load(tmp_path / "report").models.values()
    gpu_entry = kit.check_model(keras_model_path)
    assert gpu_entry["facts"]["device"].startswith("GPU")
    kit.assert_same_metrics(gpu_entry, cpu_entry)


@pytest.mark.gpu
def test_memory_growth_leaves_the_gpu_to_a_second_process():
    code = """
import subprocess, sys
from tfrobust.core.runtime.gpu_memory import enable_memory_growth
enable_memory_growth()
from tfrobust.backends.tensorflow.device import read_free_gpu_memory
import tensorflow as tf
tf.ones([1024]).numpy()
print(read_free_gpu_memory(), flush=True)
if len(sys.argv) > 1:
    subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""
    first_bytes, second_bytes = map(int, kit.run_python(code, code, env=remove_variable(GROWTH_VARIABLE)).split())
    assert second_bytes > first_bytes / 2
