"""`ClassValues`: the value of an option of the form `NAME:VALUE,...`, and its parser."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from tfrobust.core.parsers import Parser

# A name may contain commas, as ImageNet's do, so an item ends only at a comma that follows a colon and a value.
_ITEM = re.compile(r"[\s,]*(?P<name>.+?):(?P<value>[^:,]*)(?:,[\s,]*|$)")


@dataclasses.dataclass(frozen=True)
class ClassValues:
    """A number for each of some classes. `data.class_values.resolve_class_values` matches them to a model's classes.

    Its text is the flag's value, which the parser accepts.

    Attributes:
        items: Pairs of a class name, as the user wrote it, and its value.
    """

    items: tuple[tuple[str, float], ...]

    def __str__(self) -> str:
        return ",".join(f"{name}:{value:.15g}" for name, value in self.items)


def make_class_values_parser(parse_value: Parser, example: str) -> Parser:
    """Returns a parser from the text `NAME:VALUE,...`, a mapping or a pandas Series to `ClassValues`.

    Args:
        parse_value: Validates each value.
        example: A valid text, for error messages.

    Examples:
        >>> make_class_values_parser(float, "cat:2")("cat:20, tench, Tinca tinca:0.5").items
        (('cat', 20.0), ('tench, Tinca tinca', 0.5))
    """

    def parse_class_values(value: Any) -> ClassValues:
        if isinstance(value, ClassValues):
            return value
        items = []
        for name, number in _list_items(value, example):
            try:
                items.append((str(name).strip(), parse_value(number)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"the class {name!r} has the value {number!r}; {error}") from error
        return ClassValues(tuple(items))

    return parse_class_values


def _list_items(value: Any, example: str) -> list[tuple[Any, Any]]:
    items = []
    if isinstance(value, str):
        end = 0
        while match := _ITEM.match(value, end):
            items.append((match["name"], match["value"]))
            end = match.end()
        if end < len(value):
            items = []
    elif isinstance(value, Mapping) or (hasattr(value, "items") and value.ndim == 1):
        items = list(value.items())
    if not items:
        raise ValueError(f"expected NAME:VALUE for one or more classes, separated by commas, such as {example}.")
    return items
