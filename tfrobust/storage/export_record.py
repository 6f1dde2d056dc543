"""Reads and writes the `ExportRecord` that is stored with an exported model."""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tfrobust.core.errors import as_input_error, require_known_format
from tfrobust.core.export_record import TFLITE_FILE, ClassCounts, ExportRecord
from tfrobust.storage.files import write_json
from tfrobust.storage.migrations import read_format2_trained_ids
from tfrobust.storage.schema import PREPROCESSING_SCHEMA, TUPLE, Codec, Field, Schema, make_list_codec

FORMAT = 3
EXPORT_RECORD_PATH = Path("assets.extra", "tfrobust.json")
_MAX_RECORD_BYTES = 64 * 2**20


def _expand_cost_row(cost: float, label: int, class_count: int) -> list[float]:
    return [cost] * label + [0.0] + [cost] * (class_count - label - 1)


def _encode_costs(matrix: Sequence[Sequence[float]]) -> list[Sequence[float] | float]:
    """Replaces each row whose errors all cost the same with that cost, so that K class costs take O(K) space."""
    return [
        max(row) if list(row) == _expand_cost_row(max(row), label, len(row)) else row
        for label, row in enumerate(matrix)
    ]


def _decode_costs(rows: Sequence[list[float] | float]) -> list[list[float]]:
    return [row if isinstance(row, list) else _expand_cost_row(row, label, len(rows)) for label, row in enumerate(rows)]


CLASS_COUNTS_SCHEMA = Schema(
    ClassCounts,
    [
        Field("name", "name"),
        Field("images", "images"),
        Field("accepted", "accepted"),
        Field("wrong", "wrong"),
        Field("answers", "answers"),
        Field("wrong_answers", "wrong_answers"),
        Field("covered", "covered"),
    ],
)
# These two store the typed dictionaries of `stats.drift`.
_DISTRIBUTION_SCHEMA = Schema[dict](dict, [Field("cuts", "cuts"), Field("at_most", "at_most")])
_DRIFT_REFERENCE_SCHEMA = Schema[dict](
    dict,
    [
        Field("images", "images"),
        Field("accepted", "accepted"),
        Field("class_counts", "class_counts"),
        Field("confidence", "confidence", _DISTRIBUTION_SCHEMA),
        Field("distance", "distance", _DISTRIBUTION_SCHEMA),
    ],
)
EXPORT_RECORD_SCHEMA = Schema(
    ExportRecord,
    [
        Field("head", "head"),
        Field("layer", "layer"),
        Field("no_features", "no_features"),
        Field("always_positive", "always_positive"),
        Field("temperature", "temperature"),
        Field("min_confidence", "min_confidence"),
        Field("max_distance", "max_distance"),
        Field("max_error", "max_error"),
        Field("accepted_share", "accepted_share"),
        Field("accepted_error", "accepted_error"),
        Field("images", "images"),
        Field("class_names", "class_names"),
        Field("preprocessing", "preprocessing", PREPROCESSING_SCHEMA),
        Field("data_range", "data_range", TUPLE),
        Field("model", "model"),
        Field("compared", "compared"),
        Field("class_min_confidence", "class_min_confidence"),
        Field("max_miss_rate", "max_miss_rate"),
        Field("min_log_odds", "min_log_odds"),
        Field("flagged_share", "flagged_share"),
        Field("costs", "costs", Codec(_encode_costs, _decode_costs)),
        Field("class_biases", "class_biases"),
        Field("abstain_cost", "abstain_cost"),
        Field("expected_cost", "expected_cost"),
        Field("classes", "classes", make_list_codec(CLASS_COUNTS_SCHEMA)),
        Field("unknown_accepted", "unknown_accepted"),
        Field("unknown_sets", "unknown_sets"),
        Field("max_unknown_accepted", "max_unknown_accepted"),
        Field("set_coverage", "set_coverage"),
        Field("set_coverage_low", "set_coverage_low"),
        Field("min_probability", "min_probability"),
        Field("min_log_probability", "min_log_probability"),
        Field("class_min_log_probability", "class_min_log_probability"),
        Field("mean_set_size", "mean_set_size"),
        Field("notes", "notes"),
        Field("reference", "reference", _DRIFT_REFERENCE_SCHEMA),
        Field("source_digest", "source_digest"),
    ],
)


def write_export_record(directory: Path, record: ExportRecord) -> None:
    """Writes `record` into the export `directory`.

    A `.tflite` file in `directory` gets an embedded copy, because it is usually deployed without the directory.
    """
    record_path = directory / EXPORT_RECORD_PATH
    record_path.parent.mkdir(exist_ok=True)
    write_json(record_path, {"format": FORMAT} | EXPORT_RECORD_SCHEMA.encode(record))
    if (directory / TFLITE_FILE).is_file():
        # TFLite stores associated files as a ZIP archive appended to the model.
        with zipfile.ZipFile(directory / TFLITE_FILE, "a") as archive:
            archive.writestr(zipfile.ZipInfo(record_path.name), record_path.read_bytes())


def _read_record_bytes(path: Path) -> bytes | None:
    """Returns the serialized record of the export directory or `.tflite` file at `path`, or None if it has none."""
    if (path / EXPORT_RECORD_PATH).is_file():
        return (path / EXPORT_RECORD_PATH).read_bytes()
    # A `.keras` archive stores its training record under the same member name.
    if path.is_file() and path.suffix != ".keras" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if EXPORT_RECORD_PATH.name in archive.namelist():
                with archive.open(EXPORT_RECORD_PATH.name) as member:
                    return member.read(_MAX_RECORD_BYTES)
    return None


def read_export_record(path: Path) -> ExportRecord | None:
    """Returns the record of the export directory or `.tflite` file at `path`, or None for any other model.

    Raises:
        InputError: The record is corrupt or has a newer format.
    """
    with as_input_error(f"The export record of {path} is corrupt", "Copy the export again, or rerun the export."):
        if (record_bytes := _read_record_bytes(path)) is None:
            return None
        content = json.loads(record_bytes)
        require_known_format(f"The export {path}", content.pop("format"), FORMAT)
        # A `.tflite` file that was copied into another export's directory must not inherit its training image ids.
        is_in_export_directory = path.is_file() and _read_record_bytes(path.parent) == record_bytes
        trained_ids = read_format2_trained_ids(path.parent if is_in_export_directory else path)
        return dataclasses.replace(EXPORT_RECORD_SCHEMA.decode(content), trained_ids=trained_ids, path=path.absolute())
