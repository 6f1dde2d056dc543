"""Data and small models that the tests share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfrobust
from tfrobust.data.loading import SAMPLES

ROOT = Path(__file__).parent.parent
FAST_CHECK_OPTIONS = {"checks": ["clean", "coverage"], "quiet": True}
SMALL_SAMPLE_OPTIONS = {"corruption_draws": 300, "radius_images": 16, "quiet": True}


def load_digits(split="test", count=300, dtype=np.float32):
    """Returns `count` images `[N,28,28,1]`, as floats from 0 to 1 or as uint8, and their labels."""
    with np.load(SAMPLES["sample:mnist"]) as sample:
        images = sample[f"x_{split}"]
        labels = sample[f"y_{split}"]
    rows = np.random.default_rng(0).permutation(len(images))[:count]
    images = images[rows].reshape(-1, 28, 28, 1)
    return (images if dtype == np.uint8 else (images / 255).astype(dtype)), labels[rows].astype(int)


def load_clothes(count=200):
    with np.load(SAMPLES["sample:fashion"]) as sample:
        return sample["x"][:count].reshape(-1, 28, 28, 1) / np.float32(255)


def build_small_cnn(keras, first=(), shape=(28, 28, 1), **options):
    """Builds a CNN with `keras` (Keras 3 or tf_keras). The `first` layers convert its input to 28×28×1."""
    layers = keras.layers
    body = [
        layers.Conv2D(8, 5, strides=2, activation="relu", name="conv"),
        layers.MaxPooling2D(name="pool"),
        layers.Flatten(name="flat"),
        layers.Dense(32, activation="relu", name="hidden"),
        layers.Dropout(0.2, name="drop"),
        layers.Dense(10, activation="softmax", name="scores"),
    ]
    return keras.Sequential([keras.Input(shape, **options), *first, *body])


def save_session_model(path, build, on_load=lambda: None):
    """Writes a TensorFlow 1 SavedModel of `build(images)`. `on_load` makes the operation that loading it runs."""
    import tensorflow.compat.v1 as v1

    v1.disable_control_flow_v2()
    try:
        with v1.Graph().as_default(), v1.Session() as session:
            images = v1.placeholder(v1.float32, [None, 28, 28, 1])
            scores = build(images)
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(path), {"image": images}, {"p": scores}, on_load())
    finally:
        v1.enable_control_flow_v2()


def build_fixed_logits_model(logits):
    """Returns a linear model, and the 4×4 images for which it outputs `logits` (up to 16 rows)."""
    import keras

    logits = np.asarray(logits, np.float32)
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(logits.shape[1])])
    model.set_weights([np.pad(logits, ((0, 16 - len(logits)), (0, 0))), np.zeros(logits.shape[1])])
    return model, np.eye(16, dtype=np.float32)[: len(logits)].reshape(-1, 4, 4, 1)


def check_model(model, data=None, **settings):
    """Returns the report entry of `model`. By default only the fast checks run."""
    settings = FAST_CHECK_OPTIONS | {"input_range": (0, 1)} | settings
    return tfrobust.check({"it": model}, load_digits() if data is None else data, **settings).models["it"]


def get_metric_values(entry):
    return {key: estimate["value"] for key, estimate in entry["metrics"].items()}


def assert_same_metrics(first, second, tolerance=1e-4):
    """Compares two report entries, ignoring latency and size, which depend on the file and the machine."""
    first, second = (get_metric_values(entry) | {"latency_ms": 0, "size_mb": 0} for entry in (first, second))
    assert first == pytest.approx(second, rel=tolerance, abs=tolerance)


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text(), parse_constant=pytest.fail)


def run_python(code, *arguments, **options):
    """Runs code in a new process, and returns what it printed."""
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def write_class_directories(root, images, names):
    """Writes images from 0 to 1 as PNG files, each into the directory of its name."""
    from PIL import Image

    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (root / str(name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(image * 255).astype(np.uint8).squeeze()).save(root / str(name) / f"{index}.png")
    return root
