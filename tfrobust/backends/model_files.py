"""Backend-independent properties of a model's files: their size, their versions and an export's record."""

import dataclasses
from pathlib import Path

from tfrobust.core.export_record import TFLITE_FILE, ExportRecord
from tfrobust.core.hashing import compute_digest
from tfrobust.core.model import ModelInfo

# The outputs of an export that belong to the model inside it. In a SavedModel, `samples` is a signature.
EXPORTED_LOGITS = "logits"
EXPORTED_FEATURES = "features"
EXPORTED_SAMPLES = "samples"
_EXPORT_NOTE = "The model is an export. Its own metrics describe its logits, before its temperature and thresholds."
_SAVED_MODEL_ENTRIES = ("saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra")


def get_size_on_disk(directory: Path) -> int:
    """Returns the size in bytes of the SavedModel in `directory`, excluding unrelated files there."""
    entries = [directory / name for name in _SAVED_MODEL_ENTRIES]
    return sum(path.stat().st_size for entry in entries for path in [entry, *entry.rglob("*")] if path.is_file())


def find_latest_version(directory: Path) -> Path | None:
    """Returns the highest-numbered subdirectory of `directory` that holds a model, as in TF Serving, or None."""
    files = (path for name in ("saved_model.pb", TFLITE_FILE) for path in directory.glob(f"*/{name}"))
    versions = (path.parent for path in files if path.parent.name.isdecimal())
    return max(versions, key=lambda version: int(version.name), default=None)


def attach_export_record(info: ModelInfo, record: ExportRecord) -> ModelInfo:
    """Returns `info` of the model inside an export, extended by `record`. The digest then covers its thresholds."""
    return dataclasses.replace(
        info,
        digest=info.digest and compute_digest(info.digest, record),
        preprocessing=record.preprocessing,
        class_names=tuple(record.class_names),
        export=record,
        notes=(*info.notes, _EXPORT_NOTE),
    )
