"""Reads and writes the `TrainingRecord` that a `.keras` archive holds as an extra member."""

import json
import zipfile
from pathlib import Path

from tfrobust.core.errors import require_known_format
from tfrobust.core.training_record import TrainingRecord
from tfrobust.storage.schema import PREPROCESSING_SCHEMA, TUPLE, UINT64_ARRAY, Field, Schema

FORMAT = 2
_MEMBER_NAME = "tfrobust.json"

TRAINING_RECORD_SCHEMA = Schema(
    TrainingRecord,
    [
        Field("dataset", "dataset"),
        Field("fingerprint", "fingerprint"),
        Field("held_out", "held_out"),
        Field("class_names", "class_names"),
        Field("trained_ids", "trained_ids", UINT64_ARRAY),
        Field("held_out_ids", "held_out_ids", UINT64_ARRAY),
        Field("preprocessing", "preprocessing", PREPROCESSING_SCHEMA),
        Field("data_range", "data_range", TUPLE),
        Field("augmented_kinds", "augmented_kinds", TUPLE),
    ],
)


def write_training_record(model_path: Path, record: TrainingRecord) -> None:
    """Appends `record` to the `.keras` archive at `model_path`."""
    with zipfile.ZipFile(model_path, "a") as archive:
        archive.writestr(_MEMBER_NAME, json.dumps({"format": FORMAT} | TRAINING_RECORD_SCHEMA.encode(record)))


def read_training_record(archive: zipfile.ZipFile) -> TrainingRecord | None:
    """Returns the record in a `.keras` `archive`, or None if `train` did not write the model.

    Raises:
        InputError: The record has a newer format.
    """
    if _MEMBER_NAME not in archive.namelist():
        return None
    content = json.loads(archive.read(_MEMBER_NAME))
    require_known_format("The model", content.pop("format"), FORMAT)
    return TRAINING_RECORD_SCHEMA.decode(content)
