"""`open_tflite`: opens a `.tflite` file as a `Model`."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.backends.batching import Batcher
from tfrobust.backends.embedded_metadata import read_embedded_names, read_embedded_preprocessing
from tfrobust.backends.final_layer import Operation, OperationType, resolve_output
from tfrobust.backends.forward_only_model import (
    ForwardOnlyModel,
    build_forward_only_model,
    compute_sample_scores,
    require_file_size,
    run_engine,
)
from tfrobust.backends.inputs import DataInfo, require_one_input
from tfrobust.backends.layout import resolve_layout
from tfrobust.backends.litert.engine import LiteRTEngine, create_interpreter
from tfrobust.backends.litert.graph import (
    MODEL_DESCRIPTION,
    import_tflite_schema,
    is_dynamically_quantized,
    list_operators,
)
from tfrobust.backends.litert.metadata import read_tflite_properties
from tfrobust.backends.model_files import EXPORTED_LOGITS, attach_export_record
from tfrobust.backends.output_scores import FEATURES, SAMPLES, SCORES, STANDARD_PIXEL_RANGES, OutputSpec, choose_output
from tfrobust.backends.spooled_bytes import SpooledBytes
from tfrobust.core.errors import InputError, as_input_error, format_list
from tfrobust.core.export_record import ExportRecord
from tfrobust.core.hashing import compute_digest
from tfrobust.core.model import FeatureLayer, ModelSpec
from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.storage.export_record import read_export_record

_OPERATION_TYPES = {
    **dict.fromkeys(["RESHAPE", "SQUEEZE", "EXPAND_DIMS", "CAST", "QUANTIZE", "DEQUANTIZE"], OperationType.IDENTITY),
    **dict.fromkeys(
        ["ADD", "SUB", "MUL", "MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D", "REDUCE_MAX"], OperationType.SCALE_OR_POOL
    ),
    **dict.fromkeys(["FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL"], OperationType.AFFINE),
    **{"SOFTMAX": OperationType.SOFTMAX, "LOG_SOFTMAX": OperationType.LOG_SOFTMAX, "LOGISTIC": OperationType.SIGMOID},
}


def _get_output_indices(model: Any, interpreter: Any) -> dict[str, int]:
    """Returns the tensor index of each output of the first subgraph, by its signature's name if it has one."""
    signatures = [model.SignatureDefs(index) for index in range(model.SignatureDefsLength())]
    signature = next((item for item in signatures if item.SubgraphIndex() == 0), None)
    if signature is None:
        return {item["name"]: item["index"] for item in interpreter.get_output_details()}
    if len(signatures) > 1 and signature.SignatureKey() != b"serving_default":
        raise InputError(
            f"The .tflite file has several signatures ({format_list(interpreter.get_signature_list())}). "
            "Convert it again with only the classification signature in `signature_keys`."
        )
    return {
        signature.Outputs(index).Name().decode(): signature.Outputs(index).TensorIndex()
        for index in range(signature.OutputsLength())
    }


def _map_producers(model: Any) -> dict[int, Operation[int]]:
    """Returns the operation that produces each tensor, for operations of a known `OperationType`."""
    graph = model.Subgraphs(0)
    producers = {}
    types_by_code = {
        getattr(import_tflite_schema().BuiltinOperator, name): operation_type
        for name, operation_type in _OPERATION_TYPES.items()
    }
    image_dependent = {graph.Inputs(0)}
    for code, operator in list_operators(model, 0):
        operation_type = types_by_code.get(code)
        sources = [
            source for source in map(operator.Inputs, range(operator.InputsLength())) if source in image_dependent
        ]
        image_dependent.update(map(operator.Outputs, range(operator.OutputsLength())) if sources else ())
        if operation_type and sources and (len(sources) == 1 or operation_type == OperationType.IDENTITY):
            quantization = graph.Tensors(operator.Outputs(0)).Quantization()
            step = quantization.Scale(0) if quantization and quantization.ScaleLength() else 0.0
            producers[operator.Outputs(0)] = Operation(operation_type, sources[0], step)
    return producers


def _infer_input_range(input_details: dict[str, Any], specified: Preprocessing) -> tuple[Bounds | None, bool]:
    """Returns the pixel range that an input's dtype implies, and whether images in that range must be quantized.

    A quantized input spans the values that the converter observed. `specified` may instead give the range of the raw
    bytes.
    """
    dtype = np.dtype(input_details["dtype"])
    scale, zero_point = input_details["quantization"]
    if dtype.kind not in "iu":
        return None, False
    dtype_range = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    if not scale:
        return (dtype_range if dtype.itemsize == 1 else None), False
    real_range = (np.array(dtype_range) - zero_point) * scale
    is_raw_bytes = dtype == np.uint8 and specified.range == dtype_range and not (specified.mean or specified.std)
    if is_raw_bytes and real_range[1] < 16:
        return dtype_range, False
    for min_value, max_value in STANDARD_PIXEL_RANGES:
        if np.allclose(real_range, (min_value, max_value), rtol=0, atol=0.03 * (max_value - min_value)):
            return (min_value, max_value), True
    return None, True


