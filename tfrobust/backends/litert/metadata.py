"""Reads a `.tflite` file's metadata flatbuffer and appended zip archive as key-value properties."""

import io
import re
import zipfile
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from tfrobust.backends.embedded_metadata import parse_literal, split_label_lines
from tfrobust.data.class_names import MAX_FILE_BYTES

# Field indices and enum values of `metadata_schema.fbs`, which LiteRT has no classes for.
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS = 2
_SUBGRAPH_OUTPUTS = 3
_TENSOR_PROCESS_UNITS = 4
_TENSOR_FILES = 6
_UNIT_TYPE = 0
_UNIT_OPTIONS = 1
_NORMALIZATION_MEAN = 0
_NORMALIZATION_STD = 1
_FILE_NAME = 0
_FILE_TYPE = 2
_NORMALIZATION_OPTIONS = 1
_TENSOR_AXIS_LABELS = 2


def read_tflite_properties(content: bytes, model: Any, output_index: int) -> dict[str, Any]:
    """Returns the file's metadata under the keys that `embedded_metadata` reads.

    Args:
        content: The file's bytes.
        model: Its root flatbuffer table.
        output_index: The index of the class scores among the first subgraph's outputs.
    """
    subgraph = _find_subgraph_metadata(model)
    properties: dict[str, Any] = {}
    label_files = []
    if subgraph is not None:
        for tensor in _list_tables(subgraph, _SUBGRAPH_INPUTS)[:1]:
            properties |= _read_normalization(tensor)
        label_files = [
            file.String(file.Pos + _get_offset(file, _FILE_NAME)).decode()
            for tensor in _list_tables(subgraph, _SUBGRAPH_OUTPUTS)[output_index : output_index + 1]
            for file in _list_tables(tensor, _TENSOR_FILES)
            if _read_enum(file, _FILE_TYPE) == _TENSOR_AXIS_LABELS
        ]
    return _read_archive(content, label_files) | properties


def _read_archive(content: bytes, label_files: list[str]) -> dict[str, Any]:
    """Reads the first of `label_files`. Without one, a member's name must show that it holds labels or metadata."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        candidates = [name for name in label_files if name in names][:1]
        candidates = candidates or [name for name in names if re.search(r"(?i)(label|class|meta).*\.(txt|json)$", name)]
        properties: dict[str, Any] = {}
        for name in reversed(candidates):  # The first of several, such as translations, takes precedence.
            if (size := archive.getinfo(name).file_size) > MAX_FILE_BYTES:
                raise ValueError(f"{name} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
            text = archive.read(name).decode("utf-8-sig", errors="replace")
            is_literal = text.startswith("{") or name.endswith(".json")
            if is_literal and "meta" in name.lower():  # Ultralytics stores a dictionary of all its metadata.
                properties |= {str(key): value for key, value in parse_literal(text).items()}
            elif name in label_files or "meta" not in name.lower():
                properties["names"] = text if is_literal else split_label_lines(text)
        return properties


def _find_subgraph_metadata(model: Any) -> Table | None:
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"TFLITE_METADATA":
            content = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
            root = Table(content, int.from_bytes(content[:4], "little"))
            return next(iter(_list_tables(root, _MODEL_SUBGRAPHS)), None)
    return None


def _read_normalization(tensor: Table) -> dict[str, Any]:
    for unit in _list_tables(tensor, _TENSOR_PROCESS_UNITS):
        if _read_enum(unit, _UNIT_TYPE) == _NORMALIZATION_OPTIONS:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _get_offset(unit, _UNIT_OPTIONS)))
            properties: dict[str, Any] = {"Image.NominalPixelRange": "NominalRange_0_255"}
            for key, field_index in (("mean", _NORMALIZATION_MEAN), ("std", _NORMALIZATION_STD)):
                if offset := _get_offset(options, field_index):
                    properties[key] = options.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()
            return properties
    return {}


def _get_offset(table: Table, field_index: int) -> int:
    """Returns a field's offset in its table, or 0 if the field is absent."""
    return table.Offset(4 + 2 * field_index)


def _read_enum(table: Table, field_index: int) -> int:
    offset = _get_offset(table, field_index)
    return table.Get(number_types.Uint8Flags, table.Pos + offset) if offset else 0


def _list_tables(table: Table, field_index: int) -> list[Table]:
    offset = _get_offset(table, field_index)
    indices = range(table.VectorLen(offset) if offset else 0)
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in indices]
