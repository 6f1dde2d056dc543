"""Maps the labels of a dataset to the output indices of a model."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import normalize_class_name, resolve_class_names
from tfrobust.data.dataset import ImageDataset


def _normalize_name(name: str) -> str:
    return str(int(name)) if name.isdecimal() else normalize_class_name(name)


def _pad_with_indices(names: Sequence[str], class_count: int) -> tuple[str, ...]:
    """Returns `names`, followed by the index of each remaining class of `class_count` as text."""
    return (*names, *map(str, range(len(names), class_count)))


def _get_label_names(dataset: ImageDataset) -> tuple[str, ...]:
    return _pad_with_indices(dataset.class_names, dataset.class_count)


def _is_numeric(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


@dataclasses.dataclass(frozen=True)
class ClassMapping:
    """A model's classes, and the rule that matches labels to them.

    Attributes:
        names: The class name of each output, or empty if neither the model nor the dataset has names.
        numeric_names: For each output, the integer that names its class in the dataset. Empty if that is its index.
        origin: The origin of the order, as a phrase that follows "10 classes".
        is_assumed: Whether the order rests on a convention that no class name confirms.
    """

    names: tuple[str, ...] = ()
    numeric_names: tuple[str, ...] = ()
    origin: str = "indexed as in the dataset"
    is_assumed: bool = False

    def map_labels(self, dataset: ImageDataset, class_count: int) -> np.ndarray:
        """Returns the output index for each label value of `dataset`, or -1 for one with no images and no output.

        Raises:
            InputError: A label that occurs in `dataset` does not match exactly one of the `class_count` outputs.
        """
        label_names = _get_label_names(dataset)
        present_labels = np.unique(dataset.y_true)
        if dataset.class_names and self.names and not _is_numeric(label_names):
            output_names = self.names
        elif self.numeric_names and (dataset.has_directory_labels or not self.is_assumed):
            output_names = self.numeric_names
        elif dataset.has_directory_labels and not self.names and not _is_numeric(label_names):
            output_names = _get_directory_names(dataset, class_count)
        else:
            indices = np.array(list(map(int, label_names)) if dataset.has_directory_labels else range(len(label_names)))
            if (max_index := indices[present_labels].max()) >= class_count:
                raise InputError(
                    f"The model has {class_count} classes, indexed from 0, but {dataset.name} has the label "
                    f"{max_index}. If the labels are not output indices, list them in output order with --classes."
                )
            return np.where(indices < class_count, indices, -1)
        return _match_names(label_names, present_labels, output_names, dataset.name)


def _match_names(
    label_names: Sequence[str], present_labels: np.ndarray, output_names: Sequence[str], dataset_name: str
) -> np.ndarray:
    """Returns the index in `output_names` of each of `label_names`: by exact match, or else after normalization."""
    indices_by_name = defaultdict(list)
    indices_by_normalized_name = defaultdict(list)
    for index, name in enumerate(output_names):
        indices_by_name[name].append(index)
        indices_by_normalized_name[_normalize_name(name)].append(index)
    matches = [
        indices_by_name.get(name) or indices_by_normalized_name.get(_normalize_name(name), []) for name in label_names
    ]
    if unmatched_names := [label_names[label] for label in present_labels if not matches[label]]:
        name = unmatched_names[0]
        hint = ""
        for close_match in difflib.get_close_matches(_normalize_name(name), indices_by_normalized_name, 1, cutoff=0.5):
            hint = f" Is {name!r} the same as {output_names[indices_by_normalized_name[close_match][0]]!r}?"
        raise InputError(
            f"{dataset_name} has classes that the model does not know: {format_list(unmatched_names, 8)}.{hint} The "
            f"model's classes are: {format_list(output_names, 12)}.\nRename or remove those classes, or pass the "
            "model's class names in output order with --classes."
        )
    if ambiguous_names := [label_names[label] for label in present_labels if len(matches[label]) > 1]:
        raise InputError(
            f"Several of the model's classes are named {ambiguous_names[0]!r}, so that label in {dataset_name} is "
            "ambiguous. Pass distinct names with --classes."
        )
    return np.array([indices[0] if len(indices) == 1 else -1 for indices in matches])


def _get_directory_names(dataset: ImageDataset, class_count: int) -> tuple[str, ...]:
    """Returns the sorted class names of `dataset` as output names, which requires `class_count` of them."""
    names = dataset.class_names
    if len(names) != class_count:
        raise InputError(
            f"The model has {class_count} classes, but {dataset.name} has {len(names)} class directories or names "
            f"({format_list(names, 8)}), so they cannot be matched. Pass the model's class names in output order with "
            "--classes."
        )
    return names


def _validate_specified_names(specified_names: tuple[str, ...], class_count: int) -> None:
    if not specified_names or len(specified_names) == class_count:
        return
    message = (
        f"--classes names {len(specified_names)} classes ({format_list(specified_names, 8)}), but the model has "
        f"{class_count}."
    )
    if len(specified_names) == class_count + 1:
        message += f" If {specified_names[0]!r} is the file's header, start its line with '# ' or end it with a colon."
    raise InputError(message)


def list_class_mappings(
    specified_names: tuple[str, ...], stored_names: tuple[str, ...], class_count: int, dataset: ImageDataset
) -> list[ClassMapping]:
    """Returns the distinct valid mappings for `dataset`. There is exactly one unless its class names are integers.

    Args:
        specified_names: The class names from `--classes`. They take precedence over `stored_names`.
        stored_names: The class names in the model's metadata.
        class_count: The number of the model's classes.
        dataset: Labeled images.

    Raises:
        InputError: No mapping is valid.
    """
    specified_names = resolve_class_names(specified_names, class_count)
    _validate_specified_names(specified_names, class_count)
    if not specified_names and len(stored_names) not in (0, class_count):
        if dataset.class_names:
            raise InputError(
                f"The model's metadata names {len(stored_names)} classes ({format_list(stored_names, 8)}), but it has "
                f"{class_count}. Pass the name of each of its classes, in order, with --classes."
            )
        stored_names = ()
    distinct_mappings: dict[bytes, ClassMapping] = {}
    errors = []
    for mapping in _list_candidates(specified_names or stored_names, bool(specified_names), class_count, dataset):
        try:
            output_indices = mapping.map_labels(dataset, class_count)[np.unique(dataset.y_true)]
            distinct_mappings.setdefault(output_indices.tobytes(), mapping)
        except InputError as error:
            errors.append(error)
    if not distinct_mappings:
        raise errors[-1]
    return list(distinct_mappings.values())


def _list_candidates(
    names: tuple[str, ...], is_specified: bool, class_count: int, dataset: ImageDataset
) -> list[ClassMapping]:
    """Returns the conventional mappings of `dataset` to a model with the class `names`, most likely first."""
    label_names = _get_label_names(dataset)
    origin = "in the specified order" if is_specified else "in the model's stored order"
    if names and _is_numeric(names) and (dataset.has_directory_labels or is_specified):
        by_name = ClassMapping(names, names, origin, is_assumed=not is_specified)
        return [by_name] if dataset.has_directory_labels else [by_name, ClassMapping(names, (), origin)]
    if dataset.has_directory_labels and _is_numeric(label_names):
        return _list_numeric_directory_candidates(label_names, names, class_count)
    if names:
        return [ClassMapping(names, (), origin)]
    if dataset.has_directory_labels:
        directory_names = _get_directory_names(dataset, class_count)
        return [ClassMapping(directory_names, (), "in the order of the dataset's sorted names", is_assumed=True)]
    return [ClassMapping(_pad_with_indices(label_names, class_count)[:class_count] if dataset.class_names else ())]


def _list_numeric_directory_candidates(
    label_names: tuple[str, ...], names: tuple[str, ...], class_count: int
) -> list[ClassMapping]:
    """Returns the mappings for directories named by integers.

    Keras sorts the directories 0 to 10 lexicographically, so that 10 is its third class. Other loaders sort them
    numerically, or use the integer as the index.
    """
    if len(label_names) == class_count:
        orders = {"in lexicographic order": label_names, "in numeric order": tuple(sorted(label_names, key=int))}
    else:
        index_names = _pad_with_indices((), class_count)
        orders = {"indexed by their names": index_names, "in lexicographic order": tuple(sorted(index_names))}
    mappings = [ClassMapping(names or order, order, origin, is_assumed=True) for origin, order in orders.items()]
    return [*mappings, ClassMapping(names, (), "indexed by their names", is_assumed=True)]
