import shutil

import numpy as np
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, encode_image, write_file, write_images, write_other_images
from tfrobust.data.loading import open_source


def open_traffic(path, **options):
    return open_source(path, is_traffic=True, class_names=CLASS_NAMES, **options)


@pytest.mark.parametrize("zipped", [False, True])
def test_every_image_is_read_and_other_files_are_counted(tmp_path, zipped):
    images = {
        ".incoming/.a": encode_image(IMAGES[0], "WEBP"),
        "b.dat": encode_image(IMAGES[0], "JPEG"),
        "c": encode_image(IMAGES[0], "BMP"),
        "d.bin": encode_image(IMAGES[0], "TIFF"),
        "empty.png": b"",
        "phone": b"\0\0\0\x18ftypheic",
        "test/e": encode_image(IMAGES[0]),
        "train/f.png": encode_image(IMAGES[0]),
    }
    other_files = {"._b.jpg": b"\0\5\x16\7", "BMW.txt": b"BMW parts of this week, by line", "log.csv": b"a,b\n1,2\n"}
    for name, content in (images | other_files | {".thumbnails/b.png": encode_image(IMAGES[0])}).items():
        write_file(tmp_path / "uploads" / name, content)
    path = shutil.make_archive(tmp_path / "uploads", "zip", tmp_path / "uploads") if zipped else tmp_path / "uploads"
    source = open_traffic(path)
    assert source.read("unknown").names == list(images)
    assert source.notes == [
        f"3 file(s) in {path} are not images: ._b.jpg, BMW.txt, log.csv.",
        f"System directories in {path} are not read: .thumbnails.",
    ]


@pytest.mark.parametrize(("names", "expected_count"), [(CLASS_NAMES, 13), (("monday", "tuesday", "friday"), 19)])
def test_only_a_training_split_of_the_models_classes_is_excluded(tmp_path, names, expected_count):
    write_other_images(write_images(tmp_path, "test/{name}/{row}.png", names=names), "train/{name}/{row}.png", names)
    write_file(tmp_path / "loose.png", IMAGES[0])
    assert len(open_traffic(tmp_path).read("unknown")) == expected_count


def test_tables_in_subdirectories_label_sibling_images(tmp_path):
    for day in ("day1", "day2"):
        rows = "".join(f"{row}.png,{CLASS_NAMES[LABELS[row]]}\n" for row in range(1, 4))
        write_file(write_images(tmp_path / day, "{row}.png", IMAGES[:4]) / "labels.csv", f"file,label\n{rows}")
    assert open_traffic(tmp_path).read("unknown").labels.tolist() == [-1, 1, 2, 0] * 2


def test_missing_file_of_a_manifest_is_unreadable(tmp_path):
    manifest = write_file(write_images(tmp_path, "{row}.png") / "manifest.csv", "file,label\n0.png,cat\n99.png,dog\n")
    (batch,) = open_traffic(manifest).read("unknown").iterate_readable_batches()
    assert batch.unreadable == {1: "No such file or directory"}


def test_file_outside_the_pixel_range_is_unreadable(tmp_path):
    for name, value in (("a.png", 4000), ("b.png", 5000)):
        write_file(tmp_path / name, np.full((4, 4), value, np.uint16))
    (batch,) = open_traffic(tmp_path, data_range=(0, 4095)).read("unknown").iterate_readable_batches()
    assert batch.unreadable == {1: "its pixel values are outside 0 to 4095"}


def test_arrays_take_precedence_over_preview_images(tmp_path):
    write_file(tmp_path / "preview.png", IMAGES[0])
    np.save(tmp_path / "X.npy", IMAGES)
    assert len(open_traffic(tmp_path).read("unknown")) == 12
