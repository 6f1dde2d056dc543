"""End-to-end tests of realistic data sources through `check` and `train`."""

import collections
import shutil

import numpy as np
import pytest
from PIL import Image

import tfrobust
from tests import kit
from tests.data.samples import write_file
from tfrobust.data.images import decoding
from tfrobust.data.loading import open_source, resolve_source_name
from tfrobust.data.stores import encoded_store

IMAGES, LABELS = kit.load_digits(count=120, dtype=np.uint8)


def test_bundled_sample_sizes():
    mnist = open_source("sample:mnist")
    sizes = [len(mnist.read("train")), len(mnist.read("test")), len(open_source("sample:fashion").read("test"))]
    assert sizes == [8000, 2000, 1000]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("no/such/folder/here", "does not exist"),
        ("data/labels.csv", "does not exist"),
        ("sample:mnst", "Did you mean 'sample:mnist'"),
        ("", "name is empty"),
        ({"x": IMAGES}, "from a dict"),
    ],
)
def test_invalid_source_raises(data, message):
    with pytest.raises(tfrobust.InputError, match=message):
        open_source(data)


def test_resolved_name_is_independent_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.zip").touch()
    names = [resolve_source_name(name) for name in ("d.zip/test", "sample:mnist", "kmnist")]
    assert names == [str(tmp_path / "d.zip/test"), "sample:mnist", "kmnist"]


def save_rotated(pixels, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path.with_suffix(".png"), exif=exif)


SAVERS = [
    lambda pixels, path: Image.fromarray(pixels).save(path.with_suffix(".PNG"), "PNG"),
    lambda pixels, path: Image.fromarray(pixels).convert("RGBA").save(path.with_suffix(".png")),
    lambda pixels, path: Image.fromarray(pixels).convert("P").save(path.with_suffix(".png")),
    lambda pixels, path: Image.fromarray(pixels.astype(np.uint16) * 257).save(path.with_suffix(".png")),
    lambda pixels, path: Image.fromarray(pixels).save(path.with_suffix(".webp"), lossless=True),
    lambda pixels, path: Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(path.with_suffix(".bmp")),
    lambda pixels, path: Image.fromarray(pixels).save(path.with_suffix(".JPG"), "PNG"),
    save_rotated,
]


def write_class_directories(root, savers=SAVERS[:1], name="{}"):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (root / name.format(label)).mkdir(parents=True, exist_ok=True)
        savers[index % len(savers)](image[..., 0], root / name.format(label) / f"画像 {index}")
    return root


def test_mixed_format_directory_matches_arrays(keras_model_path, tmp_path):
    test = write_class_directories(tmp_path / "test", SAVERS, "数字{}")
    write_class_directories(tmp_path / "train", name="数字{}")
    for directory in (tmp_path, test, test / "数字3"):
        (directory / ".ipynb_checkpoints").mkdir()
        SAVERS[0](IMAGES[0, ..., 0], directory / ".ipynb_checkpoints/copy")
        for hidden_name in (".DS_Store", "Thumbs.db", "._a.jpg"):
            (directory / hidden_name).write_text("clutter")
    class_names = [f"数字{label}" for label in range(10)]
    for source in (tmp_path, test):
        kit.assert_same_metrics(
            kit.check_model(keras_model_path, source, checks=["coverage"]),
            kit.check_model(keras_model_path, (IMAGES, LABELS), checks=["coverage"], classes=class_names),
        )
    (test / "数字3/broken.jpg").write_text("not an image")
    with pytest.raises(tfrobust.InputError, match=r"broken\.jpg"):
        kit.check_model(keras_model_path, tmp_path)


def test_missing_class_directory_does_not_shift_labels(keras_model_path, tmp_path):
    for root, name in ((tmp_path / "numbers", "{}"), (tmp_path / "words", "digit{}")):
        shutil.rmtree(write_class_directories(root, name=name) / name.format(2))
    assert kit.get_metric_values(kit.check_model(keras_model_path, tmp_path / "numbers"))["accuracy"] > 0.8
    with pytest.raises(tfrobust.InputError, match="9 class directories or names"):
        kit.check_model(keras_model_path, tmp_path / "words")


