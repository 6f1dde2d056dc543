"""Formats the summary of a finished training run: its flagfile, its held-out accuracy and the `check` command."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np

from tfrobust.config.options import format_flag_line
from tfrobust.config.train import TrainConfig
from tfrobust.core.training_record import TrainingRecord
from tfrobust.data.loading import resolve_source_name
from tfrobust.stats.intervals import compute_wilson_interval
from tfrobust.training.plan import TrainingPlan
from tfrobust.training.splits import compute_leakage_mask

_MAX_INLINE_CLASS_COUNT = 30


def needs_class_file(config: TrainConfig) -> bool:
    """Returns whether `config.classes` needs `classes.json`, because it is long or a name contains a separator."""
    return len(config.classes) > _MAX_INLINE_CLASS_COUNT or any(set(name) & set(",\n/\\") for name in config.classes)


def _format_list_flags(config: TrainConfig, output_directory: Path) -> dict[str, str]:
    """Returns the value of each list-valued flag of `config`, by flag name."""
    class_file = output_directory.resolve() / "classes.json"
    imports = (resolve_source_name(module) if module.endswith(".py") else module for module in config.imports)
    return {
        "classes": str(class_file) if needs_class_file(config) else ",".join(config.classes),
        "input_mean": ",".join(map(str, config.input_mean or ())),
        "input_std": ",".join(map(str, config.input_std or ())),
        "import": ",".join(imports),
    }


def format_flagfile(config: TrainConfig, dataset_name: str, output_directory: Path) -> str:
    """Returns the text of `train.flags`. An in-memory model gives an empty `--model`, so a rerun must specify one."""
    flags = {"dataset": dataset_name, "out": output_directory.resolve(), **_format_list_flags(config, output_directory)}
    lines = [format_flag_line(name, value) for name, value in flags.items() if value]
    if config.model is not None:
        model_path = str(Path(config.model).expanduser().resolve()) if isinstance(config.model, str) else ""
        lines.append(format_flag_line("model", model_path))
    scalar_config = dataclasses.replace(config, classes=(), input_mean=None, input_std=None, imports=())
    vars(scalar_config)["model"] = None  # `replace` would validate the other flags as those of a built-in network.
    return "\n".join([*lines, *scalar_config.to_flag_lines()]) + "\n"


def _format_check_flags(plan: TrainingPlan, output_directory: Path, *, use_baseline: bool) -> list[str]:
    """Returns the flags of `check`. Only the baseline needs preprocessing flags: the trained model stores them."""
    config = plan.config
    base_model = plan.base_model
    list_flags = _format_list_flags(config, output_directory)
    flags = [f"--import={list_flags['import']}"] if config.imports else []
    flags += ["--trust_model"] if config.trust_model else []
    flags += ["--trust_inputs"] if config.trust_inputs else []
    flags += [f"--label_column={config.label_column}"] if config.label_column else []
    if base_model and use_baseline:
        preprocessing = config.preprocessing
        if not (preprocessing.range or base_model.info.preprocessing.range):
            preprocessing = dataclasses.replace(preprocessing, range=base_model.preprocessing.range)
        flags += [f"--baseline={config.model}", *preprocessing.to_flags()]
        flags += [f"--classes={list_flags['classes']}"] if config.classes else []
        flags += [f"--data_format=,{config.data_format}"] if config.data_format else []
        flags += [f"--output=,{config.output}"] if config.output else []
    return flags


def format_accuracy(plan: TrainingPlan, record: TrainingRecord, y_pred: np.ndarray) -> str:
    """Formats the accuracy of `y_pred` on `plan.validation`, with its confidence interval and any leakage warning."""
    image_count = len(plan.validation)
    accuracy = float(np.mean(y_pred == plan.validation.y_true))
    low, high = compute_wilson_interval(accuracy, image_count)
    line = (
        f"Held-out accuracy: {accuracy:.4f} on {image_count:,} images "
        f"(95% confidence interval {low:.4f} to {high:.4f})."
    )
    if compute_leakage_mask(plan.validation, record).any():
        return f"{line} Leakage inflates it: the model was trained on all of these images, or on duplicates."
    return line if plan.has_complete_history else f"{line} The base model may have been trained on these images."


def format_check_command(plan: TrainingPlan, test_source: str | None, output_directory: Path | None) -> str:
    """Formats the command that checks the trained model, against the base model if that has the same classes.

    Args:
        plan: The plan of the run.
        test_source: Name of the data source if it has a test or validation split. None gives a placeholder.
        output_directory: Directory of the trained model. If the model or the data is only in memory, the command is a
            Python call.
    """
    use_baseline = plan.base_model is not None and plan.base_model.has_same_classes
    heading = "To compare it with the base model" if use_baseline else "To check it"
    if not (output_directory and plan.dataset_name and (isinstance(plan.config.model, str) or not use_baseline)):
        return f"{heading}:\n  tfrobust.check(trained, test_data{', baseline=base_model' if use_baseline else ''})"
    if test_source is None:
        heading = f"{heading}, on a separate test set"
        test_source = "TEST_IMAGES"
    path = f"./{output_directory}" if str(output_directory).startswith("-") else str(output_directory)
    flags = [f"--dataset={test_source}", *_format_check_flags(plan, output_directory, use_baseline=use_baseline)]
    return f"{heading}:\n  {shlex.join(['tfrobust', 'check', path, *flags])}"
