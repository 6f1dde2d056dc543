"""Rewrites the flags in a message as keyword arguments, for callers of the Python API."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

# A suggested `tfrobust` command line matches as a whole, so that its flags are kept.
_COMMAND_OR_FLAG_PATTERN = re.compile(
    r"""
    \btfrobust\ (?:check|demo|export|monitor|reproduce|train)\ .*?(?=`|\.\ [A-Z]|$)
    | (?<![^\s(]) --(?P<name>[a-z_]+)
      (?: = (?P<value> '[^'\n]*' | "[^"\n]*" | \(.*?\) | \[.*?\] | \S+? ) )?
      (?= (?P<punctuation>[.,;:?)]*) (?:\s|$) )
    """,
    re.VERBOSE | re.MULTILINE,
)
_PYTHON_LITERAL_PATTERN = re.compile(r"""-?\d*\.?\d+(e[-+]?\d+)?|True|False|None|['"(\[].*""")


@dataclasses.dataclass(frozen=True)
class Flag:
    """A command-line flag and its keyword argument.

    Attributes:
        name: The name without the leading dashes.
        help: The help text.
        alias: The keyword's name, if it differs from `name`.
        default: The value that applies if the flag is omitted.
        is_boolean: Whether it is written `--name` or `--noname`, with no value.
        is_path: Whether the value can be a path, which can contain spaces.
        is_repeatable: Whether repeated occurrences accumulate. Otherwise the last one applies.
        is_required: Whether omitting it is a usage error.
    """

    name: str
    help: str
    alias: str | None = None
    default: object = None
    is_boolean: bool = False
    is_path: bool = False
    is_repeatable: bool = False
    is_required: bool = False

    @property
    def keyword(self) -> str:
        """The name of the keyword argument."""
        return self.alias or self.name


# Not context variables: the threads that read data raise errors too.
_uses_flag_syntax = False
_list_flags: Callable[[], Iterable[Flag]] = tuple


def set_flag_provider(list_flags: Callable[[], Iterable[Flag]]) -> None:
    """Sets the function that lists the flags to rewrite. It is called once, for the first message that has a flag.

    Only those flags are rewritten, so that a path or another program's flag is left unchanged.
    """
    global _list_flags
    _list_flags = list_flags
    _get_flags_by_name.cache_clear()


@functools.cache
def _get_flags_by_name() -> Mapping[str, Flag]:
    return {flag.name: flag for flag in _list_flags()}


@contextmanager
def use_flag_syntax() -> Iterator[None]:
    """Makes `format_for_caller` return messages unchanged within the block."""
    global _uses_flag_syntax
    previous_value = _uses_flag_syntax
    _uses_flag_syntax = True
    try:
        yield
    finally:
        _uses_flag_syntax = previous_value


def format_for_caller(message: str) -> str:
    """Returns `message` with keyword arguments in place of its flags, or unchanged within `use_flag_syntax`.

    >>> format_for_caller("Pass --input_range=0:1 and --trust_model, or --import.")
    'Pass input_range="0:1" and trust_model=True, or `imports`.'
    """
    return message if _uses_flag_syntax else _COMMAND_OR_FLAG_PATTERN.sub(_format_keyword, message)


def _format_keyword(match: re.Match[str]) -> str:
    name = match["name"]
    value = match["value"]
    if name is None:
        return match[0]
    flags = _get_flags_by_name()
    if name.startswith("no") and (negated_flag := flags.get(name[2:])) and negated_flag.is_boolean:
        return f"{negated_flag.keyword}=False"
    if (flag := flags.get(name)) is None:
        return match[0]
    if value is None:
        return f"{flag.keyword}=True" if flag.is_boolean else f"`{flag.keyword}`"
    # A closing quote must not be inserted into a path that contains spaces.
    may_be_truncated = flag.is_path and not match["punctuation"] and match.string.startswith(" ", match.end())
    if may_be_truncated or _PYTHON_LITERAL_PATTERN.fullmatch(value):
        return f"{flag.keyword}={value}"
    return f'{flag.keyword}="{value}"'
