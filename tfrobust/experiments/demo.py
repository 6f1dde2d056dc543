"""The demo, which trains, checks and exports three small models on the built-in sample."""

from pathlib import Path
from typing import Any

import tfrobust
from tfrobust.commands.train import run_training
from tfrobust.config.train import TrainConfig
from tfrobust.core.runtime.progress import log_progress
from tfrobust.reporting.report import REPORT_FILES
from tfrobust.storage.output_directory import lock_output_directory

_DATASET = "sample:mnist"
_OOD_DATASET = "sample:fashion"
_MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "mlp": {"network": "mlp"},
    "cnn_evidential": {"network": "cnn1", "head": "evidential"},
    "cnn_augmented": {"network": "cnn1", "noise": 0.4, "shift": 2},
}


def run_demo(out: Path, *, quiet: bool) -> "tfrobust.Report":
    """Writes the models, their report and an export of the recommended model into `out`, and returns the report."""
    with lock_output_directory(out, "check", REPORT_FILES) as output_directory:
        model_paths = _train_models(output_directory.path / "models", quiet=quiet)
        report = tfrobust.check(model_paths, _DATASET, output_directory.path, ood=_OOD_DATASET, quiet=quiet)
        if best_model := report.recommended:
            export_directory = output_directory.path / "export"
            record = tfrobust.export(
                model_paths[best_model], _DATASET, export_directory, max_error=0.02, overwrite=True, quiet=quiet
            )
            if not quiet:
                log_progress(f"Exported {best_model} to {export_directory}. {record}\n")
        return report


def _train_models(directory: Path, *, quiet: bool) -> dict[str, Path]:
    """Trains the models that `directory` does not contain yet, and returns the paths of all models by name."""
    model_paths = {name: directory / name / "model.keras" for name in _MODEL_SETTINGS}
    for name, path in model_paths.items():
        if not quiet:
            log_progress(f"{'Reusing' if path.exists() else 'Training'} {name}")
        if not path.exists():
            run_training(_DATASET, path.parent, TrainConfig(**_MODEL_SETTINGS[name]), quiet=quiet)
    return model_paths
