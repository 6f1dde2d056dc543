"""Class names and normalization in TFLite and ONNX files, stored as their publishers store them."""

import json
import zipfile

import flatbuffers
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from scipy import special

from tests import kit
from tests.backends.models import open_test_model
from tests.backends.onnx_files import save_linear_onnx
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.litert import serialize_tflite
from tfrobust.core.errors import InputError

NAMES = ["ant", "bee", "wasp", "moth"]
GENERATOR = np.random.default_rng(0)
PIXELS = GENERATOR.integers(0, 256, (60, 2, 2, 3))
KERNEL = GENERATOR.normal(size=(12, 4)).astype(np.float32)
MEAN = [120.0, 110.0, 100.0]
STD = [60.0, 50.0, 70.0]
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": [2, 2], "names": dict(enumerate(NAMES))}


def convert_linear_model(input_type=None, calibration_inputs=()):
    function = tf.function(lambda images: tf.reshape(images, [1, 12]) @ KERNEL, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function(tf.zeros((1, 2, 2, 3)))]
    )
    if input_type:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([np.float32(image[None])] for image in calibration_inputs)
        converter.inference_input_type = input_type
    return converter.convert()


def build_metadata(mean, std, label_file):
    """Builds a `ModelMetadata` flatbuffer. Tables are dictionaries by field index, and integers are enum values."""
    builder = flatbuffers.Builder()

    def add_value(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            offsets = [add_value(item) for item in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        offsets = {index: add_value(field) for index, field in value.items() if not isinstance(field, int)}
        builder.StartObject(8)
        for index, field in value.items():
            if index in offsets:
                builder.PrependUOffsetTRelativeSlot(index, offsets[index], 0)
            else:
                builder.PrependUint8Slot(index, field, 0)
        return builder.EndObject()

    input_tensor = {4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]}
    output_tensor = {6: [{0: "readme.txt", 2: 1}, {0: label_file, 2: 2}]}
    builder.Finish(add_value({3: [{2: [input_tensor], 3: [output_tensor]}]}), file_identifier=b"M001")
    return builder.Output()


def save_tflite(path, content, files, metadata=None):
    if metadata:
        model = schema.ModelT.InitFromPackedBuf(content)
        model.metadata = [schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers))]
        model.buffers.append(schema.BufferT(data=np.frombuffer(metadata, np.uint8)))
        content = serialize_tflite(model)
    path.write_bytes(content)
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def save_with_normalization(path, content, mean, std):
    files = {"readme.txt": "text", "labels_fr.txt": "a\nb\nc\nd", "en.txt": "\r\n".join(NAMES) + "\r\n"}
    return save_tflite(path, content, files, build_metadata(mean, std, "en.txt"))


def check_against_inputs(path, inputs, directory, tolerance=1e-4, **settings):
    """Checks image files labeled by the model's predictions for `inputs`, and asserts the NLL that those give."""
    logits = inputs.reshape(-1, 12) @ KERNEL
    dataset = kit.write_class_directories(directory / "images", PIXELS / 255, np.array(NAMES)[logits.argmax(axis=1)])
    entry = kit.check_model(path, dataset, **{"input_range": None, "checks": "clean"} | settings)
    expected_nll = -special.log_softmax(logits, axis=1).max(axis=1).mean()
    assert kit.get_metric_values(entry)["nll"] == pytest.approx(expected_nll, abs=tolerance)
    assert list(entry["class_names"]) == NAMES
    return entry


@pytest.fixture(scope="module")
def float_model():
    return convert_linear_model()


@pytest.mark.parametrize(("mean", "std"), [([127.5], [127.5]), ([0], [255]), ([0], [1]), (MEAN, STD)])
def test_tflite_normalization_and_labels_are_used(mean, std, float_model, tmp_path):
    path = save_with_normalization(tmp_path / "model.tflite", float_model, mean, std)
    entry = check_against_inputs(path, (PIXELS - mean) / std, tmp_path)
    assert "(from the model); 4 classes in the model's stored order" in entry["description"]


@pytest.mark.parametrize(
    ("input_type", "calibration", "embedded"),
    [
        (tf.uint8, (MEAN, STD), (MEAN, STD)),
        (tf.int8, (MEAN, STD), (MEAN, STD)),
        (tf.uint8, ([127.5], [127.5]), ([127.5], [127.5])),
        pytest.param(tf.uint8, ([0], [255]), ([127.5], [127.5]), id="bytes_override_contradictory_metadata"),
    ],
)
def test_quantized_tflite_is_normalized_once(input_type, calibration, embedded, tmp_path):
    inputs = (PIXELS - calibration[0]) / calibration[1]
    path = save_with_normalization(tmp_path / "model.tflite", convert_linear_model(input_type, inputs), *embedded)
    check_against_inputs(path, inputs, tmp_path, tolerance=0.02)


