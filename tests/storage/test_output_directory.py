import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest

from tests import kit
from tfrobust.core.errors import InputError
from tfrobust.storage.output_directory import is_output_directory, list_managed_files, lock_output_directory

FORMAT1_FIXTURES = kit.ROOT / "tests/fixtures/format1"
OUTPUT_NAMES = {
    "check": ["report.json", "report.html", "radius.png", "rotation.png", "images.csv"],
    "monitor": ["monitor.json", "images.csv"],
    "train": ["model.keras", "checkpoint.npz", "train.flags", "probe.csv", "probe.png"],
    "export": ["saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra", "model.tflite"],
}
SAVED_MODEL_FILES = ["saved_model.pb", "variables/variables.index", "assets.extra/tfrobust.json"]


def write_files(directory, *names, text="user"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def run_command(out, command, *names, text="output", **options):
    """Simulates a run of `command` that writes `text` to the files `names`."""
    with (
        lock_output_directory(out, command, OUTPUT_NAMES[command], **options) as output_directory,
        output_directory.stage_files() as staging_directory,
    ):
        write_files(staging_directory, *names, text=text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".tfrobust" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text(errors="replace") for path in paths}


def assert_rejected(out, command, expected_message, **options):
    """Asserts that `command` fails before its work starts and modifies no file."""
    original_files = read_files(out)
    with (
        pytest.raises(InputError, match=expected_message),
        lock_output_directory(out, command, OUTPUT_NAMES[command], **options),
    ):
        pytest.fail("The block was entered.")
    assert read_files(out) == original_files


def test_out_of_none_yields_none():
    with lock_output_directory(None, "check", OUTPUT_NAMES["check"]) as output_directory:
        assert output_directory is None


def test_rerun_replaces_or_removes_only_its_outputs(tmp_path):
    write_files(tmp_path, "notes.txt", "photo.png")
    run_command(tmp_path, "check", "report.json", "radius.png")
    run_command(tmp_path, "train", "model.keras")
    run_command(tmp_path, "check", "report.json", text="new")
    expected = {"notes.txt": "user", "photo.png": "user", "model.keras": "output", "report.json": "new"}
    assert read_files(tmp_path) == expected
    assert list_managed_files(tmp_path) == {tmp_path / "model.keras", tmp_path / "report.json"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *[(command, name) for command in ("check", "train") for name in OUTPUT_NAMES[command]],
        *[("export", name) for name in (*SAVED_MODEL_FILES, "assets/labels.txt", "variables")],
        ("check", "report.json/notes.txt"),
    ],
)
def test_user_file_with_an_output_name_is_rejected(tmp_path, command, name):
    write_files(tmp_path, name)
    assert_rejected(tmp_path, command, f"{name.split('/')[0]}.*did not write")
    assert not (tmp_path / ".tfrobust").exists()


@pytest.mark.parametrize(
    ("command", "names", "modified_name"),
    [("check", ["report.html"], "report.html"), ("export", SAVED_MODEL_FILES, "variables/variables.index")],
)
def test_modified_output_is_rejected(tmp_path, command, names, modified_name):
    run_command(tmp_path, command, *names)
    write_files(tmp_path, modified_name)
    assert_rejected(tmp_path, command, "changed since")


def test_output_of_another_command_is_rejected(tmp_path):
    run_command(tmp_path, "check", "images.csv")
    assert_rejected(tmp_path, "monitor", "images.csv, which `tfrobust check` wrote")


