"""Formats an `ExportRecord` as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfrobust.core.errors import escape_control_characters, format_list

if TYPE_CHECKING:
    from tfrobust.core.export_record import ClassCounts, ExportRecord

_MAX_TABLE_ROW_COUNT = 100
_TRUNCATED_TABLE_ROW_COUNT = 20
# The description and the format specification of each `ExportRecord.selection_metric`.
_SELECTION_CRITERIA = {
    "accepted_share": ("highest acceptance rate", ".1%"),
    "flagged_share": ("lowest rate of flagged images", ".1%"),
    "expected_cost": ("lowest mean cost", ".4g"),
}


def format_export_summary(record: "ExportRecord") -> str:
    """Returns the guarantees, the per-class table and the notes of `record`, as one paragraph each."""
    paragraphs = [_format_guarantees(record), _format_class_table(record.classes), record.notes]
    return escape_control_characters("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _format_guarantees(record: "ExportRecord") -> list[str]:
    """Returns the lines that state the held-out results and the guarantees of `record`."""
    lines = []
    if len(record.compared) > 1:
        criterion, format_spec = _SELECTION_CRITERIA[record.selection_metric]
        values = (
            f"{name} {'none' if value is None else format(value, format_spec)}"
            for name, value in record.compared.items()
        )
        lines.append(
            f"{record.model} has the {criterion}: {format_list(values)}. The guarantee accounts for this selection."
        )
    lines.append(
        f"Exported {record.model}. It accepts {record.accepted_share:.1%} of {record.images:,} held-out images, with "
        f"an error rate of {record.accepted_error:.2%} on those."
    )
    if (worst := max(record.classes, key=_compute_severity, default=None)) and worst.wrong:
        lines.append(
            f"The highest miss rate is {worst.miss_rate:.1%}, for class {worst.name}: {worst.wrong:,} of its "
            f"{worst.images:,} images are accepted with another label."
        )
    lines += _format_bounds(record)
    if record.flagged_share is not None:
        lines.append(
            f"It flags {record.flagged_share:.1%} of the images of other classes: it labels them as "
            f"{' or '.join(record.max_miss_rate)}, or abstains."
        )
    if record.expected_cost is not None:
        unit = "accepted image"
        if record.abstain_cost is not None:
            unit = f"image, at {record.abstain_cost:g} for an abstention"
        lines.append(f"Its mean cost is {record.expected_cost:.4g} per {unit}.")
    lines += [
        f"Out-of-distribution false positive rate: {rate:.1%} on {name}." for name, rate in record.unknown_sets.items()
    ]
    if record.max_unknown_accepted is not None:
        lines.append(
            f"With {'the same' if record.max_error or record.max_miss_rate else '95%'} confidence, it accepts at most "
            f"{record.max_unknown_accepted:.2%} of out-of-distribution inputs like those."
        )
    if record.set_coverage is not None:
        population, scope = "inputs", ""
        if record.class_min_log_probability is not None:
            population, scope = "the inputs of each class or more", " of all inputs"
        lines.append(
            f"Prediction sets (`plausible`) have a mean size of {record.mean_set_size:.2f}, and contain the label for "
            f"about {record.set_coverage:.1%} of {population}: at least {record.set_coverage_low:.1%}{scope}, with 95% "
            "confidence."
        )
    return lines


def _format_bounds(record: "ExportRecord") -> list[str]:
    """Returns the sentences that state the bounds on the error rate and the miss rates, or that there are none."""
    bounds = [f"the miss rate of class {name} is at most {rate:.2%}" for name, rate in record.max_miss_rate.items()]
    if record.max_error is not None:
        scope = "" if record.class_min_confidence is None else " in each predicted class"
        bounds.append(f"the error rate among accepted inputs is at most {record.max_error:.2%}{scope}")
    if not bounds:
        return ["No error rate or miss rate is guaranteed. Pass --max_error or --max_miss_rate for a guarantee."]
    return [f"With 95% confidence, {', and '.join(bounds)}. This guarantee covers only inputs like this data."]


def _compute_severity(counts: "ClassCounts") -> tuple[float, int]:
    """Returns the sort key of a class: its miss rate, then its number of errors."""
    return counts.miss_rate, counts.wrong + counts.wrong_answers


def _format_rate(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "-"


def _format_class_table(classes: Sequence["ClassCounts"]) -> list[str]:
    """Returns the lines of a table of the `classes` that occur, by descending miss rate. A long table is truncated.

    "Miss rate" and "Error among accepted" count the same errors, among all and among the accepted images of a class.
    "False discovery rate" is 1 − precision among the accepted predictions.
    """
    rows = sorted((row for row in classes if row.images or row.answers), key=_compute_severity, reverse=True)
    class_count = len(rows)
    if not rows:
        return []
    if class_count > _MAX_TABLE_ROW_COUNT:
        rows = rows[:_TRUNCATED_TABLE_ROW_COUNT]
    columns = {
        "Images": [f"{row.images:,}" for row in rows],
        "Miss rate": [_format_rate(row.wrong, row.images) for row in rows],
        "Acceptance rate": [_format_rate(row.accepted, row.images) for row in rows],
        "Error among accepted": [_format_rate(row.wrong, row.accepted) for row in rows],
        "Predictions": [f"{row.answers:,}" for row in rows],
        "False discovery rate": [_format_rate(row.wrong_answers, row.answers) for row in rows],
    }
    if rows[0].covered is not None:
        columns["Set coverage"] = [_format_rate(row.covered or 0, row.images) for row in rows]
    names = ["Class", *(row.name for row in rows)]
    name_width = max(map(len, names))
    lines = [name.ljust(name_width) for name in names]
    for heading, cells in columns.items():
        width = 2 + max(map(len, [heading, *cells]))
        lines = [line + cell.rjust(width) for line, cell in zip(lines, [heading, *cells], strict=True)]
    if len(rows) < class_count:
        lines.append(
            f"These are the {len(rows)} highest miss rates of {class_count:,} classes. "
            "The export's tfrobust.json lists all of them."
        )
    return lines
