"""Weights files with external links or oversized datasets."""

import h5py
import keras
import pytest

import tfrobust
from tests import kit
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model


def test_external_link_in_weights_is_rejected(tmp_path):
    kit.build_small_cnn(keras).save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file["model_weights/elsewhere"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(tfrobust.InputError, match="stored in other files"):
        load_tensorflow_model(tmp_path / "m.h5")


def test_oversized_weights_are_rejected(tmp_path):
    kit.build_small_cnn(keras).save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file.create_dataset("huge", (2**20, 2**20), "f4", chunks=(8, 8))
    with pytest.raises(tfrobust.InputError, match="over the limit"):
        load_tensorflow_model(tmp_path / "m.h5")
