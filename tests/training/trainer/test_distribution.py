"""Tests that require subprocesses: several replicas, several workers, and recovery from SIGKILL."""

import json
import os
import socket
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

import tfrobust
from tests import kit

ONE_STEP_OPTIONS = {
    "limit": 60,
    "batch_size": 56,
    "epochs": 1,
    "optimizer": "sgd",
    "precision": "float32",
    "noise": 0.1,
    "class_weight": "0:0.5,3:2",
    "augment": "robust",
    "adversarial": 1e-4,
    "adversarial_steps": 2,
}
TRAIN_COMMAND = [sys.executable, "-m", "tfrobust", "train"]


def format_flags(options):
    return ["--dataset=sample:mnist", *(f"--{name}={value}" for name, value in options.items())]


def load_flat_weights(directory):
    model = keras.models.load_model(directory / "model.keras")
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.fixture(scope="module")
def single_replica_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_replica")
    tfrobust.train("sample:mnist", directory / "trained", quiet=True, **ONE_STEP_OPTIONS)
    tfrobust.train("sample:mnist", directory / "initial", quiet=True, learning_rate=1e-12, **ONE_STEP_OPTIONS)
    weights = load_flat_weights(directory / "trained")
    assert np.abs(weights - load_flat_weights(directory / "initial")).max() > 1e-4
    return weights


def test_two_replicas_match_a_single_replica(single_replica_weights, tmp_path):
    code = """
import json, sys, tfrobust, tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
options = json.loads(sys.argv[2])
base_model = tfrobust.train("sample:mnist", sys.argv[1], strategy="mirrored", **options)
fine_tuning_options = options | {"model": base_model, "trust_inputs": True, "head": "sigmoid", "freeze": True}
single_weights = tfrobust.train("sample:mnist", strategy="single", **fine_tuning_options).get_weights()
mirrored_weights = tfrobust.train("sample:mnist", strategy="mirrored", **fine_tuning_options).get_weights()
assert all(abs(single - mirrored).max() < 1e-5 for single, mirrored in zip(single_weights, mirrored_weights))
# The weight overflows float16 on one replica at a time, and every replica must skip those steps.
overflow_options = options | {"network": "mlp", "precision": "mixed_float16", "class_weight": "3:1e5", "adversarial": 0}
overflow_options |= {"batch_size": 4, "learning_rate": 1e-7}
model = tfrobust.train("sample:mnist", strategy="mirrored", **overflow_options)
assert model.history.history["val_loss"][0] < 3
for strategy in ("single", "mirrored"):
    for head in ("abstain", "evidential"):
        flipout_options = options | {"network": "mlp", "layers": "flipout", "head": head, "epochs": 2, "kl_weight": 1}
        print(tfrobust.train("sample:mnist", strategy=strategy, **flipout_options).history.history["loss"][-1])
"""
    losses = [float(line) for line in kit.run_python(code, tmp_path, json.dumps(ONE_STEP_OPTIONS)).split()]
    assert load_flat_weights(tmp_path) == pytest.approx(single_replica_weights, abs=1e-6)
    assert losses[0] > 1000  # The KL term dominates, so an error in its scaling would be visible.
    assert losses[2:] == pytest.approx(losses[:2], rel=1e-3)


def test_two_workers_match_a_single_replica_and_only_the_chief_writes(single_replica_weights, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as first_socket,
        socket.create_server(("127.0.0.1", 0)) as second_socket,
    ):
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first_socket, second_socket)]}
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}

    def start_worker(index):
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        flags = [*format_flags(ONE_STEP_OPTIONS), "--strategy=multi_worker", f"--out={tmp_path}/{index}"]
        return subprocess.Popen([*TRAIN_COMMAND, *flags], env=environment | {"TF_CONFIG": tf_config})

    workers = [start_worker(index) for index in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert load_flat_weights(tmp_path / "0") == pytest.approx(single_replica_weights, abs=1e-6)
    assert not (tmp_path / "1").exists()


def test_killed_run_resumes_from_the_last_checkpoint(cli, tmp_path):
    flags = format_flags({"network": "mlp", "epochs": 3, "checkpoint_seconds": 0.1, "precision": "float32"})
    output_directory = tmp_path / "killed"
    checkpoint_path = output_directory / "checkpoint.npz"

    def read_checkpoint_step():
        if not checkpoint_path.exists():
            return 0
        return json.loads(np.load(checkpoint_path)["header"].item())["progress"]["step"]

    with subprocess.Popen([*TRAIN_COMMAND, *flags, f"--out={output_directory}"]) as process:
        while process.poll() is None and read_checkpoint_step() < 100:
            time.sleep(0.02)
        process.kill()
    step = read_checkpoint_step()
    status, _, stderr = cli("train", *flags, f"--out={output_directory}")
    assert status == 0
    assert step >= 100
    assert f"Resuming at step {step} " in stderr
    assert cli("train", *flags, f"--out={tmp_path}/uninterrupted")[0] == 0
    assert (load_flat_weights(output_directory) == load_flat_weights(tmp_path / "uninterrupted")).all()
