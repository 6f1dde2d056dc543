"""The stratified validation split, in new and in resumed runs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrobust
from tests.training.callbacks import Interrupt
from tfrobust.config.train import TrainConfig
from tfrobust.core.training_record import get_attached_record
from tfrobust.data.loading import open_source
from tfrobust.training.splits import split_validation


def make_arrays(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return np.random.default_rng(0).random((len(labels), 4, 4, 1), np.float32), labels


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 99))
def test_every_class_is_trained_on_and_held_out_in_proportion(rare_class_sizes, seed):
    class_sizes = np.array([300, *rare_class_sizes])
    _, validation = split_validation(open_source(make_arrays(class_sizes)).read("train"), TrainConfig(seed=seed))
    counts = np.bincount(validation.y_true, minlength=len(class_sizes))
    assert (counts > 0).tolist() == (class_sizes > 1).tolist()
    assert (counts < class_sizes).all()
    assert counts[1:] == pytest.approx(0.05 * class_sizes[1:], abs=1.2)


def test_class_that_is_new_to_the_base_model_is_mostly_trained_on():
    dataset = open_source(make_arrays([970, 30])).read("train")
    _, validation = split_validation(dataset, TrainConfig(model="base.keras"), dataset.ids[:920])
    assert np.bincount(validation.y_true).tolist() == [48, 2]
    assert validation.rows.min() >= 920


@pytest.mark.parametrize(("seed", "is_resumed"), [(0, True), (1, False)])
def test_only_a_resumed_version1_split_holds_out_the_single_image_of_a_class(tmp_path, seed, is_resumed):
    arrays = make_arrays([50, 49, 1])
    options = {"network": "mlp", "width": 2, "epochs": 1, "precision": "float32", "quiet": True}
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(arrays, tmp_path, callbacks=[Interrupt(0)], **options)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        stored_arrays = dict(archive)
    header = json.loads(stored_arrays.pop("header").item())
    for key in ("split_version", "training_images_digest", "class_weight"):
        del header["identity"][key]
    np.savez(tmp_path / "checkpoint.npz", header=np.array(json.dumps(header)), **stored_arrays)

    with pytest.raises(tfrobust.InputError, match="class_weight was None and is now balanced"):
        tfrobust.train(arrays, tmp_path, class_weight="balanced", **options)
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(arrays, tmp_path, seed=seed, overwrite=True, callbacks=[Interrupt(0)], **options)
    model = tfrobust.train(arrays, tmp_path, seed=seed, **options)
    assert (99 in get_attached_record(model).held_out) == is_resumed
