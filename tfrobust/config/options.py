"""Declares options as dataclass fields, from which flags, keyword arguments and their help texts are derived."""

import dataclasses
import functools
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

from tfrobust.core.errors import InputError, create_unknown_name_error
from tfrobust.core.keywords import Flag, format_for_caller
from tfrobust.core.parsers import Parser, make_per_model_parser, parse_boolean


@dataclasses.dataclass(frozen=True)
class _Declaration:
    """The arguments of `declare_option`."""

    default: Any
    parse: Parser
    help: str
    flag_name: str | None = None
    is_path: bool = False
    is_repeatable: bool = False
    model_separator: str | None = None


def declare_option(default: Any, parse: Parser, help: str, **attributes: Any) -> Any:
    """Returns a field for a `Config` class. It is the only declaration of the option's flag and keyword argument.

    Args:
        default: The value that applies if the option is omitted or None. It is not parsed.
        parse: Validates a value and returns its normal form.
        help: The help text. Flags in it are rewritten as keywords for docstrings.
        **attributes: `flag_name`, if it differs from the field's name; `is_path` and `is_repeatable`, as in `Flag`;
            and `model_separator`, for an option that takes one value for all models or one for each. The field is
            then a tuple, and `parse` applies to its items.
    """
    return dataclasses.field(default=default, metadata={"option": _Declaration(default, parse, help, **attributes)})


def reuse_option(config_class: type["Config"], name: str, **changes: Any) -> Any:
    """Returns a copy of the field `name` of `config_class`, with `changes` to the arguments of `declare_option`."""
    return declare_option(**vars(config_class.__dataclass_fields__[name].metadata["option"]) | changes)


def _create_flag(field: dataclasses.Field[Any]) -> Flag:
    option: _Declaration = field.metadata["option"]
    per_model_help = f" One value, or one for each model, separated by '{option.model_separator}'."
    return Flag(
        name=option.flag_name or field.name,
        help=option.help + per_model_help if option.model_separator else option.help,
        alias=field.name,
        default=option.default,
        is_boolean=option.parse is parse_boolean,
        is_path=option.is_path,
        is_repeatable=option.is_repeatable,
    )


def _require_known_keywords(keywords: Iterable[str], known_keywords: Collection[str]) -> None:
    for keyword in keywords:
        if keyword not in known_keywords:
            raise create_unknown_name_error("keyword argument", keyword, known_keywords)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A set of options, which are parsed and validated on construction. None selects an option's default."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            option: _Declaration = field.metadata["option"]
            separator = option.model_separator
            parse = make_per_model_parser(option.parse, separator) if separator else option.parse
            value = getattr(self, field.name)
            try:
                parsed_value = option.default if value is None else parse(value)
            except (TypeError, ValueError) as error:
                received = repr(value) if isinstance(value, str) and not value.strip() else value
                raise InputError(f"--{option.flag_name or field.name}={received}: {error}") from error
            object.__setattr__(self, field.name, parsed_value)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Creates a config from `keywords`. An unknown one raises `InputError` with the nearest match."""
        _require_known_keywords(keywords, cls.__dataclass_fields__)
        return cls(**keywords)

    @classmethod
    def list_flags(cls) -> list[Flag]:
        """Returns a flag for each option: first those that the class declares, then the inherited ones."""
        names = dict.fromkeys(name for base in cls.__mro__ for name in inspect.get_annotations(base))
        return [_create_flag(cls.__dataclass_fields__[name]) for name in names]

    def to_json(self) -> dict[str, Any]:
        """Returns the values as JSON types, by flag name."""
        values = {flag.name: getattr(self, flag.keyword) for flag in self.list_flags()}
        return json.loads(json.dumps(values, default=str))

    def to_flag_lines(self) -> list[str]:
        """Returns the lines of a flagfile that reproduces this config."""
        return [
            format_flag_line(name, ":".join(map(str, value)) if isinstance(value, list) else value)
            for name, value in self.to_json().items()
            if value not in (None, [])
        ]


def format_flag_line(name: str, value: object) -> str:
    """Returns a flagfile line that sets `name` to `value`, quoted if it could parse as a comment or as several flags.

    >>> print(format_flag_line("out", "runs/a"), format_flag_line("out", "run #2"))
    --out=runs/a --out="run #2"
    """
    return f'--{name}="{value}"' if re.search(r"""[\s#'"\\]|^--""", str(value)) else f"--{name}={value}"


def accept_options[**Parameters, Result](
    config_class: type[Config],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Returns a decorator for a function that passes its `**options` to `config_class`.

    The decorated function has a keyword-only parameter for each option in its signature and in its docstring, and an
    unknown keyword raises `InputError` with the nearest match. A parameter that the function declares itself takes
    precedence over the option of the same name.
    """

    def add_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD
        ]
        flags = [flag for flag in config_class.list_flags() if flag.keyword not in signature.parameters]
        parameters += [
            inspect.Parameter(flag.keyword, inspect.Parameter.KEYWORD_ONLY, default=flag.default) for flag in flags
        ]
        signature = signature.replace(parameters=parameters)

        @functools.wraps(function)
        def call_with_options(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            _require_known_keywords(keywords, signature.parameters)
            return function(*arguments, **keywords)

        entries = [f"{flag.keyword}: {format_for_caller(flag.help)}" for flag in flags]
        lines = [textwrap.fill(entry, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
        call_with_options.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])
        call_with_options.__signature__ = signature  # type: ignore[attr-defined]
        return call_with_options

    return add_options
