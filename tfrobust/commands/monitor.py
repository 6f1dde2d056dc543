"""`monitor`: runs an export on new images, and tests them for drift."""

import os
from typing import Any

from tfrobust.backends.served_model import open_export
from tfrobust.config.monitor import MonitorConfig
from tfrobust.config.options import accept_options
from tfrobust.core.errors import InputError, MachineError
from tfrobust.data.images.thumbnails import THUMBNAIL_SIZE, to_thumbnail
from tfrobust.monitoring.analysis import OUTLIER_COUNT, analyze_decisions
from tfrobust.monitoring.decision_table import DecisionTable
from tfrobust.monitoring.decisions import compute_decisions
from tfrobust.monitoring.inputs import read_inputs
from tfrobust.reporting.monitor_report import MONITOR_FILES, MonitorReport
from tfrobust.storage.files import StrPath
from tfrobust.storage.output_directory import lock_output_directory


def _create_outlier_thumbnails(table: DecisionTable) -> list[str]:
    images = table.dataset.read_unresized(table.decisions.find_outliers(OUTLIER_COUNT), THUMBNAIL_SIZE)
    return [to_thumbnail(image, THUMBNAIL_SIZE) for image in images]


@accept_options(MonitorConfig)
def monitor(
    export: StrPath, dataset: Any, out: StrPath | None = None, *, quiet: bool = False, **options: Any
) -> MonitorReport:
    """Runs an export on new images, and tests them for drift from the images that it was tested on.

    If the images have labels, the export's guarantees on errors and misses are tested too.

    Args:
        export: What `export` wrote: its directory, a directory of numbered versions, or its `.tflite` file.
        dataset: Images, with or without labels: a source's name or path, arrays, or a dataset object.
        out: The output directory for `monitor.json`, `monitor.html` and `images.csv`. If None, nothing is written.
        quiet: If true, no progress is printed.
        **options: The keyword arguments below.

    Returns:
        A `MonitorReport`. Drift or a broken guarantee sets its `alarm`, and raises no exception.

    Raises:
        InputError: `export` is not an export, `dataset` cannot be read, or an option is invalid.
        MachineError: Memory or disk space ran out. Its `report` holds the result, if that was complete.

    Examples:
        Given an export in the directory `served`:

        ```python
        report = tfrobust.monitor("served", "sample:fashion", "monitoring")
        print(report.alarm, report.accepted_share)
        abstentions = report.images().query("not accept")
        ```
    """
    config = MonitorConfig(**options)
    if not isinstance(export, str | os.PathLike):
        raise InputError(
            f"`export` must be the path that `tfrobust export` wrote to, got a value of type {type(export).__name__}."
        )
    report = None
    try:
        with lock_output_directory(out, "monitor", MONITOR_FILES, [export]) as output_directory:
            model = open_export(os.path.expanduser(export), config.trust_model, config.batch_size)
            inputs = read_inputs(dataset, config, model.record)
            decisions = compute_decisions(model, inputs.dataset, quiet=quiet)
            result, table = analyze_decisions(os.fspath(export), model.record, inputs, decisions, config)
            report = MonitorReport(result, table, _create_outlier_thumbnails(table) if config.thumbnails else [])
            if output_directory:
                with output_directory.stage_files() as staging_directory:
                    report.write_files(staging_directory)
    except MachineError as error:
        error.report = report
        raise
    return report
