"""`train --model` updates the weights that `model.fit` would update."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tf_keras

import tfrobust
from tests import kit
from tests.training.callbacks import Interrupt

DATASET = kit.load_digits("train", 200)
TRAIN_OPTIONS = {"epochs": 1, "quiet": True, "trust_inputs": True, "classes": list("0123456789")}


def build_nested_model(library=keras):
    library.utils.set_random_seed(0)
    layers = library.layers
    inputs = library.Input((28, 28, 1))
    features = layers.Conv2D(2, 5, strides=3, activation="relu", name="first")(inputs)
    features = layers.BatchNormalization(name="normalization")(features)
    backbone = library.Model(inputs, layers.Conv2D(3, 3, strides=2, name="second")(features), name="backbone")
    head = [layers.Flatten(), layers.Dense(6, activation="relu", name="hidden"), layers.Dense(10, name="last")]
    return library.Sequential([library.Input((28, 28, 1)), backbone, *head])


def find_changed_weights(before, after):
    return [bool((old != new).any()) for old, new in zip(before, after, strict=True)]


def assert_same_weights_change_as_in_fit(model, library=keras):
    initial_weights = model.get_weights()
    trained_model = tfrobust.train(DATASET, model=model, **TRAIN_OPTIONS)
    model.compile("adam", library.losses.SparseCategoricalCrossentropy(from_logits=True), run_eagerly=True)
    model.fit(*DATASET, batch_size=100, verbose=0)
    expected = find_changed_weights(initial_weights, model.get_weights())
    assert find_changed_weights(initial_weights, trained_model.get_weights()) == expected


def unfreeze_layer_in_frozen_backbone(model):
    model.get_layer("backbone").trainable = False
    model.get_layer("backbone").get_layer("second").trainable = True


def freeze_single_weight(model):
    model.get_layer("hidden").kernel.trainable = False


def freeze_last_layer(model):
    model.get_layer("last").trainable = False


@pytest.mark.parametrize("set_flags", [unfreeze_layer_in_frozen_backbone, freeze_single_weight, freeze_last_layer])
def test_trainable_flags_match_fit(set_flags):
    model = build_nested_model()
    set_flags(model)
    assert_same_weights_change_as_in_fit(model)


def test_frozen_keras2_container_overrides_its_layers():
    model = build_nested_model(tf_keras)
    unfreeze_layer_in_frozen_backbone(model)
    initial_weights = model.get_layer("backbone").get_layer("second").get_weights()
    trained_model = tfrobust.train(DATASET, model=model, **TRAIN_OPTIONS)
    weights = trained_model.get_layer("backbone").get_layer("second").get_weights()
    assert [weight.name for weight in model.trainable_weights if "second" in weight.name] == []
    assert find_changed_weights(initial_weights, weights) == [False, False]


def test_fully_frozen_model_trains_its_last_dense_layer():
    model = build_nested_model()
    model.trainable = False
    trained_model = tfrobust.train(DATASET, model=model, **TRAIN_OPTIONS)
    assert find_changed_weights(model.get_weights(), trained_model.get_weights()) == [False] * 10 + [True] * 2


@pytest.mark.parametrize("cause", ["frozen", "stop_gradient"])
def test_training_stops_if_no_weight_can_change(cause, tmp_path):
    inputs = keras.Input((28, 28, 1))
    logits = keras.layers.Flatten()(keras.layers.Conv2D(10, 28, trainable=cause != "frozen")(inputs))
    model = keras.Model(inputs, logits if cause == "frozen" else keras.ops.stop_gradient(logits))
    with pytest.raises(tfrobust.InputError, match="No weight can be updated"):
        tfrobust.train(DATASET, tmp_path / "run", model=model, **TRAIN_OPTIONS)
    assert not (tmp_path / "run/model.keras").exists()


def test_checkpoint_with_different_trainable_layers_resumes_with_its_weights(tmp_path):
    model = build_nested_model()
    model.get_layer("backbone").trainable = False
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(DATASET, tmp_path, model=model, callbacks=[Interrupt(2)], checkpoint_seconds=0, **TRAIN_OPTIONS)
    unfreeze_layer_in_frozen_backbone(model)
    trained_model = tfrobust.train(DATASET, tmp_path, model=model, callbacks=[Interrupt(1)], **TRAIN_OPTIONS)
    assert find_changed_weights(model.get_weights(), trained_model.get_weights()) == [False] * 6 + [True] * 6


def test_model_file_contains_no_directory_name(tmp_path):
    path = tmp_path / "private_directory/digits.npz"
    path.parent.mkdir()
    np.savez(path, x=DATASET[0], y=DATASET[1])
    tfrobust.train(path, path.parent / "run", network="mlp", epochs=1, quiet=True)
    with zipfile.ZipFile(path.parent / "run/model.keras") as archive:
        assert [name for name in archive.namelist() if b"private_directory" in archive.read(name)] == []
        assert json.loads(archive.read("tfrobust.json"))["dataset"] == "digits.npz"
