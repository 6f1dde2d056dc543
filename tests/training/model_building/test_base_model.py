"""End-to-end tests of fine-tuning with `train --model`."""

import shlex

import keras
import numpy as np
import pytest
from PIL import Image

import tfrobust
from tests import kit
from tests.training.assertions import assert_weights_equal
from tests.training.callbacks import Interrupt
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.core.training_record import get_attached_record
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import open_source

ONE_EPOCH_OPTIONS = {"epochs": 1, "quiet": True}
SORTED_CLASS_NAMES = ["apple", "bean", "carrot", "date", "egg", "fig", "grape", "kiwi", "pear", "plum"]


def write_digit_directories(root, class_names, count=200):
    """Writes each digit n to the directory `class_names[n]`, and skips the digits beyond that list."""
    for index, (image, label) in enumerate(zip(*kit.load_digits("train", count, np.uint8), strict=True)):
        if label < len(class_names):
            (root / class_names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(root / class_names[label] / f"{index}.png")
    return root


def compute_accuracy(model, max_pixel_value=1, output_indices=range(10)):
    """Returns the test accuracy on the digits n that have an expected output, `output_indices[n]`."""
    images, labels = kit.load_digits()
    has_output = labels < len(output_indices)
    y_pred = model(max_pixel_value * images).numpy().argmax(1)
    return np.mean(y_pred[has_output] == np.array(output_indices)[labels[has_output]])


def test_base_model_file_is_unchanged_and_the_printed_command_compares_against_it(cli, keras_model_path, tmp_path):
    original_bytes = keras_model_path.read_bytes()
    output_directory = tmp_path / "run #2"
    flags = ["--dataset=sample:mnist", f"--out={output_directory}", "--limit=600", "--epochs=1", "--input_range=0:1"]
    status, stdout, stderr = cli("train", f"--model={keras_model_path}", *flags, "--augment=robust", "--noflip")
    output = stdout + stderr
    assert status == 0
    assert keras_model_path.read_bytes() == original_bytes
    assert "Held-out accuracy: " in output

    [command] = (line for line in output.splitlines() if line.strip().startswith("tfrobust check"))
    check_flags = ["--checks=corruptions", "--corruption_suite=common", "--corruption_draws=300", "--limit=200"]
    assert cli(*shlex.split(command)[1:], *check_flags, f"--out={tmp_path}/report")[0] == 0
    report = tfrobust.Report.load(tmp_path / "report")
    assert abs(report.figures("run #2")["accuracy_change"]) < 0.1
    assert "gaussian_noise" in report.models["run #2"]["corruptions"]["augmented_kinds"]

    assert cli("train", f"--flagfile={output_directory}/train.flags", f"--out={tmp_path}/rerun")[0] == 0
    trained_model = keras.models.load_model(output_directory / "model.keras")
    rerun_model = keras.models.load_model(tmp_path / "rerun/model.keras")
    assert_weights_equal(rerun_model.get_weights(), trained_model.get_weights())
    assert trained_model(kit.load_digits(count=3)[0]).numpy().sum(1) == pytest.approx(1, abs=1e-5)


def test_in_memory_model_is_unchanged_and_its_preprocessing_is_applied_and_stored(keras_model_path, tmp_path):
    model = keras.Sequential(
        [keras.Input((28, 28, 1)), keras.layers.Rescaling(1 / 255), keras.models.load_model(keras_model_path)]
    )
    original_weights = model.get_weights()
    original_config = model.get_config()
    dataset = kit.load_digits("train")
    with pytest.raises(tfrobust.InputError, match="0:255"):
        tfrobust.train(dataset, model=model, input_range=(0, 1), **ONE_EPOCH_OPTIONS)
    trained_model = tfrobust.train(dataset, tmp_path, model=model, input_range=(0, 255), **ONE_EPOCH_OPTIONS)
    assert_weights_equal(model.get_weights(), original_weights)
    assert model.get_config() == original_config
    assert not model.compiled
    assert (trained_model.get_weights()[0] != original_weights[0]).any()
    accuracy = compute_accuracy(trained_model, max_pixel_value=255)
    assert accuracy > 0.85
    models = {"file": tmp_path, "in_memory": trained_model}
    report = tfrobust.check(models, kit.load_digits(dtype=np.uint8), **kit.FAST_CHECK_OPTIONS)
    assert [report.figures(name)["accuracy"] for name in report.models] == [accuracy] * 2
    assert get_attached_record(trained_model).held_out == []  # The base model may have been trained on any image.


def test_new_classes_train_a_new_head_with_one_pass_through_the_frozen_backbone(
    keras_model_path, tmp_path, monkeypatch
):
    data_directory = write_digit_directories(tmp_path / "data", ["c", "a", "b"], 900)
    original_read = ImageDataset.read
    read_counts = []

    def read_and_count(*args):
        images = original_read(*args)
        read_counts.append(len(images))
        return images

    monkeypatch.setattr(ImageDataset, "read", read_and_count)
    options = {"model": keras_model_path, "freeze": True, "head": "evidential", "layers": "flipout", "quiet": True}
    with pytest.raises(tfrobust.InputError, match="the range cannot be inferred from accuracy"):
        tfrobust.train(data_directory, **options)
    read_counts.clear()
    trained_model = tfrobust.train(data_directory, input_range=(0, 1), **options)
    assert len(trained_model.history.epoch) == 20
    assert sum(read_counts) <= 1.2 * len(list(data_directory.glob("*/*.png")))
    assert get_attached_record(trained_model).class_names == ["a", "b", "c"]
    assert get_attached_record(trained_model).held_out
    convolution = trained_model.get_layer("conv")
    assert_weights_equal(
        convolution.get_weights(), keras.models.load_model(keras_model_path).get_layer("conv").get_weights()
    )
    assert compute_accuracy(trained_model, output_indices=[2, 0, 1]) > 0.9
    assert convolution.trainable


def test_specified_classes_preserve_the_output_order_and_the_weights_of_existing_classes(keras_model_path, tmp_path):
    options = {"model": keras_model_path, "input_range": (0, 1), "learning_rate": 1e-9, **ONE_EPOCH_OPTIONS}
    class_names = SORTED_CLASS_NAMES[::-1]
    data_directory = write_digit_directories(tmp_path / "all", [name.upper() for name in class_names], 300)
    with pytest.raises(tfrobust.InputError, match="another order"):
        tfrobust.train(data_directory, **options)
    same_class_model = tfrobust.train(data_directory, classes=class_names, **options)
    assert get_attached_record(same_class_model).class_names == class_names
    assert same_class_model.history.history["accuracy"][0] > 0.8

    data_directory = write_digit_directories(tmp_path / "added", [*class_names[:2], "zucchini"])
    added_class_model = tfrobust.train(data_directory, classes=class_names, **options)
    assert get_attached_record(added_class_model).class_names == ["pear", "plum", "zucchini"]
    assert compute_accuracy(added_class_model, output_indices=[1, 0]) > 0.9


def test_fine_tuned_model_inherits_trained_ids_head_and_augmentation(tmp_path):
    images, labels = kit.load_digits("train", 500)
    base_options = {"network": "mlp", "head": "evidential", "noise": 0.1, **ONE_EPOCH_OPTIONS}
    base_model = tfrobust.train((images[:300], labels[:300]), tmp_path / "base", **base_options)
    fine_tuning_options = {"model": tmp_path / "base", "seed": 3, "trust_inputs": True, **ONE_EPOCH_OPTIONS}
    tfrobust.train((images[200:], labels[200:]), tmp_path / "fine_tuned", **fine_tuning_options)
    base_record = get_attached_record(base_model)
    fine_tuned = load_tensorflow_model(tmp_path / "fine_tuned")
    record = fine_tuned.training
    ids = open_source((images, labels)).read("train").ids
    assert len(base_record.trained_ids) == 285
    assert set(base_record.trained_ids) | set(base_record.held_out_ids) == set(ids[:300])
    assert set(base_record.trained_ids) < set(record.trained_ids)
    assert not set(record.trained_ids) & set(record.held_out_ids)
    assert set(record.held_out_ids) == set(ids[200:][record.held_out])
    assert len(record.held_out) == 15
    assert "gaussian_noise" in record.augmented_kinds
    assert fine_tuned.model.layers[-1].name == "tfrobust_head_evidential"

    # After a change to the weights, the held-out images may have been trained on.
    base_model.layers[-1].bias.assign_add(np.ones(10))
    assert len(get_attached_record(base_model).trained_ids) == 285
    assert not len(get_attached_record(base_model).held_out_ids)


def test_batch_normalization_statistics_converge_in_a_short_run():
    images, labels = kit.load_digits("train", 600)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(32),
            keras.layers.BatchNormalization(momentum=0.999),
            keras.layers.ReLU(),
            keras.layers.Dense(10),
        ]
    )
    options = {"input_range": (0, 255), "trust_inputs": True, "learning_rate": 0.01, "epochs": 3, "quiet": True}
    trained_model = tfrobust.train((images, labels), model=model, **options)
    dense, batch_norm = trained_model.layers[2:4]
    activations = dense(255 * images.reshape(600, -1)).numpy()
    assert (np.abs(batch_norm.moving_mean.numpy() - activations.mean(0)) < 0.5 * activations.std(0)).all()
    assert batch_norm.momentum == 0.999
    assert batch_norm.moving_variance.numpy().min() > 1000


