"""The `numbers.json` of a study, which stores the result of each run as soon as it is computed."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfrobust.core.errors import InputError, as_input_error, require_known_format
from tfrobust.core.runtime.progress import log_progress
from tfrobust.storage.migrations import migrate_study
from tfrobust.storage.output_directory import OutputDirectory
from tfrobust.storage.schema import Field, Schema

FORMAT = 2
STUDY_FILE = "numbers.json"

# The JSON result of one run. Each study defines the keys of its runs, and they are part of the stored format.
type RunResult = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StudyRecord:
    """The content of `numbers.json`.

    Attributes:
        settings: The settings that all runs have in common.
        runs: The result of each run by name.
        format1_runs: The names of the runs that tfrobust 0.1 measured.
    """

    settings: dict[str, Any]
    runs: dict[str, RunResult] = dataclasses.field(default_factory=dict)
    format1_runs: list[str] = dataclasses.field(default_factory=list)


STUDY_SCHEMA = Schema(
    StudyRecord, [Field("settings", "settings"), Field("runs", "runs"), Field("format_1_runs", "format1_runs")]
)


def _read_study_record(path: Path) -> StudyRecord:
    with as_input_error(f"Cannot read {path}"):
        content = json.loads(path.read_bytes())
        require_known_format(path, content["format"], FORMAT)
        content = migrate_study(content)
        del content["format"]
        return STUDY_SCHEMA.decode(content)


class StudyCache:
    """The stored runs of a study, which make it resumable.

    Args:
        output_directory: The directory that contains `numbers.json`.
        settings: The settings that all runs must have in common.
        quiet: Whether to print no progress.

    Raises:
        InputError: `numbers.json` is corrupt or has other `settings`.
    """

    def __init__(self, output_directory: OutputDirectory, settings: dict[str, Any], *, quiet: bool) -> None:
        self._output_directory = output_directory
        self._quiet = quiet
        path = output_directory.path / STUDY_FILE
        self._record = _read_study_record(path) if path.exists() else StudyRecord(settings)
        if self._record.settings != settings:
            raise InputError(
                f"{output_directory.path} contains a study with the settings {self._record.settings}, but this run has "
                f"{settings}. Choose another --out."
            )

    def describe_provenance(self) -> dict[str, Any]:
        """Returns the template variables that say which release and which devices measured the stored runs."""
        runs = self._record.runs
        return {
            "run_count": len(runs),
            "format1_run_count": len(self._record.format1_runs),
            "devices": sorted({run["device"] for run in runs.values() if run.get("device")}),
        }

    def load_or_compute(self, tasks: Mapping[str, Callable[[], RunResult]]) -> dict[str, RunResult]:
        """Returns the result of each of `tasks` by name. Only those without a stored result are run."""
        runs = self._record.runs
        for task_number, (name, compute_result) in enumerate(tasks.items(), 1):
            if name not in runs:
                if not self._quiet:
                    log_progress(f"{task_number}/{len(tasks)}: {name}")
                # The round trip makes a computed result identical to a loaded one.
                runs[name] = json.loads(json.dumps(compute_result()))
                self._save()
        return {name: runs[name] for name in tasks}

    def _save(self) -> None:
        content = {"format": FORMAT} | STUDY_SCHEMA.encode(self._record)
        text = json.dumps(content, allow_nan=False, separators=(",", ":"))
        with self._output_directory.stage_files() as staging_directory:
            (staging_directory / STUDY_FILE).write_text(text + "\n", encoding="utf-8")
