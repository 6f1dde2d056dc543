"""How every command handles `--out` and resource errors."""

import contextlib
import resource
import shutil
import subprocess
import sys
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfrobust
from tests import kit
from tfrobust.core.errors import MachineError

FORMAT_1 = kit.ROOT / "tests/fixtures/format1"
FORMAT_2 = kit.ROOT / "tests/fixtures/format2"
DATASET_FLAG = "--dataset=sample:mnist"
CHECK_FLAGS = [DATASET_FLAG, "--checks=clean", "--limit=100", "--quiet"]
COMMAND_LINES = {
    "train": ["train", DATASET_FLAG, "--network=mlp", "--width=64", "--epochs=1", "--limit=100", "--quiet"],
    "check": ["check", FORMAT_1 / "training", *CHECK_FLAGS],
    "export": ["export", FORMAT_1 / "training", DATASET_FLAG, "--max_error=0.2", "--limit=400", "--quiet"],
    "monitor": ["monitor", FORMAT_1 / "export", DATASET_FLAG, "--quiet"],
    "reproduce": ["reproduce", "maeda", "--quick"],
    "demo": ["demo"],
}
LOCK_HOLDER_PROGRAM = """
import sys
from tfrobust.storage.output_directory import lock_output_directory
with lock_output_directory(sys.argv[1], "export", []):
    print("locked", flush=True)
    sys.stdin.read()
"""


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextlib.contextmanager
def limit_file_size(max_size):
    """Makes larger writes fail as they do on a full disk. Python ignores the accompanying SIGXFSZ."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("check", "report.json"),
        ("check", "radius.png"),
        ("check", "images.csv"),
        ("train", "probe.csv"),
        ("train", "model.keras"),
        ("train", "checkpoint.npz"),
        ("export", "saved_model.pb"),
        ("export", "assets/labels.txt"),
        ("monitor", "images.csv"),
        ("reproduce", "README.md"),
        ("demo", "report.html"),
    ],
)
def test_conflicting_user_file_fails_before_any_work(cli, command, file_name, tmp_path):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_text("user data")
    overwrite_flags = ["--overwrite"] if command in ("train", "export") else []
    exit_status, stdout, stderr = cli(*COMMAND_LINES[command], f"--out={tmp_path}", *overwrite_flags)
    assert exit_status == 1
    assert stdout == ""
    assert file_name in stderr
    assert "--overwrite" not in stderr
    assert read_files(tmp_path) == {path: b"user data"}


def test_commands_coexist_in_directory_with_earlier_results_and_user_files(cli, tmp_path):
    shutil.copytree(FORMAT_2 / "report", tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("user data")
    assert (tmp_path / "radius.png").exists()
    assert cli(*COMMAND_LINES["train"], f"--out={tmp_path}")[0] == 0
    assert cli("check", tmp_path / "model.keras", *CHECK_FLAGS, f"--out={tmp_path}")[0] == 0
    assert cli(*COMMAND_LINES["export"], f"--out={tmp_path}")[0] == 0
    assert (tmp_path / "notes.txt").read_text() == "user data"
    assert not (tmp_path / "radius.png").exists()


@pytest.mark.parametrize("is_tfrobust_export", [False, True])
def test_export_does_not_overwrite_its_source(cli, is_tfrobust_export, tmp_path):
    model_path = tmp_path / "model"
    if is_tfrobust_export:
        shutil.copytree(FORMAT_2 / "export", model_path)
    else:
        kit.build_small_cnn(keras).export(str(model_path), verbose=False)
    original_files = read_files(tmp_path)
    arguments = ["export", model_path, DATASET_FLAG, "--input_range=0:1", f"--out={model_path}"]
    for overwrite_flags in ([], ["--overwrite"]):
        exit_status, _, stderr = cli(*arguments, *overwrite_flags)
        assert exit_status == 1
        assert "would replace it" in stderr
        assert "--overwrite" not in stderr
    assert read_files(tmp_path) == original_files


def test_directory_locked_by_another_process_fails(cli, tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER_PROGRAM, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lock_holder:
        assert lock_holder.stdout.readline() == "locked\n"
        for command_line in COMMAND_LINES.values():
            exit_status, _, stderr = cli(*command_line, f"--out={tmp_path}")
            assert exit_status == 1
            assert "Another run" in stderr


def test_outputs_inside_dataset_are_not_read_as_classes(tmp_path):
    for index, (image, label) in enumerate(zip(*kit.load_digits("train", 100, np.uint8), strict=True)):
        (tmp_path / f"n{label}").mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / f"n{label}/{index}.png")
    shutil.copytree(FORMAT_2 / "report", tmp_path / "old report")
    # The marker file `dedicated` is written only into a directory that tfrobust created.
    shutil.copytree(
        FORMAT_2 / "report", tmp_path / "n3", ignore=shutil.ignore_patterns("dedicated"), dirs_exist_ok=True
    )
    for _ in range(2):
        model = tfrobust.train(tmp_path, tmp_path / "runs/a", network="mlp", epochs=1, overwrite=True, quiet=True)
        assert model.output_shape == (None, 10)
    assert len(tfrobust.load_data(tmp_path)[1]) == 100


def test_directory_name_with_flagfile_syntax_supports_rerun_and_check(cli, tmp_path):
    output_directory = tmp_path / "run #2 --b"
    assert cli(*COMMAND_LINES["train"], f"--out={output_directory}")[0] == 0
    assert cli("train", f"--flagfile={output_directory}/train.flags", "--overwrite")[0] == 0
    assert cli("check", output_directory, *CHECK_FLAGS, f"--out={output_directory}")[0] == 0
    assert list(tmp_path.iterdir()) == [output_directory]
    assert (output_directory / "report.html").exists()


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [("train", ""), ("check", "accuracy"), ("export", ""), ("monitor", "The export accepts")],
)
def test_full_disk_is_reported_after_finished_results(cli, command, expected_output, tmp_path):
    with limit_file_size(85_000):
        exit_status, stdout, stderr = cli(*COMMAND_LINES[command], f"--out={tmp_path}/out")
    assert exit_status == 1
    assert "is full" in stderr
    assert tempfile.gettempdir() in stderr
    assert "Keras" not in stderr
    assert expected_output in stdout
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: tf.zeros([2**30, 2**30])])
def test_out_of_memory_raises_machine_error(allocate):
    callback = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: allocate())
    with pytest.raises(MachineError, match=r"Out of memory.*batch_size"):
        tfrobust.train("sample:mnist", network="mlp", limit=100, callbacks=[callback], quiet=True)
