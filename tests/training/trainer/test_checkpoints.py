import json
import shutil

import numpy as np
import pytest

import tfrobust
from tests import kit
from tests.training.callbacks import Interrupt
from tfrobust.config.train import TrainConfig
from tfrobust.training.trainer.checkpoints import load_or_create_checkpoint

SMALL_RUN_SETTINGS = {"network": "mlp", "limit": 600, "epochs": 2, "precision": "float32", "quiet": True}
FORMAT1_FIXTURES = kit.ROOT / "tests/fixtures/format1"
FORMAT1_SETTINGS = SMALL_RUN_SETTINGS | {"width": 8, "epochs": 3, "limit": 2000, "adversarial": 0.05, "noise": 0.1}
INPUT_DIGESTS = {"dataset_fingerprint": "f", "split_version": 1}


def write_format1_checkpoint(directory, **settings):
    identity = {"layers": "plain", "kl_weight": 0.1, "the data's fingerprint": "f"} | settings
    header = {"format": 1, "identity": identity, "step": 3, "sums": [0, 0], "history": []}
    np.savez(directory / "checkpoint.npz", header=np.array(json.dumps(header)))


@pytest.mark.parametrize(
    "settings", [{"layers": "sparse_vd", "head": "abstain"}, {"layers": "flipout", "dropout": 0.3}]
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, settings):
    settings = SMALL_RUN_SETTINGS | settings | {"checkpoint_seconds": 0, "noise": 0.1}
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train("sample:mnist", tmp_path, callbacks=[Interrupt(15)], **settings)
    with pytest.raises(tfrobust.InputError, match="seed was 0 and is now 1"):
        tfrobust.train("sample:mnist", tmp_path, seed=1, **settings)
    # 7 of 22 steps remain, so a run that restarted would be interrupted.
    resumed_model = tfrobust.train("sample:mnist", tmp_path, callbacks=[Interrupt(8)], **settings)
    expected_model = tfrobust.train("sample:mnist", **settings)
    np.testing.assert_equal(resumed_model.get_weights(), expected_model.get_weights())
    assert resumed_model.history.history == expected_model.history.history


def test_changed_training_images_are_rejected(tmp_path):
    images, labels = kit.load_digits("train", 200)
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train((images, labels), tmp_path, callbacks=[Interrupt(0)], **SMALL_RUN_SETTINGS)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        identity = json.loads(archive["header"].item())["identity"]
    assert identity.keys() >= {"dataset_fingerprint", "training_images_digest", "base_model_digest"}
    images[1:9, 0, 0] = 1
    with pytest.raises(tfrobust.InputError, match="the hash of the training images was"):
        tfrobust.train((images, labels), tmp_path, **SMALL_RUN_SETTINGS)


def test_format1_run_keeps_one_adversarial_step_after_a_second_interruption(tmp_path):
    shutil.copytree(FORMAT1_FIXTURES / "unfinished", tmp_path, dirs_exist_ok=True)
    settings = FORMAT1_SETTINGS | {"checkpoint_seconds": 0}
    with pytest.raises(tfrobust.InputError, match="adversarial_steps was 1 and is now 7"):
        tfrobust.train("sample:mnist", tmp_path, adversarial_steps=7, **settings)
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train("sample:mnist", tmp_path, callbacks=[Interrupt(5)], **settings)
    model = tfrobust.train("sample:mnist", tmp_path, **settings)
    expected_logits = np.load(FORMAT1_FIXTURES / "expected.npz")["resumed_logits"]
    assert model(tfrobust.load_data("sample:mnist")[0][1000:1032]).numpy() == pytest.approx(expected_logits, abs=2e-2)
    assert "--adversarial_steps=1" in (tmp_path / "train.flags").read_text().split()


@pytest.mark.parametrize(
    ("stored_weight", "overwrite", "expected_weight", "expected_step"),
    [(0.1, False, 0.1, 3), (0.1, True, 0.1, 3), (0.5, True, 0.01, 0)],
)
def test_format1_run_keeps_its_undivided_sigmoid_kl_weight(
    tmp_path, stored_weight, overwrite, expected_weight, expected_step
):
    settings = {"layers": "sparse_vd", "head": "sigmoid"}
    write_format1_checkpoint(tmp_path, kl_weight=stored_weight, **settings)
    config, checkpoint = load_or_create_checkpoint(
        tmp_path, TrainConfig(**settings), 10, INPUT_DIGESTS, overwrite=overwrite
    )
    assert config.kl_weight == pytest.approx(expected_weight)
    assert checkpoint.progress.step == expected_step


def test_format1_run_with_a_scalar_image_size_resumes(tmp_path):
    write_format1_checkpoint(tmp_path, image_size=16)
    _, checkpoint = load_or_create_checkpoint(tmp_path, TrainConfig(image_size=16), 10, INPUT_DIGESTS, overwrite=False)
    assert checkpoint.progress.step == 3


def test_format1_run_rejects_a_setting_that_it_did_not_have(tmp_path):
    write_format1_checkpoint(tmp_path)
    with pytest.raises(tfrobust.InputError, match="augment was shift and is now photo"):
        load_or_create_checkpoint(tmp_path, TrainConfig(augment="photo"), 10, INPUT_DIGESTS, overwrite=False)
