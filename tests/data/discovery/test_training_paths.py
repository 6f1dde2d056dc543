import shutil

import numpy as np
import pytest

from tests.data.samples import IMAGES, LABELS, write_file, write_images
from tfrobust.data.loading import open_source


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["data/train"], True),
        (["data/Training Set"], True),
        (["data/cifar_train"], True),
        (["data/train_cats", "data/test_cats"], True),
        (["data/train/images", "data/valid/images"], True),
        (["data/test", "data/train"], False),
        (["training_project"], False),
        (["training_project/data", "test_project_notes"], False),
        (["training/photos"], False),
        (["train/test", "test"], False),
        (["train/birds", "test"], True),
        (["train/birds/photos", "test"], False),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_training_directory_is_detected(tmp_path, directories, expected, zipped):
    root = tmp_path / "root"
    for directory in directories:
        write_images(root / directory)
    if zipped:
        root = shutil.make_archive(tmp_path / "archive", "zip", root)
    assert open_source(f"{root}/{directories[0]}").is_training_split is expected


def test_working_directory_is_detected(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path / "train"))
    assert open_source(".").is_training_split


@pytest.mark.parametrize(("split", "expected"), [("train", True), ("test", False)])
def test_training_files_are_detected(tmp_path, split, expected):
    np.save(tmp_path / f"x_{split}.npy", IMAGES)
    np.save(tmp_path / f"y_{split}.npy", LABELS)
    images = write_images(tmp_path / "images", "{row}.png")
    table = write_file(
        tmp_path / f"{split}_v2.csv", "file,label\n" + "".join(f"{i}.png,{y}\n" for i, y in enumerate(LABELS))
    )
    archive = shutil.make_archive(tmp_path / split, "zip", images)
    for path in (tmp_path / f"x_{split}.npy", table, archive):
        assert open_source(path).is_training_split is expected


def test_training_file_with_nested_splits_is_not_a_training_split(tmp_path):
    np.savez(tmp_path / "train.npz", x_train=IMAGES, y_train=LABELS, x_val=255 - IMAGES, y_val=LABELS)
    assert not open_source(tmp_path / "train.npz").is_training_split
