"""`export`: selects a model, calibrates its thresholds on held-out images, and writes a model that can abstain."""

import dataclasses
from typing import Any

from tfrobust.backends.litert.graph import import_tflite_schema
from tfrobust.config.export import ExportConfig
from tfrobust.config.options import accept_options
from tfrobust.core.export_record import TFLITE_FILE, ExportRecord
from tfrobust.core.redaction import redact_paths
from tfrobust.exporting.fitting import ExportFitter
from tfrobust.exporting.selection import build_guarantee, select_best_export
from tfrobust.models.leakage import open_labeled_source
from tfrobust.models.ood_datasets import open_ood_sets, parse_ood_sources
from tfrobust.models.specs import build_model_specs, read_stored_data_range
from tfrobust.storage.files import StrPath
from tfrobust.storage.output_directory import lock_output_directory

FILES = ("saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra", TFLITE_FILE)


@accept_options(ExportConfig)
def export(
    model: Any,
    dataset: Any,
    out: StrPath,
    *,
    ood: Any = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> ExportRecord:
    """Writes a model that embeds its preprocessing, temperature and abstention thresholds.

    With 95% confidence, its error rate among accepted inputs from the distribution of `dataset` is at most `max_error`,
    and the miss rate of each class in `max_miss_rate` is at most its bound. With `costs`, its labels minimize the
    expected cost.

    Args:
        model: A Keras model or the path of a saved one; a list of them; or a dict of them by name. Of several, the
            one with the highest acceptance rate, the lowest cost or the fewest flagged images is exported, and the
            guarantee is corrected for that selection.
        dataset: Labeled images that the models were not trained on. If it has splits, the test split calibrates the
            thresholds, and the training split provides the class centroids of the distance test.
        out: The output directory.
        ood: Out-of-distribution images: a dataset, a list of datasets, or a dict of them by name.
        overwrite: Whether to replace an existing export in `out`.
        quiet: Whether to suppress progress output.
        **options: The arguments under "Keyword Args". Each also accepts the text of its command-line flag. One that
            takes a value for each model accepts a list.

    Returns:
        The export's record, with its guarantee, thresholds and acceptance rate. Printing it gives a summary.

    Raises:
        InputError: An argument is invalid, or no model is valid and satisfies the guarantee. No files are written.
        MachineError: The disk is full or memory is exhausted.

    Examples:
        >>> import tempfile, tfrobust
        >>> model = tfrobust.train("sample:mnist", network="mlp", limit=2000, epochs=3, quiet=True)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     record = export(model, "sample:mnist", directory, max_error=0.2, limit=500, quiet=True)
        >>> record.max_error, record.accepted_error < 0.2
        (0.2, True)
    """
    config = ExportConfig(**options)
    specs = build_model_specs(model, config)
    classes = options.get("classes")
    if config.format == "tflite":
        import_tflite_schema()  # Fails early if LiteRT is not installed.
    inputs = [[spec.source for spec in specs], classes]
    with lock_output_directory(out, "export", FILES, inputs, overwrite=overwrite) as output_directory:
        source = open_labeled_source(dataset, config.data_range, config, read_stored_data_range(specs))
        test_set = source.read("test").sample(config.limit, config.seed)
        test_set.y_true  # noqa: B018 (raises if the dataset has no labels)
        ood_sets = open_ood_sets(ood, config, test_set)
        guarantee = build_guarantee(config, len(specs), ood_sets)
        best_export = select_best_export(specs, ExportFitter(source, test_set, ood_sets, guarantee, config, quiet))
        paths = [dataset, classes, *parse_ood_sources(ood).values(), *config.imports, *(spec.path for spec in specs)]
        record = dataclasses.replace(best_export.record, notes=redact_paths(best_export.record.notes, paths))
        with output_directory.stage_files() as staging_directory:
            dataclasses.replace(best_export, record=record).save(staging_directory)
    return dataclasses.replace(record, path=output_directory.path.absolute())
