"""`MonitorReport`, the result of `monitor`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrobust.core.errors import escape_control_characters
from tfrobust.core.redaction import redact_paths
from tfrobust.evaluation.guarantees import GuaranteeResult
from tfrobust.monitoring.analysis import MonitorResult
from tfrobust.monitoring.class_recall import ClassRecall
from tfrobust.monitoring.decision_table import DecisionTable
from tfrobust.monitoring.drift_result import DriftResult
from tfrobust.reporting.monitor_schema import deserialize_monitor_result, serialize_monitor_result
from tfrobust.reporting.template_engine import create_environment
from tfrobust.storage.files import write_csv, write_json

if TYPE_CHECKING:
    import pandas as pd

MONITOR_FILES = ("monitor.json", "monitor.html", "images.csv")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MonitorReport:
    """The drift tests, guarantee test and per-image decisions that `tfrobust.monitor` returns.

    Printing a report shows its verdict, and a notebook displays its HTML page. Apart from `alarm`, its properties
    have the names of the keys of `monitor.json`.

    Attributes:
        result: The typed conclusions.
        table: The per-image results.
        thumbnails: A base64 PNG of each image in `strangest`, or none with `thumbnails=False`.
    """

    result: MonitorResult
    table: DecisionTable
    thumbnails: list[str]

    @property
    def shifted(self) -> bool | None:
        """Whether any drift test alarms. None instead of False for an export of format 1, which lacks some tests."""
        return self.result.has_drift

    @property
    def alarm(self) -> bool:
        """Whether the inputs have drifted or a guarantee is broken. The command then exits with status 3."""
        return self.result.has_alarm

    @property
    def verdict(self) -> list[str]:
        """The conclusions as sentences, with the most important first."""
        return self.result.verdict

    @property
    def notes(self) -> list[str]:
        """Sentences on how the inputs and their labels were read."""
        return self.result.notes

    @property
    def export(self) -> str:
        """The path of the export."""
        return self.result.export_name

    @property
    def dataset(self) -> str:
        """The name of the inputs' source."""
        return self.result.dataset_name

    @property
    def count(self) -> int:
        """The number of inputs."""
        return self.result.input_count

    @property
    def distinct(self) -> int:
        """The number of scored images, with duplicates counted once."""
        return self.result.unique_count

    @property
    def accepted_share(self) -> float:
        """The acceptance rate on all inputs."""
        return self.result.acceptance_rate

    @property
    def accepted_share_before(self) -> float:
        """The acceptance rate on the export's test images."""
        return self.result.reference_acceptance_rate

    @property
    def refused(self) -> dict[str, int]:
        """The number of abstentions, by reason."""
        return self.result.abstention_counts

    @property
    def tolerance(self) -> float:
        """The fraction of the inputs that may change without an alarm."""
        return self.result.tolerance

    @property
    def tests(self) -> dict[str, DriftResult]:
        """The result of each drift test, by name."""
        return self.result.drift_tests

    @property
    def promise(self) -> GuaranteeResult | None:
        """The tests of the export's guarantees, or None without labels or without a guarantee."""
        return self.result.guarantee

    @property
    def classes(self) -> list[ClassRecall]:
        """With labels, the outcomes of each class, by ascending recall among accepted inputs."""
        return self.result.class_recalls

    @property
    def strangest(self) -> list[dict[str, Any]]:
        """The outliers: the rows of `images` with the largest out-of-distribution distance."""
        return self.result.outliers

    def images(self) -> "pd.DataFrame":
        """Returns the per-image results, as in `images.csv`.

        Returns:
            A row for each input. The columns are `image`, `predicted`, `accept`, `reason`, `confidence`, `distance`
            and `problem`, the error of an unreadable file. With labels, there are also `label` and `correct`.
        """
        import pandas as pd  # Slow to import, and the command line does not need it.

        return pd.DataFrame(self.table.iterate_rows(), columns=self.table.columns)

    def write_files(self, directory: Path) -> None:
        """Writes `MONITOR_FILES` to the empty `directory`, without the directories of absolute paths."""
        content = redact_paths(serialize_monitor_result(self.result), [self.export, self.dataset])
        write_json(directory / "monitor.json", content)
        page = self._render_html(deserialize_monitor_result(content), is_standalone=True)
        (directory / "monitor.html").write_text(page, encoding="utf-8")
        write_csv(directory / "images.csv", self.table.iterate_rows(), self.table.columns)

    def _render_html(self, result: MonitorResult, *, is_standalone: bool) -> str:
        template = create_environment(format_percent="{:.1%}".format).get_template("monitor.html.jinja")
        return template.render(result=result, thumbnails=self.thumbnails, is_standalone=is_standalone)

    def _repr_html_(self) -> str:
        return self._render_html(self.result, is_standalone=False)

    def __repr__(self) -> str:
        return escape_control_characters("\n".join([*self.verdict, *(f"Note: {note}" for note in self.notes)]))
