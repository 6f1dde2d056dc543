"""The subcommands. Each calls one library function, prints its result and returns an exit status."""

from pathlib import Path
from typing import Any

import tfrobust
from tfrobust.cli.command import VERBOSE_FLAG, Command
from tfrobust.config.study import STUDIES
from tfrobust.core.errors import MachineError, escape_control_characters, format_list
from tfrobust.core.keywords import Flag
from tfrobust.core.runtime.progress import log_progress

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_REQUIREMENT_NOT_MET = 3
EXIT_ALARM = 3


def print_result(result: object) -> None:
    """Prints and flushes `result`, so that a full disk behind standard output is not attributed to a directory."""
    try:
        print(escape_control_characters(result), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MachineError(f"Cannot write to standard output: {error.strerror}. Redirect it elsewhere.") from error


def _print_report(report: "tfrobust.Report", out: str | None) -> int:
    """Prints `report` and its failures, and returns the exit status."""
    print_result(report)
    if out:
        print_result(f"\nThe report is in {Path(out, 'report.html')}")
    for failure in report.failures:
        log_progress(failure)
    if report.failed:
        log_progress(f"Error: {format_list(report.failed)} could not be measured. The other results are complete.")
        return EXIT_FAILURE
    return EXIT_REQUIREMENT_NOT_MET if report.failures else EXIT_SUCCESS


def _run_demo(out: str = "tfrobust-demo", quiet: bool = False) -> int:
    from tfrobust.experiments.demo import run_demo

    return _print_report(run_demo(Path(out), quiet=quiet), out)


def _run_train(dataset: str, out: str, overwrite: bool = False, quiet: bool = False, **options: Any) -> int:
    from tfrobust.commands.train import run_training
    from tfrobust.config.train import TrainConfig

    result = run_training(dataset, out, TrainConfig(**options), overwrite=overwrite, quiet=quiet)
    if result.summary:  # Only the chief worker has one.
        print_result(f"The model is in {Path(out, 'model.keras')}\n{result.summary}")
    return EXIT_SUCCESS


def _run_check(*models: str, **keywords: Any) -> int:
    return _print_report(tfrobust.check(list(models), **keywords), keywords.get("out"))


def _run_export(*models: str, out: str, **keywords: Any) -> int:
    print_result(tfrobust.export(list(models), out=out, **keywords))
    print_result(f"\nThe export is in {out}")
    return EXIT_SUCCESS


def _run_monitor(export: str, **keywords: Any) -> int:
    report = tfrobust.monitor(export, **keywords)
    print_result(report)
    if out := keywords.get("out"):
        print_result(f"\nThe report is in {Path(out, 'monitor.html')}, and each decision is in images.csv")
    return EXIT_ALARM if report.alarm else EXIT_SUCCESS


def _run_reproduce(study: str, out: str, **keywords: Any) -> int:
    from tfrobust.experiments.run import reproduce

    print_result(reproduce(study, Path(out), **keywords))
    return EXIT_SUCCESS


def _create_dataset_flag(help: str) -> Flag:
    return Flag("dataset", help, is_path=True, is_required=True)


def _create_out_flag(contents: str, default_behavior: str | None = None) -> Flag:
    """Returns `--out` for a directory with `contents`. It is required unless there is a `default_behavior`."""
    help = f"The output directory for {contents}. {default_behavior or ''}".strip()
    return Flag("out", help, is_path=True, is_required=default_behavior is None)


_DATASET_FLAG = _create_dataset_flag(
    "A directory of class directories; a CSV, array or Parquet file; a zip of those; a TFDS name; or sample:mnist."
)
_OOD_FLAG = Flag(
    "ood",
    "Out-of-distribution (OOD) datasets, separated by commas. The flag may be repeated.",
    is_path=True,
    is_repeatable=True,
)
_OVERWRITE_FLAG = Flag("overwrite", "Replace a finished result in --out.", is_boolean=True)
_QUIET_FLAG = Flag("quiet", "Print no progress.", is_boolean=True)
_NOT_SAVED = "Without it, nothing is saved."

COMMANDS = {
    "demo": Command(
        summary="Train three small models on the built-in sample, check them and export the best.",
        usage="[--out=DIR]",
        run=_run_demo,
        parameter_flags=(_create_out_flag("the models and the report", "Default: tfrobust-demo."), _QUIET_FLAG),
    ),
    "train": Command(
        summary="Train a classifier on the training split. The same command resumes an interrupted run.",
        usage="--dataset=SRC --out=DIR [flags]",
        run=_run_train,
        parameter_flags=(
            _DATASET_FLAG,
            _create_out_flag("model.keras, probe.csv, probe.png and train.flags"),
            _OVERWRITE_FLAG,
            _QUIET_FLAG,
        ),
        config_class="tfrobust.config.train:TrainConfig",
    ),
    "check": Command(
        summary="Evaluate saved classifiers on the test split, and recommend one to deploy.",
        usage="MODEL... --dataset=SRC [--out=DIR] [flags]",
        run=_run_check,
        parameter_flags=(
            _DATASET_FLAG,
            _create_out_flag("report.html, report.json, images.csv and the plots", _NOT_SAVED),
            _OOD_FLAG,
            Flag(
                "validation",
                "A labeled dataset for temperature scaling and for the decision rule of --costs.",
                is_path=True,
            ),
            Flag("scheduler", "The address of a Dask scheduler, to distribute the work over its workers."),
            _QUIET_FLAG,
        ),
        config_class="tfrobust.config.check:CheckConfig",
        validator_class="tfrobust.evaluation.config:EvaluationConfig",
        min_argument_count=1,
        max_argument_count=None,
    ),
    "export": Command(
        summary="Write a model that abstains, with an error guarantee calibrated on the test split.",
        usage="MODEL... --dataset=SRC --out=DIR [flags]",
        run=_run_export,
        parameter_flags=(
            _DATASET_FLAG,
            _create_out_flag("the SavedModel or model.tflite"),
            _OOD_FLAG,
            _OVERWRITE_FLAG,
            _QUIET_FLAG,
        ),
        config_class="tfrobust.config.export:ExportConfig",
        min_argument_count=1,
        max_argument_count=None,
    ),
    "monitor": Command(
        summary="Run an export on new images, and test them for drift from its test data.",
        usage="EXPORT --dataset=SRC [--out=DIR] [flags]",
        run=_run_monitor,
        parameter_flags=(
            _create_dataset_flag(
                "A directory of images, an .npy or .npz file, or any dataset that check reads. Labels are optional."
            ),
            _create_out_flag("monitor.html, monitor.json and images.csv", _NOT_SAVED),
            _QUIET_FLAG,
        ),
        config_class="tfrobust.config.monitor:MonitorConfig",
        min_argument_count=1,
        max_argument_count=1,
    ),
    "reproduce": Command(
        summary="Run one of the studies. The same command resumes it, or redraws it from the cached results.",
        usage=f"{'|'.join(STUDIES)} --out=DIR [flags]",
        run=_run_reproduce,
        parameter_flags=(_create_out_flag("the results, tables and plots"), _QUIET_FLAG),
        config_class="tfrobust.config.study:StudyConfig",
        min_argument_count=1,
        max_argument_count=1,
    ),
}


def list_keyword_flags() -> list[Flag]:
    """Returns the flags of all commands that are also keyword arguments in Python."""
    return [flag for command in COMMANDS.values() for flag in command.list_flags() if flag is not VERBOSE_FLAG]
