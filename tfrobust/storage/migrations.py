"""Upgrades the content of files in earlier formats to the current one.

A format that only lacks keys needs no migration if it has a `Schema`, which leaves their attributes at the defaults.
That covers the training record of format 1 and the export records of formats 1 and 2. The keys and values in this
module describe files that exist, so they never change.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.export_record import ExportRecord
from tfrobust.core.policy import AbstentionReason
from tfrobust.core.results import Table

type JsonObject = dict[str, Any]

TRAINED_IDS_PATH = Path("assets.extra", "tfrobust_trained_ids.bin")

# A training run that began in format 1 keeps these defaults until it ends.
_FORMAT1_TRAINING_DEFAULTS = {"adversarial_steps": 1, "kl_weight": 0.1}
# The settings that format 2 added to a checkpoint, with the values that reproduce a training run of format 1.
_FORMAT2_TRAINING_SETTINGS: JsonObject = {
    "freeze": False,
    "augment": "shift",
    "flip": True,
    "classes": [],
    "resize": None,
    "fit": None,
    "input_range": None,
    "input_mean": None,
    "input_std": None,
    "channel_order": None,
    "layer": None,
    "output": None,
}
_FORMAT3_IDENTITY_KEYS = {
    "the data's fingerprint": "dataset_fingerprint",
    "the hash of the training images": "training_images_digest",
    "the hash of the model": "base_model_digest",
}


def migrate_checkpoint_header(header: JsonObject) -> JsonObject:
    """Returns the checkpoint `header` of any format in format 3."""
    if header["format"] == 1:
        identity = _FORMAT2_TRAINING_SETTINGS | header["identity"]
        identity["adversarial_steps"] = 1 if identity.get("adversarial") else None
        if identity["layers"] == "plain":
            identity["kl_weight"] = None
        if length := identity.get("image_size"):
            identity["image_size"] = [length, length]
        header = header | {"format": 2, "identity": identity, "defaults": _FORMAT1_TRAINING_DEFAULTS}
    if header["format"] == 2:
        header = {
            "format": 3,
            "identity": {_FORMAT3_IDENTITY_KEYS.get(key, key): value for key, value in header["identity"].items()},
            "defaults": header["defaults"],
            "progress": {key: header[key] for key in ("step", "sums", "history")},
        }
    return header


def migrate_study(content: JsonObject) -> JsonObject:
    """Returns the `content` of a study's `numbers.json` in format 2, which lists the runs that format 1 stored."""
    return content | {"format": 2, "format_1_runs": list(content["runs"])} if content["format"] == 1 else content


def migrate_report(report: JsonObject) -> JsonObject:
    """Returns the content of a `report.json` of format 1, with an empty value for each key that format 2 added."""
    report_defaults: JsonObject = {
        "weaknesses": [],
        "notes": [],
        "thumbnails": {},
        "suspect_labels": {"count": 0, "first": []},
        "baseline": None,
        "break_even": None,
        "next_command": None,
        "common_size": None,
        "shared_images": None,
    }
    requirements = [{"key": re.split(r"\W", row["requirement"])[0]} | row for row in report["requirements"]]
    models = {name: _migrate_model_entry(entry) for name, entry in report["models"].items()}
    return report_defaults | report | {"requirements": requirements, "models": models}


def _migrate_model_entry(entry: JsonObject) -> JsonObject:
    entry_defaults: JsonObject = {
        "distrust": [],
        "reused": [],
        "class_names": [],
        "changes": {},
        "at_common_size": {},
        "description": "",
        "failure": None,
        "left_out": 0,
        "reused_rows": 0,
    }
    return entry_defaults | entry


def migrate_decisions(outputs: Table, record: ExportRecord) -> Table:
    """Returns the `outputs` of an export of format 1, with the `class_name` and `reason` that its `record` implies."""
    max_distance = np.inf if record.max_distance is None else record.max_distance
    reasons = np.select(
        [
            outputs["accept"],
            outputs["distance"] > max_distance,
            outputs["confidence"] < record.min_confidence,
            np.isfinite(outputs["confidence"]),
        ],
        [
            AbstentionReason.ACCEPTED.text,
            AbstentionReason.UNFAMILIAR.text,
            AbstentionReason.LOW_CONFIDENCE.text,
            AbstentionReason.PIXELS_OUT_OF_RANGE.text,
        ],
        default=AbstentionReason.NOT_FINITE.text,
    )
    names = record.class_names
    class_names = np.array([names[label] if label < len(names) else str(label) for label in outputs["label"]])
    return outputs | {"class_name": class_names, "reason": reasons}


def read_format2_trained_ids(directory: Path) -> np.ndarray | None:
    """Returns the training image ids that an export `directory` of format 2 holds in a separate file, or None."""
    path = directory / TRAINED_IDS_PATH
    return np.fromfile(path, "<u8") if path.is_file() else None
