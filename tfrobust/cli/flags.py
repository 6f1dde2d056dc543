"""Defines a command's absl flags, formats its help text, and parses a command line into keyword arguments."""

import difflib
import itertools
import os
import textwrap
from collections.abc import Iterable
from typing import Any

from absl import flags as absl_flags

from tfrobust.cli.command import Command
from tfrobust.cli.flagfiles import expand_flagfiles
from tfrobust.core.errors import InputError
from tfrobust.core.keywords import Flag
from tfrobust.core.parsers import split_paths

_HELP_WIDTH = 100
_FLAGFILE_HELP = "Read flags from this file, one per line. Later flags override earlier ones."


def _define_flags(flags: Iterable[Flag]) -> absl_flags.FlagValues:
    """Defines `flags` in a registry of their own, where they cannot conflict with another library's."""
    flag_values = absl_flags.FlagValues()
    for flag in flags:
        if flag.is_boolean:
            absl_flags.DEFINE_bool(flag.name, None, flag.help, flag_values=flag_values)
        elif flag.is_repeatable:
            absl_flags.DEFINE_multi_string(flag.name, None, flag.help, flag_values=flag_values)
        else:
            absl_flags.DEFINE_string(flag.name, None, flag.help, flag_values=flag_values)
    return flag_values


def _format_help_entry(flag: Flag) -> tuple[str, str]:
    """Returns the name that a user types for `flag`, which is noNAME if it is true by default, and its help text."""
    if flag.default is True:
        name = f"no{flag.name}"
        return name, flag.help if f"--{name}" in flag.help else f"Disables this default: {flag.help}"
    if flag.is_boolean or flag.default in (None, "", ()):
        return flag.name, flag.help
    default = ",".join(map(str, flag.default)) if isinstance(flag.default, tuple) else flag.default
    return flag.name, f"{flag.help} Default: {default}."


def _get_help_entries(command: Command) -> dict[str, str]:
    return dict(map(_format_help_entry, command.list_flags())) | {"flagfile": _FLAGFILE_HELP}


def _format_usage(name: str, command: Command) -> str:
    return f"Usage: tfrobust {name} {command.usage}"


def format_help(name: str, command: Command) -> str:
    """Returns the output of `tfrobust NAME --help` for `command`."""
    wrapper = textwrap.TextWrapper(
        _HELP_WIDTH, subsequent_indent=" " * 26, break_long_words=False, break_on_hyphens=False
    )
    rows = [wrapper.fill(f"  --{flag_name:<21} {text}") for flag_name, text in _get_help_entries(command).items()]
    return "\n".join([_format_usage(name, command), "", command.summary, "", *rows])


def _normalize_flag_name(argument: str, flag_values: absl_flags.FlagValues) -> str:
    """Rewrites `--input-range` as `--input_range`, and `--no-flip` as `--noflip`. Other arguments are unchanged."""
    flag, separator, value = argument.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    if flag.startswith("--") and name in flag_values:
        return f"--{name}{separator}{value}"
    if flag.startswith("--no") and (negated_name := name[2:].removeprefix("_")) in flag_values:
        return f"--no{negated_name}{separator}{value}"
    return argument


def _require_values(arguments: list[str], flag_values: absl_flags.FlagValues) -> None:
    """Rejects `--out --quiet`, as an unset shell variable produces, where absl would use `--quiet` as the value."""
    for argument, next_argument in itertools.pairwise([*arguments, "--"]):
        name = argument.removeprefix("--")
        takes_value = name != argument and name in flag_values and not flag_values[name].boolean
        if takes_value and next_argument.startswith("--"):
            raise InputError(f"{argument} has no value. Pass {argument}=VALUE, or omit it.")


def _parse_with_absl(name: str, command: Command, arguments: list[str]) -> tuple[list[str], dict[Flag, Any]]:
    """Returns the positional arguments, and the unparsed value of each flag that is present."""
    flags = command.list_flags()
    flag_values = _define_flags(flags)
    arguments = [_normalize_flag_name(argument, flag_values) for argument in expand_flagfiles(arguments)]
    _require_values(arguments, flag_values)
    try:
        _, *positional_arguments = flag_values([name, *arguments])
    except absl_flags.UnrecognizedFlagError as error:
        matches = difflib.get_close_matches(error.flagname, _get_help_entries(command), n=1)
        hint = f" Did you mean '--{matches[0]}'?" if matches else ""
        raise InputError(
            f"Unknown flag '--{error.flagname}' for {name}.{hint} `tfrobust {name} --help` lists its flags."
        ) from error
    except absl_flags.Error as error:
        raise InputError(f"{error}\n{_format_usage(name, command)}") from error
    values = {flag: flag_values[flag.name].value for flag in flags if flag_values[flag.name].present}
    return positional_arguments, values


def _convert_value(flag: Flag, value: Any, command: Command) -> Any:
    """Returns the keyword argument for `value`. It expands `~`, which a shell does not do in `--out=~/runs`."""
    items = value if flag.is_repeatable else [value]
    if not flag.is_boolean and not all(item.strip(" ,") for item in items):
        raise InputError(f"--{flag.name} is empty. Pass a value, or omit it.")
    if flag.is_path and flag.is_repeatable:
        return [os.path.expanduser(path) for item in items for path in split_paths(item)]
    return os.path.expanduser(value) if flag.is_path and flag in command.parameter_flags else value


def parse_command_line(name: str, command: Command, arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Parses and validates the command line `arguments` of `command`, which is called `name`.

    Returns:
        The positional arguments, and a keyword argument for each flag that is present.

    Raises:
        InputError: A flag is unknown, missing or invalid, or the number of positional arguments is incorrect.
    """
    positional_arguments, values = _parse_with_absl(name, command, arguments)
    keywords = {flag.keyword: _convert_value(flag, value, command) for flag, value in values.items()}
    usage = _format_usage(name, command)
    if missing_flags := [
        f"--{flag.name}" for flag in command.parameter_flags if flag.is_required and flag not in values
    ]:
        raise InputError(f"Missing {' and '.join(missing_flags)}.\n{usage}")
    if len(positional_arguments) < command.min_argument_count:
        raise InputError(f"Missing {command.usage.split()[0]}.\n{usage}")
    if command.max_argument_count is not None and len(positional_arguments) > command.max_argument_count:
        raise InputError(f"Unexpected argument {positional_arguments[command.max_argument_count]!r}.\n{usage}")
    command.validate_options(keywords)
    return positional_arguments, keywords
