"""`--class_weight`: its values, its loss against Keras's, and its storage."""

import keras
import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

import tfrobust
from tests.rare_class import make_rare_class_data
from tests.training.assertions import assert_weights_equal
from tests.training.callbacks import Interrupt
from tfrobust.config.train import TrainConfig
from tfrobust.config.training_choices import OBJECTIVES
from tfrobust.core.training_record import get_attached_record
from tfrobust.data.loading import open_source
from tfrobust.training.class_weights import compute_class_weights
from tfrobust.training.model_building.networks import build_network
from tfrobust.training.trainer.fitting import make_loss

IMAGES, LABELS = make_rare_class_data(200)
OPTIONS = {"network": "mlp", "width": 4, "epochs": 2, "shift": 0, "precision": "float32"}


def select_training_data(model):
    indices = np.setdiff1d(np.arange(len(LABELS)), get_attached_record(model).held_out)
    return IMAGES[indices], LABELS[indices]


def test_balanced_weights_equal_scikit_learn_for_the_present_classes():
    labels = np.repeat([0, 1, 3], [170, 25, 5])
    weights = compute_class_weights("balanced", open_source((IMAGES, labels)).read("train"), 4)
    assert weights[[0, 1, 3]] == pytest.approx(compute_class_weight("balanced", classes=np.unique(labels), y=labels))


@pytest.mark.parametrize("head", OBJECTIVES)
def test_weighted_steps_equal_keras_fit(head):
    options = OPTIONS | {"head": head, "optimizer": "sgd", "batch_size": 190, "class_weight": {1: 7.5}}
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)
    model = tfrobust.train((IMAGES, LABELS), callbacks=[scheduler], quiet=True, **options)

    config = TrainConfig(**options)
    expected_model = build_network(config, head, (8, 8, 1), 2, 190)
    expected_model.compile(keras.optimizers.SGD(0.1, momentum=0.9), make_loss(config))
    history = expected_model.fit(
        *select_training_data(model), 190, 2, verbose=0, class_weight={1: 7.5}, callbacks=[tfrobust.Annealing()]
    )
    assert model.history.history["loss"] == pytest.approx(history.history["loss"], rel=1e-5)
    for actual, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        assert actual == pytest.approx(expected, abs=1e-6)


def test_frozen_backbone_gets_the_weighted_loss():
    base_model = tfrobust.train((IMAGES, LABELS), quiet=True, **OPTIONS)
    options = {"freeze": True, "trust_inputs": True, "batch_size": 190, "epochs": 1, "quiet": True}
    model = tfrobust.train((IMAGES, LABELS), model=base_model, class_weight="0:0.25,1:9", **options)
    images, labels = select_training_data(model)
    losses = keras.losses.sparse_categorical_crossentropy(labels, base_model(images), from_logits=True).numpy()
    assert model.history.history["loss"] == pytest.approx([np.mean(losses * np.where(labels, 9, 0.25))], rel=1e-5)


def test_weighted_run_resumes_and_its_flagfile_reproduces_it(cli, tmp_path):
    np.savez(tmp_path / "data.npz", x=IMAGES, y=LABELS)
    arguments = (tmp_path / "data.npz", tmp_path / "run")
    options = OPTIONS | {"classes": ["good", "bad, cracked"], "checkpoint_seconds": 0, "quiet": True}
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(*arguments, class_weight={"bad, cracked": 9}, callbacks=[Interrupt(4)], **options)
    with pytest.raises(tfrobust.InputError, match="class_weight was bad, cracked:9 and is now balanced"):
        tfrobust.train(*arguments, class_weight="balanced", **options)
    model = tfrobust.train(*arguments, class_weight="bad, cracked:9", callbacks=[Interrupt(3)], **options)
    status, _, errors = cli("train", f"--flagfile={tmp_path}/run/train.flags", f"--out={tmp_path}/rerun")
    assert status == 0, errors
    assert_weights_equal(keras.models.load_model(tmp_path / "rerun/model.keras").get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ("balance", "or the word balanced"),
        ([1, 5], "expected NAME:VALUE"),
        ({1: -1}, "at least 0"),
        ("1:nan", "at least 0"),
        ({2: 5}, "class '2'"),
        ({0: 0, 1: 0}, "every training image the weight 0"),
    ],
)
def test_invalid_class_weight_raises(class_weight, message):
    with pytest.raises(tfrobust.InputError, match=message):
        tfrobust.train((IMAGES, LABELS), class_weight=class_weight, **OPTIONS)


def test_balanced_weights_recover_a_class_that_is_never_predicted(capfd):
    labels = (np.arange(1000) < 30).astype(int)
    images = (0.8 * np.random.default_rng(0).random((1000, 8, 8, 1)) + 0.1 * labels[:, None, None, None]).astype("f")
    options = {"network": "mlp", "epochs": 3, "precision": "float32"}
    tfrobust.train((images, labels), **options)
    summary = capfd.readouterr().err
    assert "  1  0.000 (0 of 2)" in summary
    assert "class 1 is never predicted on the 50 held-out images" in summary
    assert 'class_weight="balanced"' in summary

    model = tfrobust.train((images, labels), class_weight="balanced", **options)
    assert "never predicted" not in capfd.readouterr().err
    assert model(images[:30]).numpy().argmax(axis=1).mean() > 0.5
