"""`Source`: the splits of a dataset, and the selection of a split for each purpose."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.dataset import ImageDataset
from tfrobust.data.labels import unify_spellings
from tfrobust.data.stores.encoded_store import EncodedImageStore

_MAX_COMPARED_PIXEL_COUNT = 50_000_000

# The splits that serve each purpose, in order of preference. "" is unsplit data.
_SPLITS_BY_PURPOSE = {
    "train": ("train", ""),
    "test": ("test", "validation", ""),
    "validation": ("validation", "", "test"),
    "unknown": ("test", "validation", "", "train"),
}


@dataclasses.dataclass(frozen=True)
class Split:
    """A lazily read split of a dataset.

    Attributes:
        read: Reads the split. The argument is the maximum number of images needed, or None for all.
        get_class_names: Returns, cheaply, the class names if their indices come from sorting; an empty sequence if the
            labels are integers; and None if there are no labels.
        title: The split's name in messages.
        is_streamed: `read` may stop early. Other splits are read completely, once.
        list_files: For image files, returns each path with the class that the path implies, or "" for none.
        is_table: The images are the rows of a table.
        path: The table or directory that defines the split, if there is one.
    """

    read: Callable[[int | None], ImageDataset]
    get_class_names: Callable[[], Sequence[str] | None] = tuple
    title: str = ""
    is_streamed: bool = False
    list_files: Callable[[], Mapping[str, str]] | None = None
    is_table: bool = False
    path: str = ""

    @property
    def has_path_labels(self) -> bool:
        """Whether directory or file names give its labels."""
        return self.list_files is not None and not self.is_table and self.get_class_names() is not None

    def select_files(self, paths: Collection[str]) -> "Split":
        """Returns the split of those image files that are in `paths`."""

        def read(max_count: int | None) -> ImageDataset:
            dataset = self.read(max_count)
            return dataset.take(np.flatnonzero([name in paths for name in dataset.names]))

        def list_files() -> dict[str, str]:
            files = self.list_files() if self.list_files else {}
            return {path: label for path, label in files.items() if path in paths}

        return dataclasses.replace(self, read=read, list_files=list_files)


def intersect_splits(table_splits: dict[str, Split], directory_splits: Mapping[str, Split]) -> dict[str, Split]:
    """Returns `table_splits`. If they are one unsplit table of files, it is divided as the `directory_splits` are."""
    if set(table_splits) != {""} or not (unsplit := table_splits[""]).list_files or "" in directory_splits:
        return table_splits
    listed_paths = unsplit.list_files().keys()
    split_paths = {
        name: listed_paths & split.list_files() for name, split in directory_splits.items() if split.list_files
    }
    return {
        name: dataclasses.replace(unsplit.select_files(paths), title=format_table_split_title(unsplit.title, name))
        for name, paths in split_paths.items()
        if paths
    } or table_splits


def format_table_split_title(path: str, split: str) -> str:
    """Returns the title of the rows of `split` in the table at `path`. `split` is "" for an unsplit table."""
    return f"{path} ({split} rows)" if split else path


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A dataset whose splits are read on demand.

    Attributes:
        name: The dataset's name in messages.
        splits: The splits by "train", "validation" and "test", or by "" for unsplit data.
        notes: Messages about how the dataset was read. `read` appends to them.
        is_training_split: The path is itself a training split, such as `data/train` or `x_train.npy`.
    """

    name: str
    splits: Mapping[str, Split]
    notes: list[str] = dataclasses.field(default_factory=list)
    is_training_split: bool = False
    _dataset_cache: dict[tuple[str, int | None], ImageDataset] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def read(self, purpose: str, max_count: int | None = None) -> ImageDataset:
        """Reads the split that serves `purpose`.

        Args:
            purpose: "train", "test", "validation", or "unknown" for out-of-distribution images. All but "unknown"
                prefer a labeled split.
            max_count: The number of images after which reading a streamed split stops.

        Raises:
            InputError: No split serves `purpose`, or only splits that do not serve it are labeled.
        """
        candidates = [split for split in _SPLITS_BY_PURPOSE[purpose] if split in self.splits]
        if not candidates:
            raise InputError(
                f"{self.name} has no {purpose} split, only: {format_list(map(self._get_title, self.splits))}. "
                "Pass a dataset that has one, or the directory or file of a single split."
            )
        selected_split = candidates[0]
        if purpose != "unknown" and len(self.splits) > 1:
            selected_split = next(
                (split for split in candidates if self.splits[split].get_class_names() is not None), selected_split
            )
            if self.splits[selected_split].get_class_names() is None:
                self._require_no_labeled_split(selected_split)
            elif selected_split != candidates[0]:
                self._add_note(
                    f"{self._get_title(candidates[0])} in {self.name} has no labels, so "
                    f"{self._get_title(selected_split)} is read."
                )
            elif selected_split not in (purpose, ""):
                self._add_note(f"{self.name} has no {purpose} split, so {self._get_title(selected_split)} is read.")
        return self._read_split(selected_split, max_count)

    def is_in_training_split(self, dataset: ImageDataset) -> np.ndarray:
        """Returns whether each image of `dataset` has a duplicate in the training split.

        All values are false if there is no training split, or it is streamed. In a large split of image files, only
        files whose trailing bytes match those of a file in `dataset` are decoded. That detects renamed duplicates and
        JPEG files with other metadata, but not a duplicate in another format.
        """
        if "train" not in self.splits or self.splits["train"].is_streamed:
            return np.zeros(len(dataset), bool)
        try:
            training_set = self._read_split("train", None)
        except InputError as error:
            self._add_note(f"The images were not compared with the training split. {error.message}")
            return np.zeros(len(dataset), bool)
        if dataset.store is training_set.store:
            return np.ones(len(dataset), bool)
        if not isinstance(training_set.store, EncodedImageStore):
            return np.isin(dataset.ids, training_set.ids)
        rows = training_set.rows
        pixel_count = max(training_set.shape[0] * training_set.shape[1], 128**2)
        if len(rows) * pixel_count > _MAX_COMPARED_PIXEL_COUNT and isinstance(dataset.store, EncodedImageStore):
            rows = rows[
                np.isin(training_set.store.hash_trailing_bytes(rows), dataset.store.hash_trailing_bytes(dataset.rows))
            ]
        elif len(rows) * pixel_count > _MAX_COMPARED_PIXEL_COUNT:
            return np.zeros(len(dataset), bool)
        return np.isin(dataset.ids, training_set.store.get_readable_ids(rows))

    def _require_no_labeled_split(self, selected_split: str) -> None:
        if labeled_titles := [
            self._get_title(name) for name, split in self.splits.items() if split.get_class_names() is not None
        ]:
            raise InputError(
                f"{self._get_title(selected_split)} in {self.name} has no labels. Labeled splits: "
                f"{format_list(labeled_titles)}. Pass labeled images that the model was not trained on, or the path of "
                "one of those splits."
            )

    def _get_title(self, split: str) -> str:
        return self.splits[split].title or split

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _read_split(self, split: str, max_count: int | None) -> ImageDataset:
        key = (split, max_count if self.splits[split].is_streamed else None)
        if key not in self._dataset_cache:
            dataset = self.splits[split].read(key[1])
            if dataset.has_directory_labels and len(self.splits) > 1:
                dataset = self._reindex_classes(split, dataset)
            self._dataset_cache[key] = dataset
        return self._dataset_cache[key]

    def _reindex_classes(self, split_name: str, dataset: ImageDataset) -> ImageDataset:
        """Indexes the classes of `dataset` by the sorted names of all splits, so that one split may lack a class."""
        order = [split for split in ("train", "validation", "test", "") if split in self.splits]
        names = [
            dataset.class_names if split == split_name else self.splits[split].get_class_names() or ()
            for split in order
        ]
        spellings = unify_spellings(names)
        classes = sorted({name for split in spellings for name in split.values()})
        class_indices = {name: index for index, name in enumerate(classes)}
        index_map = np.array([class_indices[spellings[order.index(split_name)][name]] for name in dataset.class_names])
        labels = np.where(dataset.y_true < 0, -1, index_map[dataset.y_true])
        return dataclasses.replace(dataset, labels=labels, class_names=tuple(classes))
