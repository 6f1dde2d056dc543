"""`ReadOptions`: the arguments of `open_source` that every reader receives."""

import dataclasses
from collections.abc import Sequence

from tfrobust.data.images.pixel_ranges import PixelRangeResolver

# The value of `--label_column` that selects directory or file names over a table beside them.
DIRECTORY_LABELS = "directory"


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of `open_source`, which documents them, and what the readers record.

    Attributes:
        notes: Becomes `Source.notes`.
        table_columns: The column names of each table that was opened, other than its images'.
    """

    name: str
    range_resolver: PixelRangeResolver = dataclasses.field(default_factory=PixelRangeResolver)
    is_labeled: bool = True
    raw: bool = False
    keep_decoded: bool = True
    label_column: str | None = None
    class_names: Sequence[str] = ()
    is_traffic: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    table_columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def add_note(self, note: str) -> None:
        """Records `note`, a message about how the source was read, unless it is already recorded."""
        if note not in self.notes:
            self.notes.append(note)