def _resolve_input_values(
    input_details: dict[str, Any], specified: Preprocessing, embedded: Preprocessing
) -> tuple[Preprocessing, bool]:
    """Returns the preprocessing that the metadata and the input's type imply, and whether its result is quantized.

    TFLite's Task Library and MediaPipe write pixels into a uint8 input unchanged. So where that input's quantization
    spans a standard pixel range, the range takes precedence over the metadata.
    """
    pixel_range, should_quantize = _infer_input_range(input_details, specified)
    if not specified.range and pixel_range is None:
        pixel_range, should_quantize = _infer_input_range(input_details, specified.with_defaults(embedded))
    if embedded.range and (pixel_range is None or (should_quantize and input_details["dtype"] != np.uint8)):
        return embedded, should_quantize
    return dataclasses.replace(embedded, range=pixel_range, mean=None, std=None), should_quantize


def _read_properties(content: bytes, model: Any, output_tensor_index: int, spec: ModelSpec) -> dict[str, Any]:
    try:
        with as_input_error("The .tflite file's metadata is corrupt", "Pass --classes and --input_range."):
            return read_tflite_properties(
                content, model, model.Subgraphs(0).OutputsAsNumpy().tolist().index(output_tensor_index)
            )
    except InputError:
        if not (spec.class_names and spec.preprocessing.range):
            raise
        return {}


def _open_export(engine: LiteRTEngine, spec: ModelSpec, data: DataInfo, record: ExportRecord) -> ForwardOnlyModel:
    layout = engine.layout
    outputs = run_engine(engine, layout, data.get_sample_images(layout.shape)[:1], Batcher(1, layout.fixed_batch_size))
    spec = dataclasses.replace(spec, head=record.head, mc_dropout=False)
    model = build_forward_only_model(
        engine, engine.layout, OutputSpec(outputs[SCORES].shape[1]), spec, MODEL_DESCRIPTION
    )
    layer = record.layer and FeatureLayer(record.layer, outputs[FEATURES].shape[1], record.always_positive)
    sample_count = outputs[SAMPLES].shape[1] if SAMPLES in outputs else 1
    info = dataclasses.replace(
        model.info, features=layer or None, no_features_reason=record.no_features, sample_count=sample_count
    )
    return dataclasses.replace(model, info=info)


def open_tflite(path: Path, spec: ModelSpec, data: DataInfo) -> ForwardOnlyModel:
    """Opens the `.tflite` file at `path`. A file that `export` wrote opens as the model inside it."""
    require_file_size(path.stat().st_size)
    content = path.read_bytes()
    record = read_export_record(path)
    interpreter = create_interpreter(content)
    flatbuffer = import_tflite_schema().Model.GetRootAs(content)
    inputs = interpreter.get_input_details()
    output_indices = _get_output_indices(flatbuffer, interpreter)
    require_one_input([details["name"] for details in inputs])
    properties = (
        {} if record else _read_properties(content, flatbuffer, choose_output(output_indices, spec.output), spec)
    )
    embedded = read_embedded_preprocessing(properties, spec)
    input_preprocessing, should_quantize = _resolve_input_values(inputs[0], spec.preprocessing, embedded)
    input_preprocessing = record.preprocessing if record else input_preprocessing
    preprocessing = spec.preprocessing.with_defaults(input_preprocessing)
    dimensions = [None if dimension < 0 else dimension for dimension in inputs[0]["shape_signature"].tolist()]
    data_format = "channels_last" if record else spec.data_format
    layout = resolve_layout(
        [dimensions[0] or 1, *dimensions[1:]], preprocessing.size or data.size, data.channel_count, data_format
    )
    layout = dataclasses.replace(
        layout, is_unbatched=layout.fixed_batch_size != 1 and is_dynamically_quantized(flatbuffer)
    )
    spooled_content = SpooledBytes([content])

    if record:
        keys = {SCORES: EXPORTED_LOGITS, SAMPLES: SAMPLES} | ({FEATURES: FEATURES} if record.layer else {})
        output_indices = {key: output_indices[name] for key, name in keys.items() if name in output_indices}
        model = _open_export(LiteRTEngine(spooled_content, layout, output_indices, should_quantize), spec, data, record)
    else:
        images = data.get_sample_images(layout.shape)
        engine, output_spec = resolve_output(
            _map_producers(flatbuffer),
            choose_output(output_indices, spec.output),
            lambda tensor: LiteRTEngine(spooled_content, layout, {SCORES: tensor}, should_quantize),
            lambda engine, gain: compute_sample_scores(engine, layout, images * gain, preprocessing, spec.batch_size),
            spec.head,
        )
        model = build_forward_only_model(engine, layout, output_spec, spec, MODEL_DESCRIPTION)
        output_indices = dict(engine.output_indices)
    digest = compute_digest(
        hashlib.sha256(content).hexdigest(),
        layout,
        output_indices,
        should_quantize,
        model.output_spec.to_digest_record(),
        model.info.head,
    )
    info = dataclasses.replace(
        model.info,
        digest=digest,
        preprocessing=input_preprocessing,
        class_names=read_embedded_names(properties, spec),
        size_bytes=len(content),
        facts={"format": "TensorFlow Lite"},
    )
    return dataclasses.replace(model, info=attach_export_record(info, record) if record else info)
