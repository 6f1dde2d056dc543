"""A table's columns: what their names imply, and how their cells are parsed."""

import dataclasses
import re

import pandas as pd

from tfrobust.data.naming import tokenize_name

# In order of preference.
FILE_COLUMNS = (
    *("filepath", "filepaths", "imagepath", "imgpath", "path", "filename", "filenames", "fname", "file", "imagefile"),
    *("imagename", "imgname", "image", "images", "img", "imageid", "imgid", "idcode", "id", "name"),
)
MAIN_LABEL_COLUMNS = ("label", "labels", "finelabel")
_LABEL_COLUMNS = (
    *MAIN_LABEL_COLUMNS,
    *("class", "classes", "classname", "classlabel", "classid", "classindex", "labelname", "labelid", "labelindex"),
    *("category", "categoryid", "categoryname", "target", "y", "groundtruth", "truelabel"),
)
SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "usage", "partition", "phase")
_METADATA_TOKENS = frozenset(
    """age author batch cam camera center centre clinic date day device dir directory female fold folder gender hospital
    institution licence license line location lot male operator patient photographer scanner session sex shard shift
    site source station study subject time timestamp url user xmax xmin ymax ymin""".split()  # noqa: SIM905
)
_PREDICTION_TOKENS = frozenset(
    "confidence decision model output pred predicted prediction predictions preds result results score".split()  # noqa: SIM905
)
_MISSING = re.compile(r"|nan|n/a|null|<na>|#(n/a|.*[!?])|[-?]", re.IGNORECASE)
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A column of a table.

    Attributes:
        name: Its header, or "" if it has none.
        cells: Its cells as text, with the line or row number as the index.
        one_hot_columns: The table's columns, if this one was derived from a one-hot block.
    """

    name: str
    cells: pd.Series
    one_hot_columns: tuple["Column", ...] = ()


def normalize_column_name(name: str) -> str:
    """Returns the matching key of the column `name`.

    >>> normalize_column_name(" File_Name")
    'filename'
    """
    return "".join(tokenize_name(name))


def is_label_column(name: str) -> bool:
    """Returns whether a column named `name` holds labels."""
    return normalize_column_name(name) in _LABEL_COLUMNS


def is_known_column(name: str) -> bool:
    """Returns whether `name` is a conventional column name, so that its row is likely the header."""
    return normalize_column_name(name) in (*FILE_COLUMNS, *_LABEL_COLUMNS, *SPLIT_COLUMNS, "pixels")


def is_prediction_name(name: str) -> bool:
    """Returns whether a column or table named `name` is likely to hold a model's outputs."""
    return not _PREDICTION_TOKENS.isdisjoint(tokenize_name(name))


def is_metadata_column(column: Column) -> bool:
    """Returns whether the name of `column`, such as `camera` or `sex_male`, implies something other than labels."""
    if column.one_hot_columns:
        return all(map(is_metadata_column, column.one_hot_columns))
    if is_label_column(column.name):
        return False
    return is_prediction_name(column.name) or not _METADATA_TOKENS.isdisjoint(tokenize_name(column.name))


def is_missing_value(cell: str) -> bool:
    """Returns whether `cell` is empty or a placeholder such as `N/A`."""
    return bool(_MISSING.fullmatch(cell))


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Returns `cells` as floats, with NaN for text. An integer may have a decimal comma, as in "3,0"."""
    values = pd.Series(cells.unique())
    numbers = pd.to_numeric(values.str.normalize("NFKC").str.replace(r",0$", "", regex=True), errors="coerce")
    return cells.map(dict(zip(values, numbers, strict=True))).astype(float)


def parse_booleans(cells: pd.Series) -> pd.Series:
    """Returns 1.0 for 1, true or yes; 0.0 for 0, false, no or an empty cell; and NaN for any other cell."""
    numbers = parse_numbers(cells)
    spelled = cells.map({value: _BOOLEANS.get(value.lower() or "no") for value in cells.unique()}).astype(float)
    return numbers.where(numbers.isin((0, 1)), spelled)
