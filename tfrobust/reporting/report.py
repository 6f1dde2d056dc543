"""`Report`, the result of `check`."""

import functools
from pathlib import Path
from typing import Any, Self

import pandas as pd

from tfrobust.core.errors import InputError
from tfrobust.evaluation.analysis.records import Analysis
from tfrobust.evaluation.metric_key import MetricKey
from tfrobust.reporting.content import list_failures
from tfrobust.reporting.html import render_html
from tfrobust.reporting.markdown import render_markdown
from tfrobust.reporting.plots import catalog as plot_catalog
from tfrobust.reporting.redaction import redact_analysis
from tfrobust.reporting.report_schema import read_analysis, serialize_analysis
from tfrobust.reporting.terminal import render_text
from tfrobust.storage.files import StrPath, write_json
from tfrobust.storage.output_directory import OutputDirectory, lock_output_directory

REPORT_FILES = (
    "report.json",
    "report.html",
    "summary.md",
    "images.csv",
    *(f"{name}.png" for name in plot_catalog.PLOT_INPUTS),
)


class Report:
    """The metrics, ranking and verdict that `tfrobust.check` returns.

    Printing a report shows its table and verdict, and a notebook displays its HTML page.

    >>> import numpy as np
    >>> import tfrobust
    >>> labels = np.arange(100) % 2
    >>> images = (np.random.default_rng(0).random((100, 4, 4, 1)) + 3 * labels[:, None, None, None]) / 4
    >>> def classify(batch):
    ...     return np.stack([np.full(len(batch), 5.0), 10 * batch.mean(axis=(1, 2, 3))], axis=1)
    >>> report = tfrobust.check(classify, (images, labels), checks="clean", require="accuracy>=0.9", quiet=True)
    >>> report.recommended, report.failures
    ('classify', [])
    >>> report.figures("classify")["accuracy"]
    1.0
    >>> len(report.images())
    100

    Args:
        analysis: The typed results. Users get a report from `tfrobust.check` or `Report.load`.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Loads a report that `check` or `write` stored.

        Args:
            path: A `report.json`, or the directory that contains one.

        Returns:
            The report. Its per-image results are read only when `images` is called.

        Raises:
            InputError: `path` is not a readable report, or it is from a newer tfrobust.
        """
        path = Path(path).expanduser().absolute()
        return cls(read_analysis(path / "report.json" if path.is_dir() else path))

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """The content of `report.json`, except that the file omits the directories of absolute paths."""
        return serialize_analysis(self.analysis)

    @property
    def models(self) -> dict[str, Any]:
        """Each model's entry in `data`, by name, in the order given."""
        return self.data["models"]

    @property
    def ranking(self) -> list[str]:
        """The model names from best to worst. Untrusted models come last, and those without results are omitted."""
        return self.analysis.ranking.order

    @property
    def recommended(self) -> str | None:
        """The trusted model that ranks first, or None if there is none."""
        return self.analysis.ranking.best_model

    @property
    def ties(self) -> list[list[str]]:
        """Groups of models that do not differ significantly from the first of their group."""
        return self.analysis.ranking.ties

    @property
    def failures(self) -> list[str]:
        """A line for each requirement that a model does not meet."""
        return list_failures(self.analysis)

    @property
    def failed(self) -> dict[str, str]:
        """The error of each model that could not be measured, by name. NaN or infinite outputs count as one."""
        return {name: model.error for name, model in self.analysis.models.items() if model.error}

    def figures(self, model: str) -> dict[str, float]:
        """Returns the metrics of one model.

        Args:
            model: The model's name.

        Returns:
            Each metric's value as `KEY`, and the bounds of its 95% confidence interval as `KEY_low` and `KEY_high`.
            With a baseline, also the paired difference as `KEY_change`, `KEY_change_low` and `KEY_change_high`.
            The metrics of a class have keys such as `class:NAME.recall`. An undefined metric has no key.

        Raises:
            KeyError: The report has no model named `model`.
        """
        summary = self.analysis.models[model]
        return {
            MetricKey(key, bound, is_change).column_name: value
            for is_change, estimates in ((False, summary.metrics), (True, summary.changes))
            for key, estimate in estimates.items()
            for bound, value in estimate.as_dict().items()
        }

    def to_frame(self) -> pd.DataFrame:
        """Returns a DataFrame that is indexed by model name, with the keys of `figures` as its columns."""
        names = list(self.analysis.models)
        return pd.DataFrame(map(self.figures, names), pd.Index(names, name="model"))

    def images(self) -> pd.DataFrame:
        """Returns the per-image results, as in `images.csv`.

        Returns:
            A row for each model and test image. The columns are `model`, `image`, `label`, `predicted`, `confidence`,
            `correct` and `suspect_label`, followed by the scores of the other checks. A value is missing where the
            model was not measured on that image.

        Raises:
            InputError: The report is of format 1, or it was loaded and its `images.csv` cannot be read.
        """
        if self.analysis.image_table is None:
            raise InputError("This report is of format 1, which stores no per-image results. Run `check` again.")
        return self.analysis.image_table.to_frame()

    def write(self, folder: StrPath) -> None:
        """Writes the report's files, and removes those of an earlier report that it does not replace.

        Args:
            folder: The output directory, which is created if it does not exist.

        Raises:
            InputError: The directory is in use, or writing would replace a file that `check` did not write.
        """
        with lock_output_directory(folder, "check", REPORT_FILES) as output_directory:
            self.write_into(output_directory)

    def write_into(self, output_directory: OutputDirectory) -> None:
        """Writes the report's files to `output_directory`, which the caller has locked."""
        analysis = redact_analysis(self.analysis)
        plots = plot_catalog.render_plots_with_cache(analysis, output_directory)
        with output_directory.stage_files() as staging_directory:
            write_json(staging_directory / "report.json", serialize_analysis(analysis))
            page = render_html(analysis, plots, is_standalone=True)
            (staging_directory / "report.html").write_text(page, encoding="utf-8")
            (staging_directory / "summary.md").write_text(render_markdown(analysis), encoding="utf-8")
            if analysis.image_table:
                analysis.image_table.write_csv(staging_directory / "images.csv")
            for name, png in plots.items():
                (staging_directory / f"{name}.png").write_bytes(png)
        plot_catalog.save_plot_digests(analysis, plots, output_directory)

    def _repr_html_(self) -> str:
        return render_html(self.analysis, plot_catalog.render_plots(self.analysis), is_standalone=False)

    def __repr__(self) -> str:
        return render_text(self.analysis)

    def __eq__(self, other: object) -> bool:
        return self.data == other.data if isinstance(other, Report) else NotImplemented
