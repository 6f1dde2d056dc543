"""The results of a study, and their rendering as a README, CSV tables and plots."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from tfrobust.reporting.plots.canvas import Plot
from tfrobust.storage.files import write_csv
from tfrobust.storage.output_directory import OutputDirectory


class Claim(NamedTuple):
    """A claim that a study tests.

    Attributes:
        statement: What is claimed.
        criterion: The condition under which the claim holds.
        result: The measured values, formatted.
        holds: Whether `result` satisfies `criterion`.
    """

    statement: str
    criterion: str
    result: str
    holds: bool


@dataclasses.dataclass(frozen=True)
class StudyReport:
    """The results of a study.

    Attributes:
        claims: The tested claims.
        tables: The rows of each CSV file, by file stem.
        plots: Each PNG file, by file stem.
        context: The variables of the README template, in addition to `claims` and `tables`.
    """

    claims: list[Claim]
    tables: Mapping[str, Sequence[Mapping[str, Any]]]
    plots: Mapping[str, Plot]
    context: Mapping[str, Any]

    def write(self, study: str, output_directory: OutputDirectory) -> None:
        """Writes the README from the template of `study`, the tables and the plots into `output_directory`."""
        loader = jinja2.PackageLoader("tfrobust.experiments", "templates")
        environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)
        readme = environment.get_template(f"{study}.md.jinja").render(claims=self.claims, **self.tables, **self.context)
        with output_directory.stage_files() as staging_directory:
            (staging_directory / "README.md").write_text(readme.rstrip() + "\n", encoding="utf-8")
            for name, rows in self.tables.items():
                write_csv(staging_directory / f"{name}.csv", rows)
            for name, plot in self.plots.items():
                (staging_directory / f"{name}.png").write_bytes(plot.to_png())