@pytest.mark.parametrize("max_value", [1, 255])
def test_flags_replace_embedded_values(max_value, float_model, tmp_path):
    metadata = build_metadata(MEAN, STD, "labels.txt")
    path = save_tflite(tmp_path / "model.tflite", float_model, {"labels.txt": "a\nb"}, metadata)
    entry = check_against_inputs(path, PIXELS / 255 * max_value, tmp_path, input_range=(0, max_value), classes=NAMES)
    assert f"pixels from 0 to {max_value} (user-specified); 4 classes in the specified order" in entry["description"]


@pytest.mark.parametrize(
    ("files", "input_range"),
    [
        ({"labels.txt": "\n".join(NAMES)}, (0, 1)),
        ({"labels.txt": "0 ant\n1 bee\n2 wasp\n3 moth\n"}, (0, 1)),
        ({"metadata.json": json.dumps(ULTRALYTICS)}, None),
        ({"temp_meta.txt": str(ULTRALYTICS)}, None),
    ],
)
def test_tflite_archive_without_a_flatbuffer_is_read(files, input_range, float_model, tmp_path):
    path = save_tflite(tmp_path / "model.tflite", float_model, files)
    check_against_inputs(path, PIXELS / 255, tmp_path, input_range=input_range)


@pytest.mark.parametrize(
    ("properties", "inputs"),
    [
        ({key: str(value) for key, value in ULTRALYTICS.items()}, PIXELS / 255),
        (
            {
                "labels": ",".join(NAMES),
                "Image.NominalPixelRange": "NominalRange_0_255",
                "Image.BitmapPixelFormat": "Bgr8",
            },
            PIXELS[..., ::-1],
        ),
        (
            {
                "classes": json.dumps(NAMES),
                "Image.NominalPixelRange": "Normalized_0_1",
                "CustomVision.Preprocess.NormalizeMean": "[0.5, 0.4, 0.3]",
                "CustomVision.Preprocess.NormalizeStd": "[1.0, 0.5, 1.0]",
            },
            (PIXELS / 255 - [0.5, 0.4, 0.3]) / [1, 0.5, 1],
        ),
        ({"id2label": json.dumps(dict(enumerate(NAMES))), "mean": str(MEAN), "std": str(STD)}, (PIXELS - MEAN) / STD),
    ],
)
def test_onnx_properties_are_used(properties, inputs, tmp_path):
    check_against_inputs(save_linear_onnx(tmp_path / "model.onnx", "N,2,2,3", KERNEL, properties), inputs, tmp_path)


def test_ultralytics_metadata_gives_the_size_of_a_dynamic_input(tmp_path):
    properties = {key: str(value) for key, value in ULTRALYTICS.items()}
    model = open_test_model(save_linear_onnx(tmp_path / "model.onnx", "N,3,H,W", KERNEL, properties), DataInfo(None, 3))
    assert model.info.preprocessing.to_geometry(model.info.shape) == ((2, 2, 3), "bilinear", "crop")


def test_description_reports_preprocessing_sources(tmp_path):
    properties = {"names": str(NAMES), "Image.BitmapPixelFormat": "Bgr8"}
    path = save_linear_onnx(tmp_path / "model.onnx", "N,2,2,3", KERNEL, properties)
    entry = check_against_inputs(path, PIXELS[..., ::-1] / 255, tmp_path, input_range=(0, 1))
    assert "pixels from 0 to 1 (user-specified) in BGR order (from the model)" in entry["description"]


@pytest.mark.parametrize(
    ("properties", "flag"),
    [
        ({"names": "['ant', 'bee', 'wasp']"}, "--classes"),
        ({"names": "{0: 'ant', 2: 'bee'}"}, "--classes"),
        ({"names": "[" * 10_000}, "--classes"),
        ({"names": str(NAMES), "mean": "1", "std": "0"}, "--input_range"),
    ],
)
def test_unusable_metadata_stops_until_a_flag_replaces_it(properties, flag, tmp_path):
    path = save_linear_onnx(tmp_path / "model.onnx", "N,2,2,3", KERNEL, properties)
    with pytest.raises(InputError, match="metadata") as error_info:
        check_against_inputs(path, PIXELS / 255, tmp_path)
    assert flag in error_info.value.message
    check_against_inputs(path, PIXELS / 255, tmp_path, input_range=(0, 1), classes=NAMES)


def test_embedded_text_is_never_evaluated(tmp_path):
    properties = {"names": f"[open({str(tmp_path / 'marker')!r}, 'w').name]"}
    with pytest.raises(InputError, match="not a list of class names"):
        open_test_model(save_linear_onnx(tmp_path / "model.onnx", "N,2,2,3", KERNEL, properties), DataInfo((2, 2), 3))
    assert not (tmp_path / "marker").exists()
