import io
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import special

import tfrobust
from tests import kit
from tests.exporting.exports import CLASS_NAMES, IMAGES, LABELS, build_linear_model, load_signatures


def assert_outputs_equal(actual, expected):
    for name, values in actual.items():
        if values.dtype.kind == "f":
            assert values == pytest.approx(expected[name], abs=1e-4)
        else:
            np.testing.assert_array_equal(values, expected[name])


def convert_and_run_tflite(directory, images):
    """Converts the SavedModel in `directory` to TFLite as a user would, and runs it on `images`."""
    from ai_edge_litert.interpreter import Interpreter

    content = tf.lite.TFLiteConverter.from_saved_model(str(directory), signature_keys=["serving_default"]).convert()
    return Interpreter(model_content=content).get_signature_runner()(images=images)


def test_plain_tensorflow_runs_every_signature(exported):
    code = """
import json, sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
pixels = tf.zeros([3, 40, 50, 3], tf.uint8)
inputs = {"serving_default": tf.zeros([3, 28, 28, 1]), "serve_uint8": pixels, "serve_bytes": tf.io.encode_png(pixels)}
outputs = [model.signatures[name](images=inputs[name]) for name in model.signatures]
assert "tfrobust" not in sys.modules
print(json.dumps([{name: [tensor.dtype.name, *tensor.shape] for name, tensor in row.items()} for row in outputs]))
"""
    expected = {
        "label": ["int64", 3],
        "probabilities": ["float32", 3, 10],
        "confidence": ["float32", 3],
        "distance": ["float32", 3],
        "accept": ["bool", 3],
        "logits": ["float32", 3, 10],
        "features": ["float32", 3, 32],
        "class_name": ["string", 3],
        "reason": ["string", 3],
        "plausible": ["bool", 3, 10],
    }
    assert json.loads(kit.run_python(code, exported[0])) == [expected] * 3


def test_outputs_use_temperature_thresholds_and_class_names(exported, keras_model_path):
    _, record, serve = exported
    probabilities = keras.models.load_model(keras_model_path)(IMAGES).numpy()
    outputs = serve(IMAGES)
    assert (outputs["label"] == probabilities.argmax(1)).all()
    assert [name.decode() for name in outputs["class_name"]] == [
        CLASS_NAMES[label] for label in probabilities.argmax(1)
    ]
    assert outputs["probabilities"] == pytest.approx(
        special.softmax(np.log(probabilities) / record.temperature, 1), abs=1e-4
    )
    is_low_confidence = outputs["confidence"] < record.min_confidence
    is_distant = outputs["distance"] > record.max_distance
    assert (outputs["accept"] == ~(is_low_confidence | is_distant)).all()
    assert record.images == 960
    assert (
        outputs["reason"] == np.select([is_distant, is_low_confidence], [b"unfamiliar", b"low_confidence"], b"")
    ).all()
    is_probable = outputs["probabilities"] >= np.exp(record.class_min_log_probability)
    assert (outputs["plausible"] == is_probable | np.eye(10, dtype=bool)[outputs["label"]]).all()


def test_out_of_range_pixels_are_rejected(exported):
    hot_pixel_images = IMAGES[:5].copy()
    hot_pixel_images[:, 0, 0] = 3
    outputs = exported[2](
        np.concatenate(
            [
                IMAGES[:50] * 255,
                IMAGES[:50] * 2 - 1,
                IMAGES[:50] - 0.13,
                IMAGES[:1] * np.nan,
                hot_pixel_images,
                IMAGES[:9],
            ]
        )
    )
    assert set(outputs["reason"][:-9]) == {b"pixels_out_of_range"}
    assert not outputs["accept"][:-9].any()
    assert_outputs_equal({name: values[-9:] for name, values in outputs.items()}, exported[2](IMAGES[:9]))


@pytest.mark.parametrize("method", ["bicubic", "lanczos5"])
def test_resizing_overshoot_is_clipped(exported, method):
    images = tf.image.resize(tf.image.resize(IMAGES[:200], (40, 40), "nearest"), (28, 28), method).numpy()
    assert images.max() > 1.05
    assert images.min() < -0.05
    assert_outputs_equal(exported[2](images), exported[2](images.clip(0, 1)))


@pytest.mark.parametrize("size", [(20, 20), (56, 56), (14, 56)])
def test_float_image_of_wrong_size_is_rejected(exported, size):
    outputs = exported[2](tf.image.resize(IMAGES[:20], size))
    assert outputs["accept"].tolist() == [False] * 20
    assert set(outputs["reason"]) == {b"wrong_size"}


def test_uint8_images_and_files_are_preprocessed_as_checked(exported):
    serve = exported[2]
    pixels = np.rint(tf.image.resize(IMAGES[:20], (56, 70)).numpy() * 255).astype(np.uint8)
    expected = serve(tf.image.resize(pixels, (28, 28)) / 255)
    assert expected["accept"].mean() > 0.5
    assert_outputs_equal(serve(pixels, "serve_uint8"), expected)
    assert_outputs_equal(serve(pixels.repeat(3, axis=3), "serve_uint8"), expected)
    files = [io.BytesIO() for _ in pixels]
    tags = Image.Exif()
    tags[0x0112] = 6
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(np.rot90(image[..., 0])).save(file, "PNG", exif=tags)
    outputs = serve([files[0].getvalue()[:90], *(file.getvalue() for file in files)], "serve_bytes")
    assert_outputs_equal({name: values[1:] for name, values in outputs.items()}, expected)
    unreadable_outputs = [outputs[name][0] for name in ("accept", "reason", "label", "class_name", "confidence")]
    assert unreadable_outputs == [False, b"unreadable_file", -1, b"", 0]


