"""End-to-end tests of `train`: determinism, output files, model variants and the summary."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import special, stats

import tfrobust
from tests import kit
from tfrobust.backends.tensorflow.loading.loader import load_tensorflow_model
from tfrobust.config.training_choices import LAYER_FAMILIES, NETWORKS, OBJECTIVES
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.core.training_record import get_attached_record

FAST_TRAIN_OPTIONS = {"network": "mlp", "limit": 600, "epochs": 2, "precision": "float32", "quiet": True}
VARIANTS = {
    "plain-softmax": {"layers": "plain", "head": "softmax", "label_smoothing": 0.1},
    "sparse_vd-sigmoid": {"layers": "sparse_vd", "head": "sigmoid"},
    "flipout-evidential": {"layers": "flipout", "head": "evidential"},
    "flipout_head-abstain": {"layers": "flipout_head", "head": "abstain"},
    "plain-evidential": {"layers": "plain", "head": "evidential", "evidence": "softplus", "evidential_loss": "digamma"},
}
RELOAD_PROGRAM = """
import keras, numpy as np, pathlib, tfrobust
for path in pathlib.Path().glob("*/model.keras"):
    model = keras.models.load_model(path)
    np.savez(path.with_name("reloaded.npz"), *model.get_weights(), logits=model(np.load("images.npy")))
