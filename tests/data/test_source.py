import shutil
import unicodedata
import zipfile

import numpy as np
import pytest

from tests.data.samples import (
    CLASS_NAMES,
    IMAGES,
    LABELS,
    assert_samples,
    encode_image,
    write_file,
    write_images,
    write_other_images,
)
from tfrobust.data import source as source_module
from tfrobust.data.loading import open_source


def test_class_names_match_across_case_and_unicode_form(tmp_path):
    names = ("café", "fig", "plum")
    write_other_images(tmp_path / "train", names=names)
    write_images(tmp_path / "test", names=(unicodedata.normalize("NFD", "café"), "fig", "Plum"))
    assert_samples(tmp_path, names=names)


def test_uppercase_and_lowercase_letters_are_distinct_classes(tmp_path):
    write_other_images(tmp_path / "train", names=("A", "a", "b"))
    assert_samples(write_images(tmp_path, "test/{name}/{row}.png", names=("A", "a", "B")), names=("A", "a", "b"))


def test_split_may_lack_a_class(tmp_path):
    write_other_images(tmp_path / "train")
    shutil.rmtree(write_images(tmp_path / "test") / "cat")
    text = np.array(CLASS_NAMES)[LABELS]
    for data in (tmp_path, ((IMAGES, text), (IMAGES[LABELS > 0], text[LABELS > 0]))):
        dataset = open_source(data).read("test")
        assert dataset.class_names == CLASS_NAMES
        assert set(dataset.labels) == {1, 2}
        assert dataset.has_directory_labels is True


@pytest.mark.parametrize(("max_pixel_count", "expected_duplicates"), [(10**9, ["0", "1", "2"]), (1, ["0", "1"])])
def test_duplicates_of_training_files_are_detected(max_pixel_count, expected_duplicates, tmp_path, monkeypatch):
    monkeypatch.setattr(source_module, "_MAX_COMPARED_PIXEL_COUNT", max_pixel_count)
    write_other_images(tmp_path / "train")
    write_images(tmp_path / "test")
    write_file(tmp_path / "train/cat/same.png", IMAGES[0])
    write_file(tmp_path / "train/cat/relabeled.png", IMAGES[1])
    write_file(tmp_path / "train/cat/converted.bmp", encode_image(IMAGES[2], "BMP"))
    write_file(tmp_path / "train/cat/broken.png", "no image")
    source = open_source(tmp_path)
    test = source.read("test")
    assert [
        name.split("/")[-1][:-4] for name in np.array(test.names)[source.is_in_training_split(test)]
    ] == expected_duplicates
    assert source.is_in_training_split(source.read("train")).all()


def test_duplicates_of_training_arrays_are_detected():
    source = open_source(((IMAGES[:4] / 255, LABELS[:4]), (IMAGES[2:], LABELS[2:])))
    assert np.flatnonzero(source.is_in_training_split(source.read("test"))).tolist() == [0, 1]
    assert not open_source((IMAGES, LABELS)).is_in_training_split(source.read("test")).any()


def test_corrupt_training_image_in_zip_file_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(source_module, "_MAX_COMPARED_PIXEL_COUNT", 1)
    with zipfile.ZipFile(path := tmp_path / "d.zip", "w") as archive:
        for name, row in (("test/cat", 0), ("test/dog", 1), ("train/cat", 0), ("train/dog", 2)):
            archive.writestr(f"{name}/{row}.png", encode_image(IMAGES[row]))
    path.write_bytes(path.read_bytes().replace(encode_image(IMAGES[2]), encode_image(IMAGES[2])[::-1]))
    source = open_source(path)
    assert source.is_in_training_split(source.read("test")).tolist() == [True, False]
