"""The per-image results, `images.csv`, with a row for each model and test image."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfrobust.core.errors import as_input_error
from tfrobust.core.results import Table
from tfrobust.evaluation.analysis.image_index import ImageIndex
from tfrobust.evaluation.catalog import CHECKS
from tfrobust.evaluation.model_result import ModelResult
from tfrobust.storage.spreadsheet import escape_cell, unescape_cell

_TEXT_DTYPE = "object"
_ENCODING_ERRORS = "surrogateescape"  # File names need not be valid UTF-8.


class _ModelTables(NamedTuple):
    class_names: list[str]
    tables: dict[str, Table]


def _get_nullable_dtype(values: np.ndarray) -> str:
    """Returns the pandas dtype that holds `values` and missing values."""
    if values.dtype.kind == "f":
        return "float32" if values.itemsize <= 4 else "float64"
    return {"b": "boolean", "i": "Int64", "u": "Int64"}.get(values.dtype.kind, _TEXT_DTYPE)


def _take_with_missing(values: np.ndarray, rows: np.ndarray, dtype: str) -> pd.Series:
    """Returns `values[rows]`, with a missing value wherever `rows` is -1."""
    return pd.Series(pd.Series(values, dtype=dtype).array.take(rows, allow_fill=True), dtype=dtype)


def _escape_names(names: Sequence[str | int]) -> list[str | int]:
    return [escape_cell(name) if isinstance(name, str) else name for name in names]


class ImageTable:
    """A view of the checks' tables. Rows are built for one model at a time, so memory does not grow with the models.

    Args:
        index: The test images.
        models: The models that have results.
        is_suspect: Mask `[U]` of the unique images that are probably mislabeled.

    Attributes:
        dtypes: The pandas dtype of each column, in column order.
    """

    def __init__(self, index: ImageIndex, models: Sequence[ModelResult], is_suspect: np.ndarray) -> None:
        self._index = index
        self._is_suspect = is_suspect
        self._models = {
            model.spec.name: _ModelTables(
                index.get_output_names(model),
                {check_name: result.table for check_name, result in model.results.items() if result.table},
            )
            for model in models
        }
        is_complete = all(len(model.tables["clean"]["id"]) == len(index.unique_ids) for model in self._models.values())
        self.dtypes = {
            "model": _TEXT_DTYPE,
            "image": _TEXT_DTYPE if isinstance(index.names[0], str) else "int64",
            "label": _TEXT_DTYPE if index.label_names else "int64",
            "predicted": _TEXT_DTYPE if index.label_names else "int64" if is_complete else "Int64",
            "confidence": "float64",
            "correct": "bool" if is_complete else "boolean",
            "suspect_label": "bool",
        }
        self._column_sources = {name: ("clean", name) for name in ("confidence", "correct")}
        for check in CHECKS.values():
            for column in check.image_columns:
                tables = (model.tables.get(check.name, {}) for model in self._models.values())
                if (values := next((table[column] for table in tables if column in table), None)) is not None:
                    name = f"{check.name}_{column}" if column in self.dtypes else column
                    self.dtypes[name] = _get_nullable_dtype(values)
                    self._column_sources[name] = (check.name, column)

    def _iterate_frames(self, convert_names: Callable[[Sequence[Any]], list[Any]]) -> Iterator[pd.DataFrame]:
        """Yields a frame for each model, with `convert_names` applied to the model, image and class names."""
        index = self._index
        labels = np.array(convert_names(index.label_names), object)[index.labels] if index.label_names else index.labels
        image_columns = {
            "image": convert_names(index.names),
            "label": labels,
            "suspect_label": self._is_suspect[index.inverse_indices],
        }
        for model_name, (class_names, tables) in self._models.items():
            rows = {
                check_name: index.find_rows(table)[index.inverse_indices]
                for check_name, table in tables.items()
                if "id" in table
            }
            predicted = tables["clean"]["predicted"]
            if index.label_names:
                predicted = np.array(convert_names(class_names), object)[predicted]
            columns = image_columns | {"model": convert_names([model_name]) * len(labels)}
            columns["predicted"] = _take_with_missing(predicted, rows["clean"], self.dtypes["predicted"])
            for name, (check_name, column) in self._column_sources.items():
                if (values := tables.get(check_name, {}).get(column)) is None:
                    columns[name] = [np.nan] * len(labels)
                else:
                    columns[name] = _take_with_missing(values, rows[check_name], self.dtypes[name])
            yield pd.DataFrame({name: pd.Series(columns[name], dtype=dtype) for name, dtype in self.dtypes.items()})

    def to_frame(self) -> pd.DataFrame:
        """Returns all rows."""
        if not self._models:
            return pd.DataFrame(columns=list(self.dtypes)).astype(self.dtypes)
        return pd.concat(self._iterate_frames(list), ignore_index=True)

    def write_csv(self, path: Path) -> None:
        """Writes all rows to `path`, escaping the names that a spreadsheet would evaluate or convert."""
        with path.open("w", newline="", encoding="utf-8", errors=_ENCODING_ERRORS) as file:
            file.write(",".join(self.dtypes) + "\r\n")
            for frame in self._iterate_frames(_escape_names):
                frame.to_csv(file, header=False, index=False, lineterminator="\r\n")


@dataclasses.dataclass(frozen=True)
class StoredImageTable:
    """The rows of a loaded report, which are read from `path` on demand."""

    path: Path
    dtypes: Mapping[str, str]

    def to_frame(self) -> pd.DataFrame:
        """Returns all rows, with their names unescaped.

        Raises:
            InputError: The file is missing or does not have the columns in `dtypes`.
        """
        with as_input_error(f"{self.path} cannot be read", "Run `check` again to rewrite it."):
            frame = pd.read_csv(
                self.path,
                usecols=list(self.dtypes),
                dtype=dict(self.dtypes),
                keep_default_na=False,
                na_values=[""],
                float_precision="round_trip",
                encoding_errors=_ENCODING_ERRORS,
            )
        for name, dtype in self.dtypes.items():
            if dtype == _TEXT_DTYPE:
                codes, cells = pd.factorize(frame[name].to_numpy())
                frame[name] = _take_with_missing(np.array(list(map(unescape_cell, cells)), object), codes, dtype)
        return frame

    def write_csv(self, path: Path) -> None:
        """Copies the stored file to `path`, if it exists."""
        if self.path.exists():
            shutil.copyfile(self.path, path)
