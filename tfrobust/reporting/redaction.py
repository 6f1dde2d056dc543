"""Removes the directories of the user's machine from a report before it is written to files."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from tfrobust.core.redaction import ELIDED_DIRECTORY, redact_paths
from tfrobust.evaluation.analysis.records import Analysis
from tfrobust.evaluation.analysis.text.next_command import join_arguments
from tfrobust.reporting.report_schema import deserialize_analysis, serialize_analysis

_ELISION_NOTE = f"Replace each {ELIDED_DIRECTORY} with its directory, which this file omits."


def _make_relative(argument: str) -> str:
    """Returns the command-line `argument` relative to the working directory, if it is an absolute path within it."""
    flag, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    path = Path(value)
    working_directory = Path.cwd()
    if working_directory.name and path.is_relative_to(working_directory):
        return f"{flag}{separator}./{path.relative_to(working_directory).as_posix()}"
    return argument


def _list_paths(analysis: Analysis) -> list[Any]:
    """Returns the values in `analysis` that may be absolute paths. Image names are, if the data's table has them so."""
    provenance = analysis.provenance
    sources = provenance.get("sources", {})
    image_lists = [analysis.suspect_labels]
    for model in analysis.models.values():
        image_lists += model.list_image_lists()
    return [
        provenance["dataset"],
        *(sources.get(key) for key in ("dataset", "validation", "classes")),
        *sources.get("ood", ()),
        *provenance["settings"].get("import", ()),
        provenance["settings"].get("costs"),
        *(model.facts.get("source") for model in analysis.models.values()),
        *(example.name for image_list in image_lists for example in image_list.examples),
    ]


def redact_analysis(analysis: Analysis) -> Analysis:
    """Returns a copy of `analysis` with `...` for the directory of each absolute path.

    In `next_command`, a path within the working directory becomes relative, so that the command still runs there.
    """
    paths = _list_paths(analysis)
    content = redact_paths(serialize_analysis(analysis), paths, preserved=analysis.models.keys())
    redacted = deserialize_analysis(content, analysis.image_table)
    if not analysis.next_command:
        return redacted
    arguments = [_make_relative(argument) for argument in shlex.split(analysis.next_command)]
    redacted_arguments = redact_paths(arguments, paths)
    notes = [*analysis.next_command_notes, *([_ELISION_NOTE] if redacted_arguments != arguments else [])]
    return dataclasses.replace(redacted, next_command=join_arguments(redacted_arguments), next_command_notes=notes)
