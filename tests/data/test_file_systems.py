import os
import shutil
import zipfile

import pytest

from tests import kit
from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples, encode_image, write_file, write_images
from tfrobust.core.errors import InputError
from tfrobust.data import file_systems
from tfrobust.data.loading import open_source
from tfrobust.storage.output_directory import lock_output_directory


def write_report(output_path):
    with (
        lock_output_directory(output_path, "check", ["radius.png", "images.csv"]) as output_directory,
        output_directory.stage_files() as staging_directory,
    ):
        write_file(staging_directory / "radius.png", IMAGES[0] // 2)
        write_file(staging_directory / "images.csv", "model,image,label\nm,cat/0.png,dog\n")


@pytest.mark.parametrize("output_path", ["report", "runs/a", ".", "cat", "cat/report"])
def test_output_files_are_not_read_as_data(output_path, tmp_path):
    write_report(write_images(tmp_path) / output_path)
    assert_samples(tmp_path)
    assert len(open_source(tmp_path, labeled=False).read("unknown")) == 12
    assert open_source(tmp_path).notes == []


@pytest.mark.parametrize("output_type", ["report", "training", "export_tflite", "monitoring"])
@pytest.mark.parametrize("output_path", ["out", "runs/a", ".", "cat"])
def test_format_2_output_files_are_not_read_as_data(output_type, output_path, tmp_path):
    destination = write_images(tmp_path) / output_path
    ignore = shutil.ignore_patterns("dedicated") if destination.exists() else None  # It marks a directory of outputs.
    shutil.copytree(kit.ROOT / "tests/fixtures/format2" / output_type, destination, ignore=ignore, dirs_exist_ok=True)
    assert_samples(tmp_path)


def test_output_files_in_zip_file_are_not_read_as_data(tmp_path):
    write_report(write_images(tmp_path / "d") / "report")
    assert_samples(shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d"))


def test_symbolic_links_are_followed_except_cycles(tmp_path):
    write_images(tmp_path / "d")
    (tmp_path / "d/dog").rename(tmp_path / "elsewhere")
    (tmp_path / "d/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "d/cat/up").symlink_to(tmp_path / "d")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "d")
    assert_samples(tmp_path / "d")


def test_named_pipe_raises_without_blocking(tmp_path):
    os.mkfifo(write_images(tmp_path) / "cat/pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png.*regular file"):
        assert_samples(tmp_path)


def test_zip_files_from_windows_and_macos(tmp_path):
    names = ("café", "dog", "猫")
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        for row, image in enumerate(IMAGES):
            archive.writestr(f".\\pets\\{names[LABELS[row]]}\\{row}.png", encode_image(image))
            archive.writestr(f"__MACOSX/pets/{CLASS_NAMES[0]}/._{row}.png", "clutter")
        for member in archive.infolist():
            member.flag_bits &= ~0x800
    assert_samples(tmp_path / "d.zip", names=names)


def test_directory_depth_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("a/" * 2000 + "0.png", encode_image(IMAGES[0]))
    for labeled in (True, False):
        with pytest.raises(InputError, match="32 directories deep"):
            open_source(tmp_path / "d.zip", labeled=labeled).read("unknown")


def test_zip_file_limits(tmp_path, monkeypatch):
    write_file(tmp_path / "d/labels.csv", "file,label\n" + "0.png,cat\n" * 50)
    archive = shutil.make_archive(tmp_path / "d", "zip", write_images(tmp_path / "d", "{row}.png"))
    for limit, message in (
        ("MAX_FILES", "13 files"),
        ("MAX_EXTRACTED_BYTES", "Extracting"),
        ("MAX_IMAGE_FILE_BYTES", "0.png"),
    ):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{message}.* limit"):
            patch.setattr(file_systems, limit, 10)
            open_source(archive).read("test")
    with pytest.raises(InputError, match="not a readable zip file"):
        open_source(write_file(tmp_path / "cut.zip", (tmp_path / "d.zip").read_bytes()[:500]))
