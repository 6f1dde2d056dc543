"""Plans a training run so that it continues the unfinished run in its output directory, if there is one."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrobust.config.train import TrainConfig
from tfrobust.training.plan import TrainingPlan, make_plan
from tfrobust.training.preparation import resolve_precision
from tfrobust.training.trainer.checkpoints import (
    Checkpoint,
    compute_input_digests,
    load_or_create_checkpoint,
    read_stored_identity,
)


def _load_checkpoint(plan: TrainingPlan, directory: Path | None, *, overwrite: bool) -> tuple[TrainConfig, Checkpoint]:
    base_model_digest = plan.base_model.info.digest if plan.base_model else None
    digests = compute_input_digests(plan.split, plan.training, base_model_digest) if directory else {}
    inputs = {**digests, "split_version": plan.split_version}
    return load_or_create_checkpoint(directory, plan.config, plan.class_count, inputs, overwrite=overwrite)


def plan_resumable_run(
    data_source: Any, config: TrainConfig, directory: Path | None, *, overwrite: bool
) -> tuple[TrainingPlan, TrainConfig, Checkpoint]:
    """Returns the plan, the configuration with all defaults resolved, and the checkpoint to start from.

    A resumed run keeps the validation split that it began with. With `precision="auto"`, it also keeps its precision.

    Raises:
        InputError: The checkpoint in `directory` is corrupt or belongs to another run, and `overwrite` is False.
    """
    plan = make_plan(data_source, resolve_precision(config))
    if identity := read_stored_identity(directory):
        resumed_plan = plan.with_split_version(identity["split_version"])
        if config.precision == "auto":
            resumed_config = dataclasses.replace(
                plan.config, precision=identity.get("precision", plan.config.precision)
            )
            resumed_plan = dataclasses.replace(resumed_plan, config=resumed_config)
        resolved_config, checkpoint = _load_checkpoint(resumed_plan, directory, overwrite=overwrite)
        if checkpoint.values:
            return resumed_plan, resolved_config, checkpoint
    return plan, *_load_checkpoint(plan, directory, overwrite=overwrite)