def test_empty_batch(exported):
    empty_inputs = {
        "serving_default": IMAGES[:0],
        "serve_uint8": np.zeros((0, 9, 9, 3), np.uint8),
        "serve_bytes": np.array([], "S"),
    }
    for signature, inputs in empty_inputs.items():
        outputs = exported[2](inputs, signature)
        assert outputs["probabilities"].shape == (0, 10)
        assert outputs["reason"].shape == (0,)


def test_runs_in_keras_layer_and_v1_session(exported):
    directory = str(exported[0])
    expected = exported[2](IMAGES[:3])
    assert (
        np.asarray(keras.layers.TFSMLayer(directory, "serving_default")(IMAGES[:3])["label"]) == expected["label"]
    ).all()
    files = [b"broken", *tf.io.encode_png(np.rint(IMAGES[:3] * 255).astype(np.uint8)).numpy()]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], directory).signature_def

        def run(name, inputs):
            fetches = {key: info.name for key, info in signatures[name].outputs.items()}
            return session.run(fetches, {signatures[name].inputs["images"].name: inputs})

        assert_outputs_equal(run("serving_default", IMAGES[:3]), expected)
        assert run("serve_bytes", files)["label"].tolist() == [-1, *expected["label"]]


def test_stores_weights_once_and_no_individual_activations(exported, keras_model_path):
    content = (exported[0] / "saved_model.pb").read_bytes()
    features = exported[2](IMAGES[:1200])
    assert content.count(keras.models.load_model(keras_model_path).get_layer("hidden").get_weights()[0].tobytes()) == 1
    assert features["distance"].min() > 1e-3  # An image whose activations were stored would have distance 0.


def test_mc_dropout_is_batch_independent_and_converts_to_tflite(keras_model_path, tmp_path):
    tfrobust.export(
        keras_model_path, (IMAGES[:400], LABELS[:400]), tmp_path, max_error=0.1, mc_dropout=True, samples=4, quiet=True
    )
    serve = load_signatures(tmp_path)
    batch_outputs = serve(IMAGES[:8])
    assert_outputs_equal({name: values[::-1] for name, values in serve(IMAGES[7::-1]).items()}, batch_outputs)
    assert_outputs_equal(serve(IMAGES[5:6]), {name: values[5:6] for name, values in batch_outputs.items()})
    assert_outputs_equal(convert_and_run_tflite(tmp_path, IMAGES[:8]), batch_outputs)
    assert serve(IMAGES[:8], "samples")["logits"].std(axis=1).min() > 0
    assert serve(IMAGES[:0])["label"].shape == (0,)
    expected = kit.get_metric_values(kit.check_model(keras_model_path, mc_dropout=True, samples=4))["nll"]
    assert kit.get_metric_values(kit.check_model(tmp_path))["nll"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_model_without_hidden_layers_serves_any_batch_size(tmp_path, batch_size):
    model = build_linear_model(batch_size=batch_size)
    record = tfrobust.export(model, (IMAGES[:300], LABELS[:300]), tmp_path, max_error=0.25, quiet=True)
    serve = load_signatures(tmp_path)
    assert record.max_distance is None
    assert "no distance threshold" in str(record)
    assert serve(IMAGES[:0])["features"].shape == (0, 1)
    assert serve(IMAGES[:9])["logits"] == pytest.approx(IMAGES[:9].reshape(9, -1) @ model.get_weights()[0], abs=1e-4)
    assert "no hidden" in kit.check_model(tmp_path, (IMAGES[:20], LABELS[:20]))["skipped"]["coverage"]
    if batch_size is None:
        assert_outputs_equal(convert_and_run_tflite(tmp_path, IMAGES[:9]), serve(IMAGES[:9]))


def test_uint8_data_range_is_applied_when_serving_and_monitoring(tmp_path):
    pixels = np.rint(IMAGES[:200] * 16).astype(np.uint8)
    settings = {"data_range": (0, 16), "input_range": (0, 1)}
    tfrobust.export(build_linear_model(), (pixels, LABELS[:200]), tmp_path, max_error=0.3, quiet=True, **settings)
    serve = load_signatures(tmp_path)
    expected = serve(pixels / np.float32(16))
    assert_outputs_equal(serve(pixels, "serve_uint8"), expected)
    assert_outputs_equal(serve(tf.io.encode_png(pixels), "serve_bytes"), expected)
    assert set(serve(pixels * 15, "serve_uint8")["reason"]) == {b"pixels_out_of_range"}
    monitored = tfrobust.monitor(tmp_path, pixels, quiet=True).images()
    assert monitored["confidence"].to_numpy() == pytest.approx(expected["confidence"], abs=1e-5)
