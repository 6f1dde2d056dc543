import pickle
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from scipy import special

from tests.backends.models import PHOTOS, assert_close, get_open_error, open_test_model, predict_probabilities

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((5, 6, 8, 3), np.float32)
WEIGHTS = GENERATOR.normal(0, 0.3, (3 * 6 * 8, 4)).astype(np.float32)
LOGITS = IMAGES.transpose(0, 3, 1, 2).reshape(5, -1) @ WEIGHTS


def save_linear_model(
    path, *final_nodes, shape=("n", 3, 6, 8), input_type=onnx.TensorProto.FLOAT, outputs=("scores",), **save_options
):
    """Saves a channels-first linear model. `final_nodes` compute "scores" from "z"."""
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["z"]),
        *(final_nodes or [helper.make_node("Identity", ["z"], ["scores"])]),
    ]
    output_infos = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    input_info = helper.make_tensor_value_info("x", input_type, shape)
    graph = helper.make_graph(nodes, "model", [input_info], output_infos, [numpy_helper.from_array(WEIGHTS, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **save_options)
    return path


@pytest.mark.parametrize("batch_size", ["n", 1, 3])
@pytest.mark.parametrize("final_op", ["Identity", "Softmax", "LogSoftmax", "Sigmoid"])
def test_logits_are_read_before_final_activation(final_op, batch_size, tmp_path):
    path = save_linear_model(
        tmp_path / "m.onnx", helper.make_node(final_op, ["z"], ["scores"]), shape=(batch_size, 3, 6, 8)
    )
    model = open_test_model(path, PHOTOS)
    assert_close(model.forward(IMAGES)[0][0], LOGITS)
    assert_close(pickle.loads(pickle.dumps(model)).compute_class_scores(IMAGES), LOGITS)
    assert model.info.shape == (6, 8, 3)
    assert model.info.head == ("sigmoid" if final_op == "Sigmoid" else "softmax")


def test_decomposed_softmax_is_inferred_from_values(tmp_path):
    final_nodes = helper.make_node("LogSoftmax", ["z"], ["logs"]), helper.make_node("Exp", ["logs"], ["scores"])
    model = open_test_model(save_linear_model(tmp_path / "m.onnx", *final_nodes), PHOTOS)
    assert_close(predict_probabilities(model, IMAGES), special.softmax(LOGITS, axis=1))


def test_uint8_input_with_dynamic_size_and_multiple_outputs(tmp_path):
    options = {"shape": ("n", 3, "h", "w"), "input_type": onnx.TensorProto.UINT8, "outputs": ("scores", "flat")}
    path = save_linear_model(tmp_path / "m.onnx", **options)
    assert "--image_size" in get_open_error(path, PHOTOS)
    assert "--output" in get_open_error(path, PHOTOS, preprocessing={"size": (6, 8)})
    model = open_test_model(path, PHOTOS, {"size": (6, 8)}, output="scores")
    assert model.info.preprocessing.range == (0, 255)
    assert_close(model.compute_class_scores(IMAGES * 255), LOGITS * 255, 0.01)


def test_external_data_is_loaded_and_hashed(tmp_path):
    path = save_linear_model(tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = open_test_model(path, PHOTOS)
    assert_close(model.compute_class_scores(IMAGES), LOGITS)
    assert model.info.size_bytes == path.stat().st_size + WEIGHTS.nbytes
    (tmp_path / "weights.bin").write_bytes((WEIGHTS * 2).tobytes())
    assert open_test_model(path, PHOTOS).info.digest != model.info.digest
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin, which is missing" in get_open_error(path, PHOTOS)


@pytest.mark.parametrize("location_type", ["parent", "absolute", "link"])
def test_external_data_outside_directory_is_rejected(location_type, tmp_path):
    model = onnx.load(
        save_linear_model(tmp_path / "m.onnx", save_as_external_data=True, location="w.bin"), load_external_data=False
    )
    (directory := tmp_path / "inner").mkdir()
    (directory / "link").symlink_to(tmp_path / "w.bin")
    location = {"parent": "../w.bin", "absolute": str(tmp_path / "w.bin"), "link": "link"}[location_type]
    model.graph.initializer[0].external_data[0].value = location
    (directory / "m.onnx").write_bytes(model.SerializeToString())
    assert "outside its directory" in get_open_error(directory / "m.onnx", PHOTOS)


def test_truncated_file_and_missing_runtime_errors(tmp_path, monkeypatch):
    path = save_linear_model(tmp_path / "m.onnx")
    (tmp_path / "truncated.onnx").write_bytes(path.read_bytes()[:500])
    assert "truncated or corrupt" in get_open_error(tmp_path / "truncated.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'tfrobust[onnx]'" in get_open_error(path)
