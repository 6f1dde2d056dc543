"""Opens and runs `.onnx` files with ONNX Runtime."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.backends.embedded_metadata import BYTE_RANGE, read_embedded_names, read_embedded_preprocessing
from tfrobust.backends.final_layer import Operation, OperationType, resolve_output
from tfrobust.backends.forward_only_model import (
    ForwardOnlyModel,
    build_forward_only_model,
    compute_sample_scores,
    import_optional_module,
    require_file_size,
)
from tfrobust.backends.inputs import DataInfo, cast_with_saturation, require_one_input
from tfrobust.backends.layout import DeclaredShape, resolve_layout
from tfrobust.backends.output_scores import SCORES, choose_output
from tfrobust.backends.spooled_bytes import SpooledBytes
from tfrobust.core.errors import InputError, as_input_error
from tfrobust.core.hashing import compute_digest
from tfrobust.core.model import ModelSpec

_MODEL_DESCRIPTION = "an .onnx file"
_OPERATION_TYPES = {
    **dict.fromkeys(
        ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Dropout"], OperationType.IDENTITY
    ),
    **dict.fromkeys(
        ["Add", "Sub", "Mul", "Div", "ReduceMean", "GlobalAveragePool", "AveragePool"], OperationType.SCALE_OR_POOL
    ),
    **dict.fromkeys(["BatchNormalization", "QuantizeLinear", "DequantizeLinear"], OperationType.SCALE_OR_POOL),
    **dict.fromkeys(["Gemm", "MatMul", "Conv"], OperationType.AFFINE),
    **{"Softmax": OperationType.SOFTMAX, "LogSoftmax": OperationType.LOG_SOFTMAX, "Sigmoid": OperationType.SIGMOID},
}
_SPATIAL_OPERATORS = {"Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "GlobalAveragePool"}
_ELEMENTWISE_OPERATORS = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Pad", "Resize", "BatchNormalization"}
_ELEMENTWISE_OPERATORS |= {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_FATAL_LOG_SEVERITY = 4


def _import_onnx() -> Any:
    return import_optional_module("onnx", "onnx", _MODEL_DESCRIPTION)


def _import_runtime() -> Any:
    return import_optional_module("onnxruntime", "onnx", _MODEL_DESCRIPTION)


@dataclasses.dataclass(eq=False)
class _OnnxEngine:
    """Runs a model on the CPU, and returns the tensor named `output` as its scores."""

    content: SpooledBytes
    input_name: str
    dtype: np.dtype
    output: str

    @functools.cached_property
    def _session(self) -> Any:
        runtime = _import_runtime()
        model = _import_onnx().load_model_from_string(self.content[0])
        model.graph.ClearField("output")
        model.graph.output.add(name=self.output)
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_LOG_SEVERITY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Decoding needs the cores too.
        with as_input_error(f"ONNX Runtime {runtime.__version__} cannot load the model", "Upgrade onnxruntime."):
            return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {
            SCORES: np.asarray(self._session.run(None, {self.input_name: cast_with_saturation(images, self.dtype)})[0])
        }

    def release(self) -> None:
        vars(self).pop("_session", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}


def _find_messages(message: Any, type_name: str) -> Iterator[Any]:
    """Yields every protobuf message of type `type_name` in `message`, including subgraphs and functions."""
    if message.DESCRIPTOR.name == type_name:
        yield message
    if message.DESCRIPTOR.name == "TensorProto":  # It holds no messages of interest, and listing it copies its data.
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _find_messages(child, type_name)


def _describe_batch_statistic(nodes: list[Any]) -> str | None:
    for node in nodes:
        if node.op_type == "BatchNormalization" and len(node.output) > 1:
            return f"the BatchNormalization node {node.name or node.output[0]!r} is in training mode"
    return None


def _load_model(path: Path) -> tuple[Any, int]:
    """Returns the model at `path` with its external data inlined, and the total size of its files in bytes."""
    onnx = _import_onnx()
    directory = path.parent.resolve()
    file_sizes = {path: path.stat().st_size}
    require_file_size(total_bytes := file_sizes[path])
    with as_input_error("The .onnx file is truncated or corrupt", "Copy or download it again."):
        model = onnx.load_model_from_string(path.read_bytes())
    for tensor in _find_messages(model, "TensorProto"):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        external_data = {entry.key: entry.value for entry in tensor.external_data}
        name = external_data.get("location", "")
        file = (directory / name).resolve()
        if not file.is_relative_to(directory):
            raise InputError(
                f"The model reads weights from {name}, which is outside its directory. "
                "Save the model with its external data in the same directory."
            )
        if not file.is_file():
            raise InputError(
                f"The model reads weights from {name}, which is missing. Copy it to the model's directory."
            )
        file_sizes[file] = file.stat().st_size
        require_file_size(total_bytes := total_bytes + int(external_data.get("length") or file_sizes[file]))
        with as_input_error(f"The weights in {name} cannot be read", "Copy or download the file again."):
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        tensor.data_location = onnx.TensorProto.DEFAULT
        tensor.ClearField("external_data")
    return model, sum(file_sizes.values())


def _map_producers(graph: Any, input_name: str) -> dict[str, Operation[str]]:
    """Returns the operation that produces each tensor, for operations of a known `OperationType`."""
    producers = {}
    image_dependent = {input_name}
    for node in graph.node:
        operation_type = _OPERATION_TYPES.get(node.op_type)
        sources = [source for source in node.input if source in image_dependent]
        image_dependent.update(node.output if sources else ())
        if operation_type and sources and (len(sources) == 1 or operation_type == OperationType.IDENTITY):
            producers[node.output[0]] = Operation(operation_type, sources[0])
    return producers


def _get_declared_shape(tensor_type: Any) -> DeclaredShape | None:
    return [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor_type.shape.dim] or None


def _infer_data_format(graph: Any, input_name: str) -> str | None:
    """Returns the layout that the first convolution or pooling implies. In ONNX, these take channels first."""
    formats = {input_name: "channels_first"}
    for node in graph.node:
        if not (data_format := next((formats[name] for name in node.input if name in formats), None)):
            continue
        if node.op_type in _SPATIAL_OPERATORS:
            return data_format
        if node.op_type in _ELEMENTWISE_OPERATORS:
            formats[node.output[0]] = data_format
        elif node.op_type == "Transpose" and any(attribute.ints == [0, 3, 1, 2] for attribute in node.attribute):
            formats[node.output[0]] = "channels_last"
    return None


def open_onnx(path: Path, spec: ModelSpec, data: DataInfo) -> ForwardOnlyModel:
    """Opens the `.onnx` file at `path`. External data is read only from within its directory."""
    _import_runtime()
    model, size_bytes = _load_model(path)
    initializer_names = {value.name for value in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    require_one_input([value.name for value in inputs])
    input_name = inputs[0].name
    tensor_type = inputs[0].type.tensor_type
    with as_input_error("The model's input is not a tensor of numbers", "Pass an image classifier."):
        dtype = _import_onnx().helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    properties = {item.key: item.value for item in model.metadata_props}
    embedded = read_embedded_preprocessing(properties, spec)
    if dtype == np.uint8:  # Bytes cannot hold normalized values.
        embedded = dataclasses.replace(embedded, range=BYTE_RANGE, mean=None, std=None)
    preprocessing = spec.preprocessing.with_defaults(embedded)
    default_format = _infer_data_format(model.graph, input_name)
    layout = resolve_layout(
        _get_declared_shape(tensor_type),
        preprocessing.size or data.size,
        data.channel_count,
        spec.data_format,
        default_format,
    )
    nodes = list(_find_messages(model, "NodeProto"))
    is_unbatched = any(node.op_type.startswith("DynamicQuantize") for node in nodes)
    layout = dataclasses.replace(layout, is_unbatched=is_unbatched)
    content = model.SerializeToString()
    images = data.get_sample_images(layout.shape)
    spooled_content = SpooledBytes([content])
    engine, output_spec = resolve_output(
        _map_producers(model.graph, input_name),
        choose_output({value.name: value.name for value in model.graph.output}, spec.output),
        lambda tensor: _OnnxEngine(spooled_content, input_name, dtype, tensor),
        lambda engine, gain: compute_sample_scores(engine, layout, images * gain, preprocessing, spec.batch_size),
        spec.head,
    )
    digest = compute_digest(
        hashlib.sha256(content).hexdigest(), layout, engine.output, output_spec.to_digest_record(), spec.head
    )
    return build_forward_only_model(
        engine,
        layout,
        output_spec,
        spec,
        _MODEL_DESCRIPTION,
        digest=digest,
        preprocessing=embedded,
        class_names=read_embedded_names(properties, spec),
        batch_dependence_cause=_describe_batch_statistic(nodes),
        size_bytes=size_bytes,
        facts={"format": "ONNX"},
    )
