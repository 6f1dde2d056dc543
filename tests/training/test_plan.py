"""`train` resolves input layouts, label columns and class files as `check` does."""

import keras
import numpy as np
import pytest
from PIL import Image

import tfrobust
from tests import kit


@pytest.mark.parametrize(("input_shape", "image_size"), [((3, 3, 3), 3), ((108,), 6)])
def test_data_format_is_applied_and_stored(input_shape, image_size, tmp_path):
    labels = np.arange(400) % 2
    images = np.random.default_rng(0).uniform(0, 0.3, (400, image_size, image_size, 3)).astype("float32")
    images[labels == 1, :, :, 0] += 0.7
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(2)])
    options = {"data_format": "channels_first", "trust_inputs": True, "shift": 0, "learning_rate": 0.05, "quiet": True}
    trained_model = tfrobust.train((images[:300], labels[:300]), tmp_path, model=model, **options)

    planar_images = images[300:].transpose(0, 3, 1, 2).reshape(-1, *input_shape)
    assert trained_model(planar_images).numpy().argmax(axis=1).tolist() == labels[300:].tolist()
    report = tfrobust.check({"model": tmp_path}, (images[300:], labels[300:]), **kit.FAST_CHECK_OPTIONS)
    assert report.figures("model")["accuracy"] == 1


def test_label_column_and_class_file_are_stored_in_the_flagfile(cli, tmp_path):
    rows = ["filename,kind,site"]
    for index in range(40):
        Image.new("L", (4, 4), index * 6).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{['label', 'null'][index // 20]},{'abc'[index % 3]}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    (tmp_path / "classes.txt").write_text("label\nnull\n")
    flags = [f"--dataset={tmp_path}/table.csv", f"--classes={tmp_path}/classes.txt", "--network=mlp", "--epochs=1"]
    status, output, errors = cli("train", *flags, "--label_column=kind", f"--out={tmp_path}/run")
    assert status == 0, errors
    assert "--label_column=kind" in output
    assert {"--label_column=kind", "--classes=label,null"} <= set((tmp_path / "run/train.flags").read_text().split())
