"""Writes small ONNX classifiers for tests."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def save_onnx(path, input_shape, body, properties=None, **weights):
    """Saves a graph whose `body`, in ONNX's text syntax, computes `logits` from `images` and the `weights`."""
    header = f'<ir_version: 8, opset_import: ["": 17]> classifier (float[{input_shape}] images) => (float[N,K] logits)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.helper.set_model_props(model, properties or {})
    onnx.save(model, path)
    return path


def save_linear_onnx(path, input_shape, kernel, properties=None):
    body = "flat = Flatten(images) logits = MatMul(flat, kernel)"
    return save_onnx(path, input_shape, body, properties, kernel=np.float32(kernel))
