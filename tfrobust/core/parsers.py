"""Parsers that validate an option, given as flag text or as a Python value, and return its normal form.

A parser raises `ValueError` with the expected value. The caller adds the option's name and the received value.
"""

import math
import numbers
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tfrobust.core.errors import create_unknown_name_error

Parser = Callable[[Any], Any]
Bounds = tuple[float, float]

_MAX_SIDE_LENGTH = 16_384


def parse_text(value: Any) -> str:
    """Returns `value`, a string or a path, as a string without surrounding whitespace."""
    return os.fspath(value).strip()


def parse_boolean(value: Any) -> bool:
    """Returns `value`, which must equal True or False, as a `bool`."""
    if value not in (True, False):
        raise ValueError("expected true or false.")
    return bool(value)


def make_float_parser(low: float = -math.inf, high: float = math.inf, *, below: float = math.inf) -> Parser:
    """Returns a parser of finite floats that satisfy `low <= value <= high` and `value < below`.

    An option whose upper limit is at most 1 is a fraction, and also accepts a percentage.

    >>> make_float_parser(0, 1)("0.7%")
    0.007
    """
    limits = {"at least": low, "at most": high, "below": below}
    conditions = " and ".join(f"{relation} {limit:g}" for relation, limit in limits.items() if math.isfinite(limit))
    message = f"expected a number {conditions}".strip() + "."

    def parse_float(value: Any) -> float:
        is_percentage = min(high, below) <= 1 and isinstance(value, str) and value.rstrip().endswith("%")
        try:
            result = round(float(value.rstrip()[:-1]) / 100, 15) if is_percentage else float(value)
        except ValueError:
            raise ValueError(message) from None
        if not (math.isfinite(result) and low <= result <= high and result < below):
            raise ValueError(message)
        return result

    return parse_float


def make_integer_parser(low: int, high: int = 2**31 - 1) -> Parser:
    """Returns a parser of non-negative integers from `low` to `high`, inclusive."""

    def parse_integer(value: Any) -> int:
        if not str(value).strip().isdecimal() or not low <= int(value) <= high:
            raise ValueError(f"expected an integer from {low} to {high:,}.")
        return int(value)

    return parse_integer


def make_choice_parser(names: Collection[str]) -> Parser:
    """Returns a parser that accepts one of `names`, and suggests the nearest match for any other value."""

    def parse_choice(value: Any) -> str:
        name = parse_text(value)
        if name not in names:
            raise create_unknown_name_error("value", name, names)
        return name

    return parse_choice


def make_list_parser(parse_item: Parser, separator: str = ",") -> Parser:
    """Returns a parser from a sequence, a number, or text delimited by `separator`, to a tuple of parsed items."""

    def parse_list(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [item for item in value.split(separator) if item.strip()]
        return tuple(map(parse_item, [value] if isinstance(value, numbers.Real) else value))

    return parse_list


def make_per_model_parser(parse_item: Parser, separator: str = ",") -> Parser:
    """Returns a parser of one value for all models, or one for each. An empty or None item selects the default.

    A sequence of numbers, such as `(0, 255)`, is a single value.

    >>> make_per_model_parser(parse_bounds)("0:1,,0:255")
    ((0.0, 1.0), None, (0.0, 255.0))
    """

    def parse_per_model(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [item.strip() or None for item in value.split(separator)]
        elif isinstance(value, numbers.Real) or (len(value) and all(isinstance(item, numbers.Real) for item in value)):
            value = [value]
        return tuple(None if item is None else parse_item(item) for item in value)

    return parse_per_model


def split_paths(value: str) -> list[str]:
    """Splits `value` at its commas, unless it is an existing path or names a member of an existing archive.

    >>> split_paths("sample:fashion, svhn_cropped")
    ['sample:fashion', 'svhn_cropped']
    """
    path = Path(os.path.expanduser(value))
    is_in_archive = any("," in str(parent) and os.path.isfile(parent) for parent in path.parents)
    if os.path.exists(path) or is_in_archive:
        return [value]
    return list(make_list_parser(parse_text)(value))


def parse_bounds(value: Any) -> Bounds:
    """Returns `(min_value, max_value)` from `value`, which is the text `MIN:MAX` or a pair."""
    bounds = make_list_parser(make_float_parser(), ":")(value)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("expected MIN:MAX with MIN below MAX, such as 0:1 or 0:255.")
    return bounds[0], bounds[1]


def parse_image_size(value: Any) -> tuple[int, int]:
    """Returns `(height, width)` from `value`, which is one side length, the text `HEIGHT:WIDTH` or a pair.

    >>> parse_image_size("224"), parse_image_size("240:320")
    ((224, 224), (240, 320))
    """
    lengths = make_list_parser(make_integer_parser(1, _MAX_SIDE_LENGTH), ":")(value)
    if len(lengths) not in (1, 2):
        raise ValueError("expected N or HEIGHT:WIDTH, such as 224 or 240:320.")
    return lengths[0], lengths[-1]
