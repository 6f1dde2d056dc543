"""Detection of paths that name a training split, such as `data/train` or `x_train.npy`."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import PurePath

from tfrobust.data.naming import get_specific_tokens, is_generic_name, parse_split_name, tokenize_name


def is_training_path(path: PurePath, list_directory: Callable[[PurePath], Iterable[str]], *, is_file: bool) -> bool:
    """Returns whether `path` names a training split or a part of one.

    The last component decides if it names a split. A directory such as `training_project`, in which other words follow
    the split's, counts only if a test or validation split is its sibling. So does the parent of a path such as
    `train/images` or `train/labels.csv`.

    Args:
        path: An absolute path, which may continue inside a zip file.
        list_directory: Returns the entry names of a directory of `path`.
        is_file: Whether `path` is a file.
    """

    def has_held_out_sibling(directory: PurePath) -> bool:
        with contextlib.suppress(OSError):
            return any(
                parse_split_name(name) in ("test", "validation")
                and get_specific_tokens(name) == get_specific_tokens(directory.name)
                for name in list_directory(directory.parent)
            )
        return False

    if split := parse_split_name(path.name):
        ends_with_split = parse_split_name(tokenize_name(path.name)[-1]) is not None
        return split == "train" and (
            is_file or ends_with_split or is_generic_name(path.name) or has_held_out_sibling(path)
        )
    parent = next(
        (parent for parent in path.parents if parse_split_name(parent.name) or not is_generic_name(parent.name)), None
    )
    return parent is not None and parse_split_name(parent.name) == "train" and has_held_out_sibling(parent)
