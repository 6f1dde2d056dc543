"""A real Dask scheduler and two worker processes, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import dask
import distributed
import pytest

import tfrobust
from tests import kit
from tests.numpy_model import build_digit_model

DASK_COMMAND = [sys.executable, "-m", "dask"]
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address and the worker processes."""
    directory = tmp_path_factory.mktemp("dask")
    scheduler_file = directory / "scheduler.json"
    loopback_flags = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    options = {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(kit.ROOT)}, **DISCARD_OUTPUT}
    with contextlib.ExitStack() as stack:

        def start_process(*arguments):
            process = stack.enter_context(
                subprocess.Popen(
                    [*DASK_COMMAND, *arguments, *loopback_flags, f"--scheduler-file={scheduler_file}"], **options
                )
            )
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port=0")
        workers = [start_process("worker", "--nthreads=1", "--memory-limit=0", "--no-nanny") for _ in range(2)]
        with distributed.Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(scheduler_file.read_text())["address"], workers


def get_deterministic_metrics(report):
    metrics = {(name, key): value for name in report.models for key, value in report.figures(name).items()}
    return {(name, key): value for (name, key), value in metrics.items() if not key.startswith("latency")}


def test_cluster_report_matches_local_report(cluster, keras_model_path, tmp_path):
    images, labels = kit.load_digits(count=200)
    models = {"keras": keras_model_path, "numpy": build_digit_model()}
    arguments = {
        "dataset": kit.write_class_directories(tmp_path, images, labels),
        "ood": kit.load_clothes(40),
        "input_range": (0, 1),
    }
    local_report = tfrobust.check(models, **arguments, **kit.SMALL_SAMPLE_OPTIONS)
    cluster_report = tfrobust.check(models, scheduler=cluster[0], **arguments, **kit.SMALL_SAMPLE_OPTIONS)
    assert get_deterministic_metrics(cluster_report) == pytest.approx(get_deterministic_metrics(local_report), rel=1e-3)
    assert cluster_report.ranking == local_report.ranking
    assert cluster_report.failed == {}
    assert models["numpy"].forward_image_count > 0


def test_killed_worker_does_not_change_results(cluster):
    address, workers = cluster
    models = {str(seed): build_digit_model(seed) for seed in range(2)}
    settings = {"full_grid": True, "checks": "corruptions"}

    def kill_when_busy():
        with distributed.Client(address, set_as_default=False) as client:
            for _ in range(3000):
                if all(any("on_worker" in str(key) for key in keys) for keys in client.processing().values()):
                    return workers[0].kill()
                time.sleep(0.01)

    kill_thread = threading.Thread(target=kill_when_busy)
    kill_thread.start()
    cluster_report = tfrobust.check(models, kit.load_digits(), scheduler=address, quiet=True, **settings)
    kill_thread.join()
    assert workers[0].wait(10) == -9
    assert get_deterministic_metrics(cluster_report) == pytest.approx(
        get_deterministic_metrics(tfrobust.check(models, kit.load_digits(), quiet=True, **settings))
    )


def test_unreachable_scheduler_raises(monkeypatch):
    monkeypatch.setattr("tfrobust.evaluation.executors.cluster._CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as unused_socket, pytest.raises(tfrobust.InputError, match="Cannot reach a Dask scheduler"):
        unused_socket.bind(("127.0.0.1", 0))
        tfrobust.check(build_digit_model(), kit.load_digits(), scheduler=f"127.0.0.1:{unused_socket.getsockname()[1]}")


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr("tfrobust.evaluation.executors.cluster._PAUSE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("tfrobust.evaluation.executors.cluster._WORKER_TIMEOUT_SECONDS", 0.5)


def start_local_cluster(**options):
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "protocol": "tcp"} | options
    return distributed.LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50, **options)


def run_clean_check(model, local_cluster):
    return tfrobust.check(model, kit.load_digits(), scheduler=local_cluster.scheduler_address, **kit.FAST_CHECK_OPTIONS)


def test_paused_worker_raises_with_its_memory_limit(short_timeouts):
    message = r"paused near its memory limit of 0\.1 GiB.*--memory-limit=0"
    with start_local_cluster(memory_limit=2**26) as local_cluster:
        deadline = time.monotonic() + 60
        while local_cluster.scheduler.running and time.monotonic() < deadline:
            time.sleep(0.05)
        with pytest.raises(tfrobust.MachineError, match=message):
            run_clean_check(build_digit_model(), local_cluster)


def test_cluster_without_workers_raises(short_timeouts):
    with start_local_cluster(n_workers=0) as local_cluster, pytest.raises(tfrobust.MachineError, match="no worker"):
        run_clean_check(build_digit_model(), local_cluster)


def exit_in_worker(images):
    with contextlib.suppress(ValueError):
        distributed.get_worker()
        os._exit(1)
    return build_digit_model().compute_class_scores(images)


def test_repeatedly_dying_worker_raises():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        start_local_cluster(processes=True, memory_limit=0) as local_cluster,
        pytest.raises(tfrobust.MachineError, match="workers died on the same task"),
    ):
        run_clean_check(exit_in_worker, local_cluster)


def test_worker_with_other_version_raises(cluster, monkeypatch):
    monkeypatch.setattr(tfrobust, "__version__", "99.0")
    with pytest.raises(tfrobust.InputError, match=r"needs tfrobust 99\.0 on Python .* tcp://127\.0\.0\.1:\d+ has"):
        tfrobust.check(build_digit_model(), kit.load_digits(), scheduler=cluster[0], **kit.FAST_CHECK_OPTIONS)
