"""Resolution of the image file names in a table to paths."""

import collections
import posixpath
from pathlib import Path

import pandas as pd

from tfrobust.core.errors import InputError, format_list
from tfrobust.data.file_systems import FileSystem
from tfrobust.data.naming import find_path_split, normalize_name
from tfrobust.data.readers.image_directories import is_image, iterate_image_paths


def match_files(file_system: FileSystem, table_path: str, names: pd.Series, split: str) -> list[list[str]]:
    """Returns, for each of the `names` in the table at `table_path`, the paths that it could denote.

    A name is first resolved against the table's directory, `..` and `../images`. Otherwise it is searched for below
    the table's directory, or below its parent if it has no images: in any letter case, with or without its suffix,
    and without directories of another machine. If `split` has its own directory there, other splits' directories
    are excluded, since file names often repeat across splits.
    """
    directory = posixpath.dirname(table_path)
    absolute_prefix = posixpath.join(Path(file_system.describe(directory)).absolute().as_posix(), "")
    normalized_names = [name.replace("\\", "/").removeprefix(absolute_prefix) for name in names]
    base_matches = []
    for base in (directory, posixpath.join(directory, ".."), posixpath.join(directory, "../images")):
        paths = [posixpath.normpath(posixpath.join(base, name)) for name in normalized_names]
        base_matches.append([[path] if file_system.is_file(path) else [] for path in paths])
        if all(base_matches[-1]):
            return base_matches[-1]
    root = directory if any(iterate_image_paths(file_system, directory)) else posixpath.dirname(directory)
    paths_by_key = collections.defaultdict(list)
    for path in iterate_image_paths(file_system, root):
        stem = posixpath.splitext(name := posixpath.basename(path))[0]
        for key in {_normalize_file_name(name), _normalize_file_name(stem)}:
            paths_by_key[key].append(path)
    matches = [
        _filter_by_directories(
            file_system, root, name, paths_by_key.get(_normalize_file_name(posixpath.basename(name)), [])
        )
        for name in normalized_names
    ]
    if split and any(find_path_split(path) == split for paths in matches for path in paths):
        matches = [[path for path in paths if find_path_split(path) == split] for paths in matches]
    return matches if any(matches) else max(base_matches, key=lambda candidate: sum(map(bool, candidate)))


def find_files(
    file_system: FileSystem, table_path: str, names: pd.Series, split: str, *, allow_missing: bool = False
) -> list[str]:
    """Returns the one path that `match_files` gives for each of `names`, whose index is the line number.

    With `allow_missing`, and if at least one file exists, the names of missing files are returned unresolved, and
    reading them fails.

    Raises:
        InputError: A name matches no file, or several.
    """
    directory = posixpath.dirname(table_path)
    matches = match_files(file_system, table_path, names, split)
    if allow_missing and any(matches):
        matches = [paths or [posixpath.join(directory, name)] for name, paths in zip(names, matches, strict=True)]
    for line, name, paths in zip(names.index, names, matches, strict=True):
        if not paths:
            missing_count = sum(not candidates for candidates in matches)
            raise InputError(
                f"Line {line} of {file_system.describe(table_path)} names the image {name!r}, which is not under "
                f"{file_system.describe(directory)} ({missing_count:,} of {len(matches):,} are missing). Correct or "
                "remove such rows, or move the table to the images' directory."
            )
        if len(paths) > 1:
            raise InputError(
                f"Line {line} of {file_system.describe(table_path)} names the image {name!r}, which could be any of "
                f"{format_list(paths, 4)}. Expected a path relative to the table's directory."
            )
    return [paths[0] for paths in matches]


def _normalize_file_name(name: str) -> str:
    """Returns the matching key of `name`. Spreadsheets drop leading zeros, and pandas may append ".0"."""
    digits = name.removesuffix(".0")
    return digits.lstrip("0") or "0" if digits.isdecimal() else normalize_name(name)


def _filter_by_directories(file_system: FileSystem, directory: str, name: str, candidates: list[str]) -> list[str]:
    """Returns the `candidates` whose parent directories equal those in `name`, as far as both paths go."""
    exact_path = posixpath.normpath(posixpath.join(directory, name))
    if exact_path in candidates or ((is_image(name) or not candidates) and file_system.is_file(exact_path)):
        return [exact_path]

    def get_reversed_directories(path: str) -> list[str]:
        return [
            normalize_name(component)
            for component in reversed(path.split("/")[:-1])
            if component not in ("", ".", "..")
        ]

    expected_directories = get_reversed_directories(name)
    matches = [
        path
        for path in candidates
        if all(
            expected == actual
            for expected, actual in zip(
                expected_directories, get_reversed_directories(path.removeprefix(directory)), strict=False
            )
        )
    ]
    return [path for path in matches if posixpath.basename(path) == posixpath.basename(name)] or matches