"""


def has_same_weights(model, other_model):
    return all(np.array_equal(*pair) for pair in zip(model.get_weights(), other_model.get_weights(), strict=True))


def write_digit_directories(root, class_names, image_count=120, split="train", transform=lambda image: image):
    for index, (image, label) in enumerate(zip(*kit.load_digits(split, image_count, np.uint8), strict=True)):
        (root / class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(transform(image[..., 0])).save(root / class_names[label] / f"{index}.png")


def test_seed_determines_weights():
    model = tfrobust.train("sample:mnist", seed=1, **FAST_TRAIN_OPTIONS)
    assert has_same_weights(model, tfrobust.train("sample:mnist", seed=1, **FAST_TRAIN_OPTIONS))
    assert not has_same_weights(model, tfrobust.train("sample:mnist", seed=2, **FAST_TRAIN_OPTIONS))


def test_written_flagfile_reproduces_weights(cli, tmp_path):
    directories = [tmp_path / "a #2", tmp_path / "b"]
    flagfile_flag = f"--flagfile={directories[0]}/train.flags"
    flags = ["--network=mlp", "--limit=500", "--epochs=1", "--optimizer=sgd", "--seed=4", "--data_range=0:255"]
    assert cli("train", "--dataset=sample:mnist", f"--out={directories[0]}", *flags)[0] == 0
    exit_status, _, stderr = cli("train", flagfile_flag)
    assert exit_status == 1
    assert "--overwrite" in stderr
    assert cli("train", flagfile_flag, f"--out={directories[1]}")[0] == 0
    assert has_same_weights(*(keras.models.load_model(directory / "model.keras") for directory in directories))
    file_names = {path.name for path in directories[0].glob("[!.]*")}
    assert file_names == {"model.keras", "probe.csv", "probe.png", "train.flags"}
    assert cli("train", flagfile_flag, "--overwrite")[0] == 0


@pytest.mark.parametrize("network", NETWORKS)
def test_mixed_precision_reduces_loss_and_returns_float32_model(network):
    model = tfrobust.train("sample:mnist", network=network, limit=150, epochs=2, precision="mixed_bfloat16", quiet=True)
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    assert model.history.history["loss"][1] < model.history.history["loss"][0]
    if network == "table1":
        assert model.layers[-1].kernel.shape == (3136, 10)


def test_evidential_head_learns_64_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(3200) % 64
    images = (rng.random((64, 8, 8))[labels] + rng.normal(0, 0.1, (3200, 8, 8))).clip(0, 1)
    model = tfrobust.train((images, labels), network="mlp", head="evidential", shift=0, epochs=6, quiet=True)
    assert model.history.history["probe_accuracy"][-1] > 0.9


def test_divergence_keeps_last_finite_checkpoint(tmp_path):
    with pytest.raises(tfrobust.InputError, match="Training diverged"):
        tfrobust.train("sample:mnist", tmp_path, optimizer="sgd", learning_rate=1e20, **FAST_TRAIN_OPTIONS)
    with np.load(tmp_path / "checkpoint.npz") as checkpoint:
        assert all(np.isfinite(checkpoint[key]).all() for key in checkpoint.files if key != "header")
    assert not (tmp_path / "model.keras").exists()


def test_overwrite_does_not_replace_user_files(tmp_path):
    (tmp_path / "probe.csv").write_text("user data")
    with pytest.raises(tfrobust.InputError, match=r"probe\.csv"):
        tfrobust.train("sample:mnist", tmp_path, overwrite=True, **FAST_TRAIN_OPTIONS)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"probe.csv": "user data"}


def test_concurrent_run_in_same_directory_raises(tmp_path):
    def start_second_run(epoch, logs):
        with ThreadPoolExecutor() as pool, pytest.raises(tfrobust.InputError, match="Another run"):
            pool.submit(tfrobust.train, "sample:mnist", tmp_path, seed=2, **FAST_TRAIN_OPTIONS).result()

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=start_second_run)
    tfrobust.train("sample:mnist", tmp_path, callbacks=[callback], **FAST_TRAIN_OPTIONS)
    assert "--seed=0" in (tmp_path / "train.flags").read_text().split()


def test_output_directory_and_case_variant_add_no_class(tmp_path):
    class_names = list("abcdefghij")
    write_digit_directories(tmp_path / "train", class_names)
    write_digit_directories(tmp_path / "test", [*class_names[:-1], "J"], 20, "test")
    for _ in range(2):
        model = tfrobust.train(tmp_path, tmp_path / "train/model", overwrite=True, **FAST_TRAIN_OPTIONS)
        assert model.output_shape == (None, 10)
        assert get_attached_record(model).class_names == class_names


def test_data_range_of_12_bit_images_is_stored_and_reused(tmp_path):
    write_digit_directories(tmp_path / "data", "0123456789", transform=lambda image: image.astype(np.uint16) * 16)
    tfrobust.train(tmp_path / "data", tmp_path / "run", data_range=(0, 4080), **FAST_TRAIN_OPTIONS)
    fine_tuned = tfrobust.train(tmp_path / "data", model=tmp_path / "run", trust_inputs=True, epochs=1, quiet=True)
    assert load_tensorflow_model(tmp_path / "run").training.data_range == (0, 4080)
    assert get_attached_record(fine_tuned).data_range == (0, 4080)


def test_specified_classes_and_resizing_are_applied_and_stored(tmp_path):
    write_digit_directories(tmp_path / "data", "jihgfedcba", 300)
    options = {"classes": [*"jihgfedcba", "x,y"], "image_size": "14:20", "fit": "pad", "resize": "area", "epochs": 6}
    model = tfrobust.train(tmp_path / "data", tmp_path / "run", learning_rate=0.03, **FAST_TRAIN_OPTIONS | options)
    expected_preprocessing = Preprocessing(size=(14, 20), resize="area", fit="pad", range=(0, 1))
    assert model.input_shape == (None, 14, 20, 1)
    assert model.output_shape == (None, 11)
    assert get_attached_record(model).preprocessing == expected_preprocessing
    report = tfrobust.check({"model": tmp_path / "run"}, kit.load_digits(), **kit.FAST_CHECK_OPTIONS)
    assert report.figures("model")["accuracy"] > 0.6
    assert f"--classes={tmp_path}/run/classes.json" in (tmp_path / "run/train.flags").read_text().split()


def test_variants_cover_every_layer_family_and_head():
    assert {options["layers"] for options in VARIANTS.values()} == set(LAYER_FAMILIES)
    assert {options["head"] for options in VARIANTS.values()} == set(OBJECTIVES)


@pytest.fixture(scope="module")
def trained_variants(tmp_path_factory):
    """The output directory and model of each variant, after a new process has reloaded it into `reloaded.npz`."""
    root = tmp_path_factory.mktemp("variants")
    variants = {
        name: (root / name, tfrobust.train("sample:mnist", root / name, limit=2000, epochs=3, quiet=True, **options))
        for name, options in VARIANTS.items()
    }
    np.save(root / "images.npy", kit.load_digits(count=7)[0])
    kit.run_python(RELOAD_PROGRAM, cwd=root)
    return variants


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_reloads_in_new_process(trained_variants, name):
    directory, model = trained_variants[name]
    with np.load(directory / "reloaded.npz") as reloaded:
        assert reloaded["logits"] == pytest.approx(model(kit.load_digits(count=7)[0]).numpy(), abs=1e-4)
        for index, weights in enumerate(model.get_weights()):
            np.testing.assert_array_equal(reloaded[f"arr_{index}"], weights)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_has_same_logits_and_metrics_after_export(trained_variants, name, tmp_path):
    directory, model = trained_variants[name]
    layer_family = VARIANTS[name]["layers"]
    images, _ = kit.load_digits(count=7)
    logits = model(images).numpy()
    tfrobust.export(directory, "sample:mnist", tmp_path, max_error=0.2, limit=400, samples=3, quiet=True)
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    for batch_size in (1, 7):
        outputs = serve(images=tf.constant(images[:batch_size]))
        assert outputs["logits"].numpy() == pytest.approx(logits[:batch_size], abs=1e-4)
        assert outputs["probabilities"].shape == (batch_size, 10)

    options = {"checks": "coverage,radius,ood", "ood": kit.load_clothes(50), "samples": 3, **kit.SMALL_SAMPLE_OPTIONS}
    entry, export_entry = tfrobust.check([directory, tmp_path], kit.load_digits(), **options).models.values()
    expected_metrics = kit.get_metric_values(entry)
    export_metrics = kit.get_metric_values(export_entry)
    assert entry["facts"]["head"].startswith(VARIANTS[name]["head"])
    assert entry["facts"]["samples"] == (3 if "flipout" in layer_family else 1)
    assert ("sparsity" in entry["facts"]) == (layer_family == "sparse_vd")
    assert expected_metrics["accuracy"] > 0.8
    assert {key: export_metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics, rel=1e-3, abs=1e-3)


def test_sigmoid_head_trains_independent_logits(trained_variants):
    """A softmax loss would center the logits on 0."""
    _, model = trained_variants["sparse_vd-sigmoid"]
    assert np.median(special.expit(model(kit.load_digits(count=7)[0]).numpy())) < 0.05


def test_noise_and_adversarial_training_improve_their_robustness_metrics():
    methods = {"plain": {}, "noise": {"noise": 0.5}, "adversarial": {"adversarial": 0.1, "adversarial_steps": 3}}
    common_options = FAST_TRAIN_OPTIONS | {"limit": 4000, "epochs": 4}
    models = {name: tfrobust.train("sample:mnist", **common_options, **options) for name, options in methods.items()}
    results = tfrobust.check(
        models,
        kit.load_digits(),
        checks=["corruptions", "radius"],
        corruption_suite="digits",
        corruption_kinds=["gaussian_noise", "impulse_noise"],
        radius_images=64,
        quiet=True,
    ).to_frame()
    assert results["corruption_accuracy"]["noise"] > results["corruption_accuracy"]["plain"] + 0.05
    assert results["radius_linf"].idxmax() == "adversarial"


def test_validation_accuracy_excludes_duplicates_of_training_images(cli, tmp_path):
    """The labels are random, so the model is correct on memorized images and at chance on the others."""
    images = np.random.default_rng(0).random((200, 8, 8, 1), np.float32)
    labels = np.random.default_rng(1).integers(10, size=200)
    rows = np.r_[0:200, 0:100, 0:100]
    np.savez(tmp_path / "data.npz", x=images[rows], y=labels[rows])
    flags = ["--network=mlp", "--shift=0", "--epochs=30", "--learning_rate=0.03", "--validation_fraction=0.2"]
    _, stdout, _ = cli("train", f"--dataset={tmp_path}/data.npz", f"--out={tmp_path}/run", *flags)
    loaded_model = load_tensorflow_model(tmp_path / "run")
    validation_rows = np.unique(rows[loaded_model.training.held_out])
    image_count = len(validation_rows)
    correct_count = np.sum(loaded_model.model(images[validation_rows]).numpy().argmax(1) == labels[validation_rows])
    low, high = stats.binomtest(correct_count, image_count).proportion_ci(method="wilson")
    interval = f"95% confidence interval {low:.4f} to {high:.4f}"
    assert f"{correct_count / image_count:.4f} on {image_count} images ({interval})." in stdout
    assert image_count < 40
    assert "--dataset=TEST_IMAGES" in stdout
    assert "Leakage inflates it" not in stdout


def test_summary_warns_if_all_validation_images_are_duplicates(capfd):
    images, labels = kit.load_digits(count=10)
    tfrobust.train((images.repeat(10, axis=0), labels.repeat(10)), network="mlp", epochs=1)
    assert "trained on all of these images, or on duplicates" in capfd.readouterr().err
