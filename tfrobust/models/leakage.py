"""Detects leakage: evaluation images that a model is known or presumed to have been trained on."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfrobust.config.model import ModelConfig
from tfrobust.core.model import ModelInfo
from tfrobust.core.parsers import Bounds
from tfrobust.core.training_record import TrainingRecord
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.loading import Source, open_source


@dataclasses.dataclass(frozen=True, eq=False)
class EnsembleRecord(TrainingRecord):
    """An ensemble's training record: the union of the training images of its `members`, with none held out."""

    members: tuple[ModelInfo, ...] = ()


def build_ensemble_record(members: Sequence[ModelInfo]) -> EnsembleRecord | None:
    """Returns the combined training record of `members`, or None if none of them has a record."""
    if not any(member.training or member.export for member in members):
        return None
    has_ids = any(get_stored_training_ids(member) is not None for member in members)
    kinds = dict.fromkeys(kind for member in members if member.training for kind in member.training.augmented_kinds)
    return EnsembleRecord(
        dataset="",
        fingerprint="",
        held_out=[],
        class_names=[],
        trained_ids=np.unique(collect_training_ids(members)) if has_ids else None,
        augmented_kinds=tuple(kinds),
        members=tuple(members),
    )


def open_labeled_source(
    source: Any, data_range: Bounds | None, config: ModelConfig, fallback_range: Bounds | None, **options: Any
) -> Source:
    """Calls `open_source` with the label options of `config`. `--trust_inputs` clears `is_training_split`."""
    opened_source = open_source(
        source,
        data_range,
        label_column=config.label_column,
        class_names=config.classes,
        fallback_range=fallback_range,
        **options,
    )
    is_overridden = config.trust_inputs and opened_source.is_training_split
    return dataclasses.replace(opened_source, is_training_split=False) if is_overridden else opened_source


def describe_training_split(source: Source) -> str:
    """Returns, as a clause, the reason not to evaluate on a `source` that `is_training_split`."""
    return (
        f"{source.name} is a training split (use the test split, or add --trust_inputs if the model was "
        "not trained on these images)"
    )


def find_source_model(info: ModelInfo, candidates: Iterable[ModelInfo]) -> ModelInfo:
    """Returns the one of `candidates` that `info` was exported from, which can have a training record, or `info`."""
    digest = info.export and info.export.source_digest
    return next((candidate for candidate in candidates if digest and candidate.digest == digest), info)


def list_undetectable_leakage_notes(info: ModelInfo, source: Source) -> list[str]:
    """Returns a note for an export of the model `info` if neither it nor `source` identifies its training images."""
    has_training_split = source.is_training_split or (
        "train" in source.splits and not source.splits["train"].is_streamed
    )
    if get_stored_training_ids(info) is not None or has_training_split:
        return []
    return [
        "check cannot exclude the export's training images, because it holds no hashes of them. Any in the test set "
        "inflate its metrics. Pass a dataset that has a training split, or check the export together with the trained "
        "model that it was exported from."
    ]


def get_held_out_images(info: ModelInfo, dataset: ImageDataset) -> ImageDataset | None:
    """Returns the validation images of the model `info` if `dataset` is the split that it was trained on, or None."""
    record = info.training
    if record is None or dataset.labels is None or dataset.compute_fingerprint() != record.fingerprint:
        return None
    return dataset.take(np.array(record.held_out, int))


def get_stored_training_ids(info: ModelInfo) -> np.ndarray | None:
    """Returns the ids of the training images of the model or export `info`, or None if it does not store them."""
    record = info.training or info.export
    return record.trained_ids if record else None


def collect_training_ids(infos: Iterable[ModelInfo]) -> np.ndarray:
    """Returns the concatenated stored training image ids of the models `infos`."""
    stored_ids = (ids for info in infos if (ids := get_stored_training_ids(info)) is not None)
    return np.concatenate([np.zeros(0, np.uint64), *stored_ids])


def has_untracked_base_model(info: ModelInfo) -> bool:
    """Returns whether `info` was fine-tuned from a model with the same classes and unknown training images."""
    held_out_ids = info.training.held_out_ids if info.training else None
    return held_out_ids is not None and not len(held_out_ids)


def find_presumed_training_images(info: ModelInfo, dataset: ImageDataset, other_training_ids: np.ndarray) -> np.ndarray:
    """Returns a mask of the images of `dataset` in `other_training_ids`. It is all false if `info` stores its own."""
    return np.isin(dataset.ids, other_training_ids) & (get_stored_training_ids(info) is None)


def find_training_images(info: ModelInfo, dataset: ImageDataset, source: Source) -> np.ndarray:
    """Returns a mask of the images of `dataset`, from the test split of `source`, that the model `info` was trained on.

    Stored training image ids are authoritative. A model without them, or one that was fine-tuned from such a model, is
    assumed to have been trained on the training split of `source`, or on all of `source` if it is a training split.
    """

    def find_training_split_images() -> np.ndarray:
        return np.ones(len(dataset), bool) if source.is_training_split else source.is_in_training_split(dataset)

    if isinstance(info.training, EnsembleRecord):
        return np.any([find_training_images(member, dataset, source) for member in info.training.members], axis=0)
    ids = get_stored_training_ids(info)
    if ids is not None and len(ids):
        is_stored = np.isin(dataset.ids, ids)
        return is_stored | find_training_split_images() if has_untracked_base_model(info) else is_stored
    # A record of format 1 has no ids, only the indices of its validation images.
    if info.training and (held_out_images := get_held_out_images(info, source.read("test"))) is not None:
        return ~np.isin(dataset.rows, held_out_images.rows)
    return find_training_split_images()
