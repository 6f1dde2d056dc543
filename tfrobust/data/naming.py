"""Inference of splits and roles from the names of directories, files, arrays and columns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from tfrobust.core.errors import InputError

_SPLIT_TOKENS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "t10k", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "validation"),
}
# Tokens that denote a container of data, and never a class.
_GENERIC_TOKENS = frozenset(
    """all data dataset dir files folder image images img imgs jpeg jpg part photos pics pictures png pred raw seg set
    split unknown unlabeled unlabelled""".split()  # noqa: SIM905
)
_SHARD_TOKENS = frozenset(("batch", "chunk", "images", "part", "shard"))
_CONCATENATED_SPLIT_NAME = re.compile(rf"([xy]?)({'|'.join(_SPLIT_TOKENS)})([xy]|set|data|images|imgs|labels|)")


def normalize_name(name: str) -> str:
    """Returns `name` with its case, Unicode form and word separators normalized.

    >>> normalize_name("Golden_Retriever ")
    'golden retriever'
    """
    casefolded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\s_]+", " ", casefolded).strip() or casefolded


def tokenize_name(name: str) -> list[str]:
    """Returns the lowercase words and numbers in `name`.

    >>> tokenize_name("trainLabels-2"), tokenize_name("Xtest")
    (['train', 'labels', '2'], ['x', 'test'])
    """
    tokens: list[str] = []
    for token in re.findall(r"t10k|[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        match = _CONCATENATED_SPLIT_NAME.fullmatch(token)
        tokens += filter(None, match.groups()) if match else [token]
    return tokens


def parse_split_name(name: str) -> str | None:
    """Returns "train", "validation" or "test" if `name` mentions exactly one split, and else None.

    >>> parse_split_name("seg_test"), parse_split_name("Valid"), parse_split_name("train_and_test")
    ('test', 'validation', None)
    """
    splits = {_SPLIT_TOKENS[token] for token in tokenize_name(name) if token in _SPLIT_TOKENS}
    return splits.pop() if len(splits) == 1 else None


def find_path_split(path: str) -> str | None:
    """Returns the split of the outermost directory in `path` with a name such as `train` or `test_images`, or None."""
    return next(filter(None, map(parse_split_name, filter(is_generic_name, path.split("/")[:-1]))), None)


def get_non_split_tokens(name: str) -> list[str]:
    """Returns the tokens of `name` that do not denote a split."""
    return [token for token in tokenize_name(name) if token not in _SPLIT_TOKENS]


def get_specific_tokens(name: str) -> tuple[str, ...]:
    """Returns the tokens of `name` other than splits, numbers and generic tokens such as "images".

    >>> get_specific_tokens("training_set"), get_specific_tokens("test_tube")
    ((), ('tube',))
    """
    return tuple(
        token for token in get_non_split_tokens(name) if token not in _GENERIC_TOKENS and not token.isdecimal()
    )


def is_generic_name(name: str) -> bool:
    """Returns whether `name` denotes a container, as "images" and "test2" do. A plain number is a class name."""
    return not get_specific_tokens(name) and any(not token.isdecimal() for token in tokenize_name(name))


def are_shard_names(names: Iterable[str]) -> bool:
    """Returns whether directory `names` differ only in a number that follows a word such as "part" or "shard".

    >>> are_shard_names(["skin_part_1", "skin_part_2"]), are_shard_names(["grade_1", "grade_2"])
    (True, False)
    """
    stems = {tuple(token for token in tokenize_name(name) if not token.isdecimal()) for name in names}
    return len(stems) == 1 and not _SHARD_TOKENS.isdisjoint(stems.pop()[-1:])


def match_column_names(label_column: str | None, names: Sequence[str]) -> list[int]:
    """Returns the indices in `names` of a `--label_column` value: one, several for a one-hot block, or none.

    >>> match_column_names("cat, Dog", ["file", "dog", "cat"]), match_column_names("dx", ["file", "label"])
    ([2, 1], [])
    """

    def match_name(expected: str) -> list[int]:
        exact = [index for index, name in enumerate(names) if name == expected]
        matches = exact or [
            index for index, name in enumerate(names) if name and normalize_name(name) == normalize_name(expected)
        ]
        if len(matches) > 1:
            raise InputError(f"--label_column={label_column} matches {len(matches)} columns. Expected distinct names.")
        return matches

    if not label_column:
        return []
    if full_match := match_name(label_column):
        return full_match
    matches = [match_name(name.strip()) for name in label_column.split(",")]
    return list(dict.fromkeys(match[0] for match in matches)) if all(matches) else []
