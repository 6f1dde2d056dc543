"""The record of a training run: the data that a model was trained on, and its preprocessing."""

import dataclasses
import weakref
import zlib
from typing import Any

import numpy as np

from tfrobust.core.parsers import Bounds
from tfrobust.core.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The training data and the preprocessing of a model that `train` produced.

    It is stored as an extra member of the `.keras` archive. Keras neither reads nor copies that member, so a model
    that is fine-tuned and saved with Keras has no record, rather than a stale one.

    Attributes:
        dataset: The name of the dataset, without its parent directories. Empty for in-memory data.
        fingerprint: `ImageDataset.compute_fingerprint()` of the dataset's training split.
        held_out: The indices in that split of the images that the model was never trained on. Empty if none are known.
        class_names: The class names in output order, or empty if the classes have no names.
        trained_ids: The sorted uint64 ids of all known training images, including those of earlier training runs.
            None in format 1.
        held_out_ids: The sorted ids of the `held_out` images. None in format 1.
        preprocessing: The preprocessing that the model expects.
        data_range: The pixel range of the dataset, if `--data_range` specified it.
        augmented_kinds: The corruptions of `check` that resemble the augmentation in any of the model's training runs.
    """

    dataset: str
    fingerprint: str
    held_out: list[int]
    class_names: list[str]
    trained_ids: np.ndarray | None = None
    held_out_ids: np.ndarray | None = None
    preprocessing: Preprocessing = dataclasses.field(default_factory=lambda: Preprocessing(range=(0, 1)))
    data_range: Bounds | None = None
    augmented_kinds: tuple[str, ...] = ()


_ATTACHED_RECORDS: "weakref.WeakKeyDictionary[Any, tuple[TrainingRecord, list[int]]]" = weakref.WeakKeyDictionary()


def _compute_weight_checksums(model: Any) -> list[int]:
    return [zlib.crc32(weight.tobytes()) for weight in model.get_weights()]


def attach_record(model: Any, record: TrainingRecord) -> None:
    """Associates `record` with the in-memory Keras `model` for the lifetime of the model."""
    _ATTACHED_RECORDS[model] = record, _compute_weight_checksums(model)


def get_attached_record(model: Any) -> TrainingRecord | None:
    """Returns the record that is attached to `model`, or None. `model` may be any object.

    If the weights changed after `attach_record`, the model may have been trained on any image, so the returned record
    has no held-out images.
    """
    if not any(model is attached_model for attached_model in _ATTACHED_RECORDS):
        return None
    record, checksums = _ATTACHED_RECORDS[model]
    if _compute_weight_checksums(model) == checksums:
        return record
    return dataclasses.replace(record, held_out=[], held_out_ids=np.empty(0, np.uint64))
