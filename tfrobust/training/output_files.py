"""Locks the output directory of a training run, and writes its files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import keras

from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import InputError
from tfrobust.core.training_record import TrainingRecord
from tfrobust.reporting import probe_report
from tfrobust.storage.files import write_json
from tfrobust.storage.output_directory import OutputDirectory, lock_output_directory
from tfrobust.storage.training_record import write_training_record
from tfrobust.training.summary import format_flagfile, needs_class_file
from tfrobust.training.trainer.checkpoints import CHECKPOINT_FILE
from tfrobust.training.trainer.distribution import get_strategy, is_chief, sum_over_replicas
from tfrobust.training.trainer.fitting import FitResult

_MODEL_FILE = "model.keras"
_FLAGFILE = "train.flags"
_CLASS_FILE = "classes.json"
_FILES = (_MODEL_FILE, _FLAGFILE, CHECKPOINT_FILE, *probe_report.PROBE_FILES)


@contextlib.contextmanager
def lock_on_chief(path: Path | None, config: TrainConfig, *, overwrite: bool) -> Iterator[OutputDirectory | None]:
    """Locks the output directory `path` on the chief worker, and yields None on the other workers.

    Raises:
        InputError: On every worker, if the chief cannot write to `path`.
    """
    strategy = get_strategy(config.strategy)
    file_names = (*_FILES, _CLASS_FILE) if needs_class_file(config) else _FILES
    with contextlib.ExitStack() as stack:
        output_directory = None
        lock_error = None
        try:
            if is_chief(strategy):
                lock = lock_output_directory(path, "train", file_names, [config.model], overwrite=overwrite)
                output_directory = stack.enter_context(lock)
        except InputError as error:
            lock_error = error
        if sum_over_replicas(strategy, lock_error is not None):
            raise lock_error or InputError("The chief worker cannot write to --out. See its log for the cause.")
        yield output_directory


def write_training_files(
    output_directory: OutputDirectory,
    model: keras.Model,
    record: TrainingRecord,
    fit_result: FitResult,
    config: TrainConfig,
    dataset_name: str,
) -> None:
    """Writes `model` with its `record`, the probe report and the flagfile, and then removes the checkpoint."""
    with output_directory.stage_files() as staging_directory:
        model.save(staging_directory / _MODEL_FILE)
        write_training_record(staging_directory / _MODEL_FILE, record)
        probe_report.write_probe_report(staging_directory, fit_result.logs)
        flagfile = format_flagfile(config, dataset_name, output_directory.path)
        (staging_directory / _FLAGFILE).write_text(flagfile, encoding="utf-8")
        if needs_class_file(config):
            write_json(staging_directory / _CLASS_FILE, config.classes)
    output_directory.remove([CHECKPOINT_FILE])
