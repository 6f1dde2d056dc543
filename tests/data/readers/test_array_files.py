import h5py
import numpy as np
import pytest

from tests.data.samples import IMAGES, LABELS, write_file
from tfrobust.core.errors import InputError
from tfrobust.data.loading import open_source


def test_pickled_array_is_rejected(tmp_path):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=LABELS.astype(object))
    with pytest.raises(InputError, match="pickled"):
        open_source(tmp_path / "d.npz").read("test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (10**7, 100, 100), "chunks": (1, 100, 100)}, "over the limit"),
        ({"shape": (1, 2, 2), "external": "other"}, "external files"),
    ],
)
def test_oversized_or_external_hdf5_array_is_rejected(options, message, tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", dtype=np.uint8, **options)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path / "d.h5").read("test")


@pytest.mark.parametrize(
    "name", ["d.npy", "d.npz", "d.h5", "d.parquet", "d.xlsx", "d.tar.gz", "t10k-images-idx3-ubyte"]
)
def test_error_names_unreadable_file(name, tmp_path):
    with pytest.raises(InputError, match=name):
        open_source(write_file(tmp_path / name, "version https://git-lfs")).read("test")
