"""The checkpoint file, from which an interrupted training run resumes."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError, as_input_error, require_known_format
from tfrobust.data.dataset import ImageDataset
from tfrobust.storage.migrations import migrate_checkpoint_header
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.storage.schema import Field, Schema

FORMAT = 3
CHECKPOINT_FILE = "checkpoint.npz"
_RESTART_HINT = "Add --overwrite to restart from the beginning, or choose another --out."
# The flags that may differ when a run resumes. The base model is compared by its digest instead of its path.
_IGNORED_SETTINGS = ("model", "checkpoint_seconds", "trust_inputs", "trust_model", "import")
# The values that apply to a run whose checkpoint lacks these keys.
_IDENTITY_DEFAULTS = {"class_weight": None, "split_version": 1}
# How an error message refers to each key of `compute_input_digests`.
_DIGEST_LABELS = {
    "dataset_fingerprint": "the fingerprint of the dataset",
    "training_images_digest": "the hash of the training images",
    "base_model_digest": "the hash of the model",
}

type InputDigests = Mapping[str, str | int | None]


@dataclasses.dataclass
class TrainingProgress:
    """The progress of a training run.

    Attributes:
        step: The number of completed steps.
        sums: The loss and the accuracy, each summed over the completed steps of the current epoch.
        history: The logs of each completed epoch.
    """

    step: int = 0
    sums: list[float] = dataclasses.field(default_factory=lambda: [0.0, 0.0])
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The state of a training run.

    Attributes:
        identity: The settings by flag name, and the digests of the inputs. Only a run with the same identity resumes.
        defaults: The settings whose default was different when the run began.
        progress: The step count and the logs.
        values: The variables of the model, the optimizer and the loss.
        has_learning_rate: Whether `values` includes the learning rate, which format 1 does not store.
    """

    identity: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    progress: TrainingProgress = dataclasses.field(default_factory=TrainingProgress)
    values: list[np.ndarray] = dataclasses.field(default_factory=list)
    has_learning_rate: bool = True

    def write(self, output_directory: OutputDirectory) -> None:
        """Replaces the checkpoint file in `output_directory` atomically."""
        header = json.dumps({"format": FORMAT} | HEADER_SCHEMA.encode(self))
        with output_directory.stage_files() as staging_directory:
            np.savez(staging_directory / CHECKPOINT_FILE, *self.values, header=np.array(header))


_PROGRESS_SCHEMA = Schema(TrainingProgress, [Field("step", "step"), Field("sums", "sums"), Field("history", "history")])
HEADER_SCHEMA = Schema(
    Checkpoint,
    [Field("identity", "identity"), Field("defaults", "defaults"), Field("progress", "progress", _PROGRESS_SCHEMA)],
)


def compute_input_digests(
    split: ImageDataset, training_images: ImageDataset, base_model_digest: str | None
) -> InputDigests:
    """Returns the digests that tie a checkpoint to its inputs, by stored key.

    Args:
        split: The training split of the dataset.
        training_images: The subset of `split` that the model is trained on.
        base_model_digest: The digest of the model to fine-tune, or None for a built-in network.
    """
    return {
        "dataset_fingerprint": split.compute_fingerprint(),
        "training_images_digest": training_images.compute_digest(),
        "base_model_digest": base_model_digest,
    }


def _build_identity(config: TrainConfig, input_digests: InputDigests) -> dict[str, Any]:
    settings = {flag: value for flag, value in config.to_json().items() if flag not in _IGNORED_SETTINGS}
    return settings | dict(input_digests)


def _read_checkpoint(path: Path) -> Checkpoint:
    with as_input_error(f"Cannot read {path}", _RESTART_HINT), np.load(path, allow_pickle=False) as archive:
        header = json.loads(archive["header"].item())
        stored_format = header["format"]
        require_known_format(path, stored_format, FORMAT)
        header = migrate_checkpoint_header(header)
        del header["format"]
        header["identity"] = _IDENTITY_DEFAULTS | header["identity"]
        values = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
        return dataclasses.replace(HEADER_SCHEMA.decode(header), values=values, has_learning_rate=stored_format > 1)


def read_stored_identity(directory: Path | None) -> Mapping[str, Any]:
    """Returns the `identity` of the checkpoint in `directory`. It is empty if there is no readable checkpoint."""
    if directory and (directory / CHECKPOINT_FILE).exists():
        with contextlib.suppress(InputError):
            return _read_checkpoint(directory / CHECKPOINT_FILE).identity
    return {}


def _load_matching_checkpoint(
    path: Path, config: TrainConfig, class_count: int, input_digests: InputDigests
) -> tuple[TrainConfig, Checkpoint]:
    """Returns `config` resolved with the defaults of the checkpoint at `path`, and that checkpoint if it matches."""
    checkpoint = _read_checkpoint(path)
    config = config.with_defaults(**checkpoint.defaults).resolve_defaults(class_count)
    identity = _build_identity(config, input_digests)
    mismatches = [
        f"{_DIGEST_LABELS.get(key, key)} was {stored_value} and is now {identity.get(key)}"
        for key, stored_value in checkpoint.identity.items()
        if stored_value != identity.get(key)
    ]
    if mismatches:
        raise InputError(
            f"{path.parent} contains an unfinished training run with other settings: {'; '.join(mismatches)}.\n"
            f"Pass the original settings to resume it. {_RESTART_HINT}"
        )
    return config, dataclasses.replace(checkpoint, identity=identity)


def load_or_create_checkpoint(
    directory: Path | None, config: TrainConfig, class_count: int, input_digests: InputDigests, *, overwrite: bool
) -> tuple[TrainConfig, Checkpoint]:
    """Loads the checkpoint of this run from `directory`, or creates one at step 0.

    Args:
        directory: The output directory, or None if the run writes no files.
        config: The training settings.
        class_count: The number of classes, on which some defaults depend.
        input_digests: The result of `compute_input_digests`, and the `split_version` of the plan.
        overwrite: Whether to ignore a checkpoint that is corrupt or belongs to another run.

    Returns:
        `config` with all defaults resolved, and the checkpoint. A new checkpoint has no `values`.

    Raises:
        InputError: The checkpoint is corrupt or belongs to another run, and `overwrite` is False.
    """
    try:
        if directory and (directory / CHECKPOINT_FILE).exists():
            return _load_matching_checkpoint(directory / CHECKPOINT_FILE, config, class_count, input_digests)
    except InputError:
        if not overwrite:
            raise
    config = config.resolve_defaults(class_count)
    return config, Checkpoint(_build_identity(config, input_digests))