@pytest.mark.parametrize(("fixture", "command"), [("report", "check"), ("training", "train"), ("export", "export")])
def test_output_without_a_manifest_is_rejected(tmp_path, fixture, command):
    shutil.copytree(FORMAT1_FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    assert_rejected(tmp_path, command, "did not write")


def test_file_created_during_the_run_is_preserved(tmp_path):
    with (
        pytest.raises(InputError, match="radius"),
        lock_output_directory(tmp_path, "check", OUTPUT_NAMES["check"]) as output_directory,
    ):
        write_files(tmp_path, "radius.png")
        with output_directory.stage_files() as staging_directory:
            write_files(staging_directory, "report.json", "radius.png", text="output")
    assert read_files(tmp_path) == {"radius.png": "user"}


def test_replacing_a_model_requires_overwrite_and_preserves_added_files(tmp_path):
    run_command(tmp_path, "export", *SAVED_MODEL_FILES, overwrite=False)
    write_files(tmp_path, "assets.extra/tf_serving_warmup_requests")
    (tmp_path / "assets").mkdir()
    assert_rejected(tmp_path, "export", "Add overwrite=True", overwrite=False)
    run_command(tmp_path, "export", "model.tflite")
    assert read_files(tmp_path) == {"model.tflite": "output", "assets.extra/tf_serving_warmup_requests": "user"}
    assert not (tmp_path / "variables").exists()
    assert not (tmp_path / "assets").exists()


@pytest.mark.parametrize("source", ["served/2", "served/2/saved_model.pb", "served", "link", "served/1/../2"])
def test_input_is_never_replaced(tmp_path, source):
    for version in "12":
        run_command(tmp_path / "served" / version, "export", *SAVED_MODEL_FILES)
    (tmp_path / "link").symlink_to(tmp_path / "served/2")
    assert_rejected(tmp_path / "served/2", "export", "would replace it", inputs=[{"a": tmp_path / source}, object()])


def test_outputs_may_be_written_next_to_an_input(tmp_path):
    run_command(tmp_path, "train", "model.keras")
    run_command(tmp_path, "check", "report.json", inputs=[tmp_path, "sample:mnist", "x" * 5000])
    assert_rejected(tmp_path, "train", "would replace it", inputs=[tmp_path])
    assert read_files(tmp_path).keys() == {"model.keras", "report.json"}


@pytest.mark.parametrize("link", ["saved_model.pb", "variables", ".tfrobust", ".tfrobust/scratch", ".tfrobust/cache"])
def test_symbolic_link_is_not_followed(tmp_path, link):
    out = tmp_path / "out"
    target_directory = tmp_path / "target"
    run_command(target_directory, "export", *SAVED_MODEL_FILES)
    (out / link).parent.mkdir(parents=True)
    (out / link).symlink_to(target_directory / link if (target_directory / link).exists() else target_directory)
    assert_rejected(out, "export", link)
    assert read_files(target_directory) == dict.fromkeys(SAVED_MODEL_FILES, "output")


def test_manifest_entry_outside_the_directory_is_ignored(tmp_path):
    out = tmp_path / "out"
    run_command(out, "export", *SAVED_MODEL_FILES)
    write_files(tmp_path, "outside", text="output")
    manifest = json.loads((out / ".tfrobust/manifest.json").read_text())
    for name in ("variables/../../outside", str(tmp_path / "outside")):
        manifest["files"][name] = manifest["files"]["saved_model.pb"]
    (out / ".tfrobust/manifest.json").write_text(json.dumps(manifest))
    run_command(out, "export", "model.tflite")
    assert (tmp_path / "outside").exists()


def test_lock_is_reentrant_but_excludes_other_threads(tmp_path):
    with lock_output_directory(tmp_path, "demo", []), ThreadPoolExecutor() as executor:
        run_command(tmp_path, "check", "report.json")
        run_command(tmp_path / "export", "export", *SAVED_MODEL_FILES)
        with pytest.raises(InputError, match="Another run"):
            executor.submit(run_command, tmp_path, "train", "model.keras").result()
    run_command(tmp_path, "train", "model.keras")


def test_failed_run_leaves_no_directory(tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        lock_output_directory(tmp_path / "a/b", "check", []) as output_directory,
        output_directory.stage_files() as staging_directory,
    ):
        write_files(staging_directory, "report.json", text=str(output_directory.cache_directory))
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


def test_user_file_in_the_state_directory_is_preserved(tmp_path):
    write_files(tmp_path, ".tfrobust/settings")
    with lock_output_directory(tmp_path, "check", []):
        pass
    assert os.listdir(tmp_path / ".tfrobust") == ["settings"]


def test_cache_directory_persists_between_runs(tmp_path):
    with lock_output_directory(tmp_path / "a", "check", []) as output_directory:
        write_files(output_directory.cache_directory, "entry")
    with lock_output_directory(tmp_path / "a", "check", []) as output_directory:
        assert (output_directory.cache_directory / "entry").exists()


KILLED_RUN_SCRIPT = """
import os, pathlib, sys
from tfrobust.storage.output_directory import lock_output_directory
replace = pathlib.Path.replace
pathlib.Path.replace = lambda self, to: os.kill(os.getpid(), 9) if self.name == "report.json" else replace(self, to)
with lock_output_directory(sys.argv[1], "check", []) as directory, directory.stage_files() as staging_directory:
    for name in ("radius.png", "report.json"):
        (staging_directory / name).write_text("killed")
"""


def test_run_killed_between_two_files_does_not_block_the_next_run(tmp_path):
    run_command(tmp_path, "check", "radius.png", "report.json")
    assert subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, tmp_path]).returncode == -signal.SIGKILL
    assert read_files(tmp_path) == {"radius.png": "killed", "report.json": "output"}
    run_command(tmp_path, "check", "report.json", text="new")
    assert read_files(tmp_path) == {"report.json": "new"}
    assert not (tmp_path / ".tfrobust/scratch").exists()


