"""Conversion of labels in any form to class indices and names."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.class_names import MAX_CLASSES, normalize_class_name
from tfrobust.data.dataset import ImageDataset


class NamedLabels(NamedTuple):
    """Class indices `[N]` and the name of each index. `has_sorted_names` means the indices come from sorting names."""

    indices: np.ndarray
    names: tuple[str, ...]
    has_sorted_names: bool = True


def with_labels(dataset: ImageDataset, values: Any, *, allow_invalid: bool = False) -> ImageDataset:
    """Returns `dataset` labeled with `values`: `NamedLabels`, anything that `read_labels` takes, or None."""
    if values is None:
        return dataset
    if not isinstance(values, NamedLabels):
        values = read_labels(dataset.name, values, len(dataset), allow_invalid=allow_invalid)
    return dataclasses.replace(
        dataset, labels=values.indices, class_names=values.names, has_directory_labels=values.has_sorted_names
    )


def with_class_names(dataset: ImageDataset, names: Any, *, allow_invalid: bool = False) -> ImageDataset:
    """Returns `dataset` with the class `names` stored in its source, if they are strings and cover its labels.

    With `allow_invalid`, labels that `names` does not cover become -1 if they are under 10% of all labels.
    """
    texts = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in np.ravel(names).tolist()]
    is_covered = dataset.y_true < len(texts)
    if not all(isinstance(text, str) for text in texts) or len(texts) > MAX_CLASSES:
        return dataset
    if not (is_covered.mean() > 0.9 if allow_invalid else is_covered.all()):
        return dataset
    return dataclasses.replace(dataset, labels=np.where(is_covered, dataset.y_true, -1), class_names=tuple(texts))


def get_sorted_class_names(name: str, labels: Any) -> tuple[str, ...] | None:
    """Returns the value of `Split.get_class_names` for the source `name` with `labels`."""
    if labels is None:
        return None
    if not isinstance(labels, NamedLabels):
        labels = np.asarray(labels)
        if labels.dtype.kind in "biuf":
            return None if (labels == -1).all() else ()
        labels = read_labels(name, labels.ravel(), labels.size, allow_invalid=True)
    return labels.names if labels.has_sorted_names else ()


def read_labels(name: str, values: Any, count: int, *, allow_invalid: bool = False) -> NamedLabels:
    """Parses `count` labels. Class names are indexed in sorted order, as Keras indexes directories.

    Args:
        name: The source's name in messages.
        values: Strings or integers `[N]` or `[N,1]`, or one-hot rows `[N,K]`.
        count: The number of images.
        allow_invalid: If true, a missing or malformed label becomes -1.

    Raises:
        InputError: `values` has another shape, or has an invalid label and `allow_invalid` is false.

    >>> read_labels("x", ["dog", "cat", "dog"], 3)
    NamedLabels(indices=array([1, 0, 1]), names=('cat', 'dog'), has_sorted_names=True)
    """
    labels = np.asarray(values)
    if labels.shape == (1, count):
        labels = labels[0]
    if labels.ndim == 0 or len(labels) != count:
        raise InputError(f"{name} has {count:,} images but labels of shape {labels.shape}. Expected [{count}].")
    if labels.dtype.kind == "O" and not any(isinstance(label, str | bytes) for label in labels.flat):
        labels = np.array(labels.tolist(), float if allow_invalid else None)
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        is_one_hot = ((labels == 0) | (labels == 1)).all(axis=1) & (labels.sum(axis=1) == 1)
        if not (is_one_hot.any() if allow_invalid else is_one_hot.all()):
            raise InputError(
                f"{name} has labels of shape {labels.shape} that are not one-hot. Expected one class per image."
            )
        labels = np.where(is_one_hot, labels.argmax(axis=1), -1)
    if labels.size != count:
        raise InputError(f"{name} has labels of shape {labels.shape}. Expected [N], [N,1] or one-hot [N,K].")
    if labels.dtype.kind not in "biuf":
        return _encode_text_labels(name, labels.ravel().tolist(), allow_invalid=allow_invalid)
    labels = labels.ravel().astype(np.float64)
    is_invalid = ~((labels >= 0) & (labels < MAX_CLASSES) & (labels == np.round(labels)))
    if is_invalid.any() and not allow_invalid:
        raise InputError(
            f"{name} has the label {labels[is_invalid][0]:g}. Expected names, or integers from "
            f"0 to {MAX_CLASSES - 1:,}."
        )
    return NamedLabels(np.where(is_invalid, -1, labels).astype(np.int64), (), has_sorted_names=False)


def _encode_text_labels(name: str, labels: list[Any], *, allow_invalid: bool) -> NamedLabels:
    texts = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels]
    if not allow_invalid and (
        invalid_labels := [repr(text) for text in texts if not isinstance(text, str) or not text.strip()]
    ):
        raise InputError(
            f"{name} has labels such as {format_list(invalid_labels[:3])}. Expected a class name or index."
        )
    texts = [text if isinstance(text, str) else "" for text in texts]
    # Manually entered labels vary in case. Single letters keep theirs, since "A" and "a" may be two classes.
    canonical_names: dict[str, str] = {}
    spellings = {
        text: canonical_names.setdefault(
            normalize_class_name(text) if len(text.strip()) > 1 else text.strip(), text.strip()
        )
        for text, _ in sorted(collections.Counter(texts).items(), key=lambda item: (-item[1], item[0]))
    }
    names = sorted(filter(None, canonical_names.values()))
    if len(names) > MAX_CLASSES:
        raise InputError(f"{name} has {len(names):,} different labels, over the limit of {MAX_CLASSES:,} classes.")
    class_indices = {"": -1} | {text: index for index, text in enumerate(names)}
    return NamedLabels(np.array([class_indices[spellings[text]] for text in texts], np.int64), tuple(names))


def unify_spellings(splits: Iterable[Sequence[str]]) -> list[dict[str, str]]:
    """Maps the class names of each of `splits` to their spelling in the first split that has that class.

    Names that differ only in case are one class, unless a split has both, as with the letters "A" and "a".

    >>> unify_spellings([["fig", "plum"], ["Plum"]])
    [{'fig': 'fig', 'plum': 'plum'}, {'Plum': 'plum'}]
    """
    splits = list(splits)
    case_sensitive_keys = set()
    for names in splits:
        keys, counts = np.unique([normalize_class_name(name) for name in names], return_counts=True)
        case_sensitive_keys.update(keys[counts > 1].tolist())
    first_spellings: dict[str, str] = {}
    return [
        {
            name: name
            if normalize_class_name(name) in case_sensitive_keys
            else first_spellings.setdefault(normalize_class_name(name), name)
            for name in names
        }
        for names in splits
    ]
