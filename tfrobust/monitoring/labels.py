"""Maps the labels of monitored images to an export's outputs. Directory names may also be dates or cameras."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import MAX_CLASSES, normalize_class_name
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.labels import read_labels, with_labels
from tfrobust.data.options import DIRECTORY_LABELS
from tfrobust.data.readers.image_directories import parse_file_name_labels
from tfrobust.data.stores.image_files import InMemoryFiles
from tfrobust.metrics.chance import is_above_chance
from tfrobust.models.class_mapping import list_class_mappings
from tfrobust.monitoring.decisions import Decisions
from tfrobust.monitoring.inputs import MonitorInputs

_SIGNIFICANCE_LEVEL = 0.001
_MIN_VALID_FRACTION = 0.9


class LabelResolver:
    """Finds each image's label as an output index, or -1 for none.

    Args:
        inputs: The monitored images.
        stored_names: The class names that the export stores, if any.
        decisions: The export's outputs for `inputs`, which ambiguous labels are tested against.

    Attributes:
        notes: Sentences on the labels that were and were not used.
    """

    def __init__(self, inputs: MonitorInputs, stored_names: Sequence[str], decisions: Decisions) -> None:
        self._inputs = inputs
        self._stored_names = tuple(stored_names)
        self._decisions = decisions
        self._class_count = len(decisions.class_names)
        self._output_indices = {normalize_class_name(name): index for index, name in enumerate(decisions.class_names)}
        self.notes: list[str] = []

    def resolve(self, label_column: str | None) -> np.ndarray | None:
        """Returns the labels `[N]` from the source or the images' paths, or None if no image has one.

        Raises:
            InputError: A table and the paths disagree, or `label_column` is "directory" and no path gives a label.
        """
        if not len(self._decisions.unique_indices):
            return None
        labels = self._resolve_source_labels()
        if self._inputs.has_paths and label_column in (None, DIRECTORY_LABELS):
            path_labels = self._resolve_path_labels(is_specified=bool(label_column), is_optional=labels is not None)
            labels = path_labels if labels is None else self._merge_labels(labels, path_labels)
        if labels is None and label_column == DIRECTORY_LABELS:
            raise InputError(f"--label_column={label_column}: no directory in {self._inputs.source.name} is a class.")
        if labels is not None and (unlabeled_count := int(np.sum(labels < 0))):
            self.notes.append(
                f"{unlabeled_count:,} of {len(labels):,} images have no label that is a class of the export, so they "
                "do not test its guarantee."
            )
        return labels

    def _resolve_source_labels(self) -> np.ndarray | None:
        dataset = self._inputs.dataset
        if dataset.labels is None or dataset.labels.max() < 0:
            return None
        labels = self._map_labels(dataset, is_specified=not dataset.has_directory_labels)
        if labels is None:
            self._add_rejection_note(dataset)
        return labels

    def _merge_labels(self, table_labels: np.ndarray, path_labels: np.ndarray | None) -> np.ndarray:
        if path_labels is None:
            return table_labels
        conflicts = np.flatnonzero((table_labels != path_labels) & (np.minimum(table_labels, path_labels) >= 0))
        if len(conflicts):
            source = self._inputs.source
            example_name = self._inputs.dataset.take(conflicts[:1]).names[0]
            raise InputError(
                f"A table and the directories in {source.name} give different labels to {len(conflicts):,} image(s), "
                f"such as {example_name}. {' '.join(source.notes)} Pass --label_column=NAME to use a column, "
                f"--label_column={DIRECTORY_LABELS} to use the directories, or --nolabels."
            )
        return np.maximum(table_labels, path_labels)

    def _resolve_path_labels(self, *, is_specified: bool, is_optional: bool) -> np.ndarray | None:
        """Returns the labels that directories named after classes give at any depth, or else one level of the paths."""
        dataset = self._inputs.dataset
        paths = list(map(str, dataset.names))
        directories: dict[str, int] = {}
        directory_indices = np.array(
            [directories.setdefault(posixpath.dirname(path), len(directories)) for path in paths]
        )
        components = [directory.split("/") for directory in directories]
        matches = [
            {self._output_indices[normalize_class_name(name)] for name in names if self._is_nonnumeric_class_name(name)}
            for names in components
        ]
        labels = np.array([match.pop() if len(match) == 1 else -1 for match in matches])[directory_indices]
        if labels.max() < 0:
            candidates = [
                with_labels(dataset, read_labels(dataset.name, texts, len(texts), allow_invalid=True))
                for texts in _iterate_levels(paths, components, directory_indices)
            ]
            results = [self._map_labels(candidate, is_specified=is_specified) for candidate in candidates]
            distinct_results = list({result.tobytes(): result for result in results if result is not None}.values())
            if len(distinct_results) > 1:
                distinct_results = list(filter(self._is_above_chance, distinct_results))
            if len(distinct_results) != 1:
                if candidates and not is_optional:
                    self._add_rejection_note(candidates[0])
                return None
            labels = distinct_results[0]
        self.notes.append(
            "Directory or file names give labels too, and agree with the table."
            if is_optional
            else "The labels are read from directory or file names. If those are not labels, add --nolabels."
        )
        return labels

    def _is_nonnumeric_class_name(self, name: str) -> bool:
        return normalize_class_name(name) in self._output_indices and not name.isdecimal()

    def _add_rejection_note(self, dataset: ImageDataset) -> None:
        names = format_list(_get_used_names(dataset).values(), 5)
        self.notes.append(f"These values do not match the export's classes, so they are not used as labels: {names}.")

    def _map_labels(self, dataset: ImageDataset, *, is_specified: bool) -> np.ndarray | None:
        """Returns the labels of `dataset` as output indices, or None unless they clearly are the export's classes.

        Args:
            dataset: The images, with the values to test as their labels.
            is_specified: The values are known to be labels, so numbers are accepted unless they seem one-based.
        """
        labels = self._match_outputs(dataset)
        if labels is None:
            labels = self._match_outputs(self._drop_unknown_labels(dataset))
        if labels is None:
            return None
        names = set(_get_used_names(dataset).values())
        valid_fraction = np.sum(labels >= 0) / np.sum(dataset.y_true >= 0)
        is_one_based = valid_fraction < 1 and "0" not in names and str(self._class_count) in names
        is_unambiguous = (
            any(map(self._is_nonnumeric_class_name, names))
            or (is_specified and valid_fraction > 0.5 and not is_one_based)
            or (
                set(self._output_indices) <= set(map(normalize_class_name, names))
                and valid_fraction >= _MIN_VALID_FRACTION
            )
        )
        return labels if is_unambiguous or self._is_above_chance(labels) else None  # 01 and 02 may be months.

    def _match_outputs(self, dataset: ImageDataset) -> np.ndarray | None:
        """Returns the labels in the possible class order that agrees best with the export, or None if there is none."""
        if not len(indices := np.flatnonzero(dataset.y_true >= 0)):
            return None
        labeled = dataset.take(indices)
        try:
            orders = list_class_mappings((), self._stored_names, self._class_count, labeled)
        except InputError:
            return None
        mappings = (order.map_labels(labeled, self._class_count)[labeled.y_true] for order in orders)
        labels = np.full(len(dataset), -1)
        labels[indices] = max(mappings, key=lambda mapped: np.sum(mapped == self._decisions.predicted[indices]))
        return labels

    def _drop_unknown_labels(self, dataset: ImageDataset) -> ImageDataset:
        """Returns `dataset` with -1 for each label that is neither a class name nor an output index of the export."""
        is_matched_by_index = not dataset.has_directory_labels and not (self._stored_names and dataset.class_names)
        known_names = {
            label: name
            for label, name in _get_used_names(dataset).items()
            if normalize_class_name(name) in self._output_indices
            or (
                label < self._class_count if is_matched_by_index else name.isdecimal() and int(name) < self._class_count
            )
        }
        is_known = np.isin(dataset.y_true, list(known_names))
        if not dataset.has_directory_labels:
            return dataclasses.replace(dataset, labels=np.where(is_known, dataset.y_true, -1))
        labels = np.where(is_known, np.searchsorted(list(known_names), dataset.y_true), -1)
        return dataclasses.replace(dataset, labels=labels, class_names=tuple(known_names.values()))

    def _is_above_chance(self, labels: np.ndarray) -> bool:
        """Returns whether `labels` agree with the predictions significantly more often than independent ones would."""
        rows = self._decisions.unique_indices[labels[self._decisions.unique_indices] >= 0]
        return is_above_chance(labels[rows], self._decisions.predicted[rows], _SIGNIFICANCE_LEVEL)


def _get_used_names(dataset: ImageDataset) -> dict[int, str]:
    names = dataset.class_names
    used_labels = np.unique(dataset.y_true[dataset.y_true >= 0]).tolist()
    return {label: names[label] if label < len(names) else str(label) for label in used_labels}


def _iterate_levels(
    paths: list[str], components: list[list[str]], directory_indices: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields a text, or "", for each path: its directory at each depth from either end, then its file name prefix."""
    depths = set(map(len, components))
    for level in [*range(-1, -max(depths) - 1, -1), *(range(max(depths)) if len(depths) > 1 else ())]:
        texts = [names[level] if -len(names) <= level < len(names) else "" for names in components]
        if any(texts) and len(set(texts)) <= MAX_CLASSES:
            yield np.array(texts, object)[directory_indices]
    with contextlib.suppress(InputError):
        if prefixes := parse_file_name_labels(InMemoryFiles("", [b""] * len(paths), paths)):
            yield np.array(prefixes, object)
