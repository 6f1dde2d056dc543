"""`train`: trains or fine-tunes a classifier, and writes its files."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from tfrobust.config.options import accept_options
from tfrobust.config.train import TrainConfig
from tfrobust.core.errors import translate_resource_errors
from tfrobust.core.runtime.progress import log_progress
from tfrobust.core.training_record import attach_record
from tfrobust.storage.files import StrPath
from tfrobust.training.callbacks.probe import HeldOutProbe
from tfrobust.training.class_weights import compute_class_weights
from tfrobust.training.output_files import lock_on_chief, write_training_files
from tfrobust.training.preparation import compute_image_ids, find_test_source, prepare_inputs
from tfrobust.training.recall_summary import format_recalls
from tfrobust.training.resuming import plan_resumable_run
from tfrobust.training.splits import select_unseen_images
from tfrobust.training.summary import format_accuracy, format_check_command
from tfrobust.training.trainer.distribution import get_strategy, is_chief
from tfrobust.training.trainer.fitting import fit, make_loss


class TrainingResult(NamedTuple):
    """The result of `run_training`.

    Attributes:
        model: The trained model.
        summary: Its validation accuracy and recalls, and the command that checks it. None except on the chief worker.
    """

    model: keras.Model
    summary: str | None


@accept_options(TrainConfig)
def train(
    dataset: Any,
    out: StrPath | None = None,
    *,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> keras.Model:
    """Trains a built-in network, or fine-tunes a copy of `model`.

    Args:
        dataset: A dataset's name or path, `(images, labels)`, or a dataset object. Its training split is read.
        out: The output directory for `model.keras`, `probe.csv`, `probe.png` and `train.flags`. It holds a checkpoint
            until training ends, and the same call resumes from it. If it is None, nothing is saved.
        callbacks: Keras callbacks. Their logs include `val_loss`, `val_accuracy` and the probe's metrics, as does the
            returned model's `history`.
        overwrite: Whether to replace a finished run in `out`, or an unfinished one with other options.
        quiet: Whether to suppress all output.
        **options: The arguments under "Keyword Args". Each also accepts the text of its command-line flag.

    Returns:
        The trained model, in float32. A built-in network takes pixels from 0 to 1 and outputs logits. A fine-tuned
        model takes the same inputs as `model`. It keeps a final softmax or sigmoid if its head is unchanged, and
        otherwise outputs logits.

    Raises:
        InputError: An argument or the dataset is invalid, `out` holds another run, or the loss diverged.
        MachineError: The disk is full or memory is exhausted.

    Examples:
        >>> model = train("sample:mnist", network="mlp", head="evidential", limit=200, epochs=1, quiet=True)
        >>> model.output_shape, len(model.history.history["val_accuracy"])
        ((None, 10), 1)
    """
    result = run_training(dataset, out, TrainConfig(**options), callbacks=callbacks, overwrite=overwrite, quiet=quiet)
    if result.summary and not quiet:
        log_progress(result.summary)
    return result.model


def run_training(
    dataset: Any,
    out: StrPath | None,
    config: TrainConfig,
    *,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    overwrite: bool = False,
    quiet: bool = False,
) -> TrainingResult:
    """Runs `train` with the options in `config`, and returns the summary instead of printing it."""
    is_chief_worker = is_chief(get_strategy(config.strategy))
    path = None if out is None else Path(out).expanduser()
    quiet = quiet or not is_chief_worker
    with lock_on_chief(path, config, overwrite=overwrite) as output_directory, translate_resource_errors():
        plan, config, checkpoint = plan_resumable_run(dataset, config, path, overwrite=overwrite)
        class_weights = compute_class_weights(config.class_weight, plan.training, plan.class_count)
        specification = plan.build_specification(config, make_loss(config).head)
        for line in () if quiet else (*plan.notes, *plan.describe(specification)):
            log_progress(line)
        compute_image_ids(plan.training, quiet=quiet)
        record = plan.build_record()
        plan = dataclasses.replace(plan, validation=select_unseen_images(plan.validation, record))
        base_y_pred = plan.base_model.predict_classes(plan.validation) if plan.base_model else None
        test_source = find_test_source(dataset, config) if plan.dataset_name else None
        probe = HeldOutProbe(
            plan.validation, specification.preprocessing, config.layer, last_epoch_only=config.reuses_features
        )
        fit_result = fit(
            specification,
            *prepare_inputs(plan, specification, quiet=quiet),
            config,
            augmentation=plan.augmentation,
            class_weights=class_weights,
            callbacks=[probe, *callbacks],
            checkpoint=checkpoint,
            output_directory=output_directory,
            quiet=quiet,
        )
        model = specification.model
        model.history = fit_result.to_history()
        attach_record(model, record)
        if output_directory:
            write_training_files(output_directory, model, record, fit_result, config, plan.dataset_name)
    paragraphs = (
        format_accuracy(plan, record, fit_result.y_pred),
        format_recalls(plan, fit_result.y_pred, base_y_pred),
        format_check_command(plan, test_source, path),
    )
    return TrainingResult(model, "\n".join(paragraphs) if is_chief_worker else None)
