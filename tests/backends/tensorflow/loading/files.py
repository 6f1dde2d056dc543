"""Small saved models and functions that edit them. Payloads only create a marker file in the test's directory."""

import json
import zipfile

import h5py
import keras
import numpy as np
import tf_keras

from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model

IMAGES = np.random.default_rng(0).random((3, 4, 4, 3), np.float32)
FILE_NAMES = ["3.keras", "3.h5", "2.keras", "2.h5"]


def get_library(file_name):
    return keras if file_name[0] == "3" else tf_keras


def build_classifier(library, body=lambda images: images):
    """Returns a classifier of `IMAGES` that starts with `body`."""
    images = library.Input((4, 4, 3))
    return library.Model(images, library.layers.Dense(2)(library.layers.Flatten()(body(images))))


def assert_loads_as(path, model, **options):
    loaded = load_tensorflow_model(path, **options).model
    np.testing.assert_allclose(loaded(IMAGES, training=False), model(IMAGES, training=False), rtol=1e-5, atol=1e-6)


def read_config(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return json.loads(file.attrs["model_config"])
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))


def write_config(path, config):
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = json.dumps(config)
    else:
        replace_member(path, "config.json", json.dumps(config))


def replace_member(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {member_name: archive.read(member_name) for member_name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member_name, data in (members | {name: content}).items():
            archive.writestr(member_name, data)