def test_keyboard_interrupt_between_two_files_completes_the_commit(tmp_path, monkeypatch):
    run_command(tmp_path, "export", *SAVED_MODEL_FILES)
    replace = Path.replace

    def replace_and_interrupt(path, target):
        replace(path, target)
        if path.name == "tfrobust.json":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_command(tmp_path, "export", *SAVED_MODEL_FILES, text="new")
    assert read_files(tmp_path) == dict.fromkeys(SAVED_MODEL_FILES, "new")
    assert len(list_managed_files(tmp_path)) == 3


def test_edited_flagfile_is_still_replaced(tmp_path):
    flags = (FORMAT1_FIXTURES / "training/train.flags").read_text()
    run_command(tmp_path, "train", "train.flags", text=flags)
    write_files(tmp_path, "train.flags", text=flags.replace("epochs=3", "epochs=9"))
    run_command(tmp_path, "train", "train.flags")
    assert read_files(tmp_path) == {"train.flags": "output"}


def test_output_directories_are_distinguished_from_class_directories(tmp_path):
    write_files(tmp_path, "cat/1.jpg", "dog/1.jpg", "nested/deep/1.PNG", "mixed/notes.txt")
    (tmp_path / "empty").mkdir()
    shutil.copytree(FORMAT1_FIXTURES / "unfinished", tmp_path / "unfinished")
    for out in ("cat", "report", "runs/a", "mixed", "nested/report"):
        run_command(tmp_path / out, "check", "radius.png")
    write_files(tmp_path, "report/screenshot.png", "unfinished/notes.txt")
    with lock_output_directory(tmp_path / "running", "train", []):
        output_directories = {name for name in os.listdir(tmp_path) if is_output_directory(tmp_path / name)}
    assert output_directories == {"report", "runs", "mixed", "unfinished", "running"}
    assert list_managed_files(tmp_path / "cat") == {tmp_path / "cat/radius.png"}


def test_lock_is_released_before_its_file_is_deleted(tmp_path, monkeypatch):
    lock = filelock.FileLock(tmp_path.resolve() / "out/.tfrobust/lock", timeout=0, is_singleton=True)
    unlink = Path.unlink

    def unlink_as_on_windows(path, **options):
        if path.name == "lock" and lock.is_locked:
            raise PermissionError("the file is open")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    with lock_output_directory(tmp_path / "out", "check", OUTPUT_NAMES["check"]):
        assert lock.is_locked
    assert not (tmp_path / "out").exists()
