import gzip
import shutil
import struct

import h5py
import numpy as np
import pytest

from tests.data.samples import CLASS_NAMES, IMAGES, LABELS, assert_samples
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source

TEXT_LABELS = np.array(CLASS_NAMES)[LABELS]


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"x": IMAGES, "y": LABELS}, ()),
        ({"images": IMAGES, "labels": LABELS[:, None], "image_ids": LABELS}, ()),
        (
            {
                "X_test": IMAGES.reshape(12, -1),
                "Y_test": np.eye(3)[LABELS],
                "X_train": IMAGES[:3],
                "Y_train": LABELS[:3],
            },
            (),
        ),
        ({"x": IMAGES.transpose(0, 3, 1, 2) / 255, "y": LABELS.astype(float)}, ()),
        ({"data": IMAGES.transpose(0, 3, 1, 2).reshape(12, -1), "labels": LABELS}, ()),
        ({"testX": IMAGES, "testY": TEXT_LABELS.astype("S")}, CLASS_NAMES),
        ({"test_set_x": IMAGES, "test_set_y": LABELS[None], "list_classes": np.array(["z", "b", "a"], "S")}, "zba"),
        (
            {
                "val/images": IMAGES,
                "val/labels": LABELS,
                "test/images": IMAGES[:3],
                "train/images": IMAGES[:3],
                "train/labels": LABELS[:3],
            },
            (),
        ),
    ],
)
def test_npz_and_hdf5_layouts(arrays, names, tmp_path):
    (tmp_path / "d").mkdir()
    np.savez(tmp_path / "d.npz", **arrays)
    with h5py.File(tmp_path / "d/d.h5", "w") as file:
        file.update(arrays)
    for name in ("d.npz", "d/d.h5", "d"):
        assert_samples(tmp_path / name, names=names)
    assert_samples(shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d"), names=names)


@pytest.mark.parametrize(
    ("images", "labels"),
    [("X", "Y"), ("x_test", "y_test"), ("pets-test-imgs", "pets-test-labels"), ("data", "labels"), ("Xtest", "ytest")],
)
def test_companion_files_open_by_either_path_or_their_directory(images, labels, tmp_path):
    for name, values in (
        (images, IMAGES),
        (labels, TEXT_LABELS),
        ("x_train", IMAGES[:3]),
        ("y_train", TEXT_LABELS[:3]),
    ):
        if "test" in images or "train" not in name:
            np.save(tmp_path / name, values)
    for name in (f"{images}.npy", f"{labels}.npy", ""):
        assert_samples(tmp_path / name)


def test_unnamed_arrays(tmp_path):
    np.savez(tmp_path / "one.npz", IMAGES)
    np.savez(tmp_path / "two.npz", IMAGES, LABELS)
    np.save(tmp_path / "y.npy", LABELS)
    assert len(open_source(tmp_path / "one.npz").read("unknown")) == 12
    with pytest.raises(InputError, match="arr_0, arr_1"):
        open_source(tmp_path / "two.npz")
    with pytest.raises(InputError, match="is named as labels"):
        open_source(tmp_path / "y.npy")


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize(
    ("suffix_template", "compress"),
    [("-idx{}-ubyte", bytes), (".idx{}-ubyte", bytes), ("-idx{}-ubyte.gz", gzip.compress)],
)
def test_idx_files(suffix_template, compress, tmp_path):
    (tmp_path / f"train-images{suffix_template.format(3)}").write_bytes(compress(encode_idx(IMAGES)))
    (tmp_path / f"train-labels{suffix_template.format(1)}").write_bytes(compress(encode_idx(LABELS)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(encode_idx(LABELS))
    assert_samples(tmp_path, "train", names=())
    (tmp_path / "other-train-labels-idx1-ubyte").write_bytes(encode_idx(LABELS))
    with pytest.raises(InputError, match="has both"):
        open_source(tmp_path)


def test_class_names_are_per_split(tmp_path):
    np.savez(tmp_path / "test.npz", x=IMAGES[:2], y=[0, 1], class_names=CLASS_NAMES[1:])
    np.savez(tmp_path / "val.npz", x=IMAGES, y=LABELS, class_names=CLASS_NAMES)
    np.savez(tmp_path / "train.npz", x=IMAGES[:2], y=[0, 1], class_names=CLASS_NAMES[::2])
    assert_samples(tmp_path, "validation")
    assert [open_source(tmp_path).read(purpose).class_names for purpose in ("test", "train")] == [
        CLASS_NAMES[1:],
        CLASS_NAMES[::2],
    ]
