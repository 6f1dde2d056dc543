"""The `reproduce` command, which runs a study and renders its results."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from tfrobust.config.study import STUDIES, StudyConfig
from tfrobust.core.errors import create_unknown_name_error
from tfrobust.experiments.study_cache import STUDY_FILE
from tfrobust.storage.output_directory import lock_output_directory


def reproduce(study: str, out: Path, *, quiet: bool = False, **settings: Any) -> str:
    """Computes the runs of `study` that `out` does not contain yet, and renders the study from all runs.

    Args:
        study: One of `STUDIES`. The module of that name defines `run_study`, and the `FILES` that it writes.
        out: The output directory.
        quiet: Whether to print no progress.
        **settings: The fields of `StudyConfig`.

    Returns:
        A summary with one line for each claim.
    """
    if study not in STUDIES:
        raise create_unknown_name_error("study", study, STUDIES)
    config = StudyConfig.from_keywords(settings)
    config = dataclasses.replace(config, dataset=config.dataset or ("cifar10" if study == "photos" else "mnist"))
    module = importlib.import_module(f"tfrobust.experiments.{study}")
    output_names = ["README.md", STUDY_FILE, *module.FILES]
    with lock_output_directory(out, "reproduce", output_names, [config.model]) as output_directory:
        report = module.run_study(config, output_directory, quiet=quiet)
        report.write(study, output_directory)
    lines = [
        f"{'holds' if claim.holds else 'does not hold':<13}  {claim.statement}: {claim.result}"
        for claim in report.claims
    ]
    return "\n".join([*lines, f"\nThe tables and plots are in {out}"])