def test_directory_as_ood_set_and_training_set(keras_model_path, tmp_path):
    directory = write_class_directories(tmp_path / "d")
    results = kit.check_model(keras_model_path, ood=[directory / "3", directory], checks=["ood"])
    assert [ood_set["images"] for ood_set in results["ood"]["sets"].values()] == [np.sum(LABELS == 3), 120]
    assert tfrobust.train(directory, image_size=16, epochs=1, quiet=True).input_shape == (None, 16, 16, 1)


@pytest.mark.parametrize(
    ("data", "message"), [((IMAGES, LABELS + 1), "has the label 10"), ((IMAGES[:, :20], LABELS), "28×28×1")]
)
def test_arrays_incompatible_with_model_raise(keras_model_path, data, message):
    with pytest.raises(tfrobust.InputError, match=message):
        kit.check_model(keras_model_path, data)


def classify_brightness(images):
    """Returns logits for class 0 on dark `images`, and for class 1 on bright ones."""
    score = 16 * images.mean(axis=(1, 2, 3)) - 12
    return np.stack([-score, score], axis=1) / 2


def measure_accuracy(data, **settings):
    return kit.get_metric_values(kit.check_model(classify_brightness, data, checks=["clean"], **settings))["accuracy"]


def test_nearest_resizing_matches_load_img(tmp_path):
    write_file(tmp_path / "dark/0.png", np.zeros((8, 8), np.uint8))
    write_file(tmp_path / "striped/0.png", np.tile(np.uint8([0, 255]), (8, 4)))
    assert measure_accuracy(tmp_path, image_size=4) == 0.5
    assert measure_accuracy(tmp_path, image_size=4, resize="nearest") == 1


def test_stored_training_range_applies_to_12_bit_files(tmp_path):
    images_12_bit = np.rint(IMAGES[..., 0] / 255 * 4095).astype(np.uint16)
    for row, image in enumerate(images_12_bit):
        write_file(tmp_path / f"png/{LABELS[row]}/{row}.png", image)
    tfrobust.train((images_12_bit, LABELS), tmp_path / "m", network="mlp", epochs=1, data_range=(0, 4095), quiet=True)
    expected = kit.check_model(tmp_path / "m", (images_12_bit / 4095, LABELS))
    for settings in ({}, {"data_range": (0, 4095)}):
        kit.assert_same_metrics(kit.check_model(tmp_path / "m", tmp_path / "png", **settings), expected)


def test_ood_range_is_inferred_separately(keras_model_path):
    images, labels = kit.load_digits(count=400)
    results = [
        kit.get_metric_values(
            kit.check_model(
                keras_model_path,
                (images[:200] * 2 - 1, labels[:200]),
                ood=ood_images,
                data_range=(-1, 1),
                checks=["ood"],
            )
        )
        for ood_images in (images[200:] * 2 - 1, images[200:])
    ]
    assert results[0]["ood_auroc"] == pytest.approx(results[1]["ood_auroc"], abs=1e-3)
    assert results[0]["ood_auroc"] == pytest.approx(0.5, abs=0.1)


def test_output_directory_inside_dataset_is_not_a_class(tmp_path):
    directory = write_class_directories(tmp_path, name="n{}")
    for _ in range(2):
        model = tfrobust.train(directory, directory / "model", network="mlp", epochs=1, overwrite=True, quiet=True)
        assert model.output_shape == (None, 10)
    assert kit.check_model(directory / "model", directory, out=directory / "runs/a")["class_names"] == [
        f"n{index}" for index in range(10)
    ]
    assert len(open_source(directory).read("test")) == 120


def test_full_check_decodes_large_files_once(keras_model_path, tmp_path, monkeypatch):
    for row in range(12):
        write_file(
            tmp_path / f"{LABELS[row]}/{row}.jpg", np.asarray(Image.fromarray(IMAGES[row, ..., 0]).resize((600, 500)))
        )
    counts = collections.Counter()
    original_decode = decoding.decode
    monkeypatch.setattr(encoded_store, "_MAX_SMALL_IMAGE_BYTES", 1000)
    monkeypatch.setattr(
        decoding, "decode", lambda image, content: counts.update([content]) or original_decode(image, content)
    )
    tfrobust.check(keras_model_path, tmp_path, input_range=(0, 1), corruption_draws=60, radius_images=4, quiet=True)
    assert list(counts.values()) == [1] * 12