@pytest.mark.parametrize(
    "options", [{"freeze": True}, {"augment": "photo", "adversarial": 0.05, "adversarial_steps": 2}]
)
def test_resumed_fine_tuning_matches_an_uninterrupted_run(keras_model_path, tmp_path, options):
    options = {"model": keras_model_path, "epochs": 2, "checkpoint_seconds": 0, "quiet": True, **options}
    dataset = kit.load_digits("train")
    with pytest.raises(KeyboardInterrupt):
        tfrobust.train(dataset, tmp_path, callbacks=[Interrupt(7)], **options)
    modified_model = keras.models.load_model(keras_model_path)
    modified_model.layers[-1].bias.assign_add(np.ones(10))
    with pytest.raises(tfrobust.InputError, match="the hash of the model was"):
        tfrobust.train(dataset, tmp_path, **options | {"model": modified_model})
    resumed_model = tfrobust.train(dataset, tmp_path, callbacks=[Interrupt(4)], **options)
    uninterrupted_model = tfrobust.train(dataset, **options)
    assert_weights_equal(resumed_model.get_weights(), uninterrupted_model.get_weights())


def test_saved_model_is_rejected(keras_model_path, tmp_path):
    keras.models.load_model(keras_model_path).export(tmp_path / "saved_model", verbose=False)
    with pytest.raises(tfrobust.InputError, match="Only a Keras model can be trained"):
        tfrobust.train(kit.load_digits(), model=tmp_path / "saved_model")


def test_overwriting_the_base_model_is_rejected(trained_model_path):
    with pytest.raises(tfrobust.InputError, match="would replace it"):
        tfrobust.train(kit.load_digits(), trained_model_path.parent, model=trained_model_path, overwrite=True)


def test_equal_number_of_different_classes_gets_a_new_output_layer(keras_model_path):
    images, labels = kit.load_digits("train", 600)
    output_indices = (np.arange(10) + 3) % 10
    options = {"model": keras_model_path, "freeze": True, "trust_inputs": True, "epochs": 5, "quiet": True}
    trained_model = tfrobust.train((images, output_indices[labels]), **options)
    assert trained_model.history.history["loss"][0] < np.log(10)
    assert compute_accuracy(trained_model, output_indices=output_indices) > 0.8
