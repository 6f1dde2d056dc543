"""`Command`: the description of one subcommand."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from tfrobust.core.keywords import Flag

VERBOSE_FLAG = Flag("verbose", "Show TensorFlow's log messages, and the traceback of an error.", is_boolean=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand of `tfrobust`.

    Config classes are named as "module:Class" and imported on demand, which keeps `--help` fast.

    Attributes:
        summary: One line for the overview and the help text.
        usage: The synopsis of its arguments.
        run: Takes the positional arguments, and the flags that were passed as keywords. Returns the exit status.
        parameter_flags: The flags of the parameters of `run` that are not options in the config class.
        config_class: The `Config` class that declares its options.
        validator_class: A subclass of `config_class` that validates further, but is too slow to import for `--help`.
        min_argument_count: The minimum number of positional arguments.
        max_argument_count: The maximum number of positional arguments, or None for no limit.
    """

    summary: str
    usage: str
    run: Callable[..., int]
    parameter_flags: tuple[Flag, ...]
    config_class: str = "tfrobust.config.options:Config"
    validator_class: str | None = None
    min_argument_count: int = 0
    max_argument_count: int | None = 0

    def list_flags(self) -> list[Flag]:
        """Returns all flags of the command, in the order of its help text."""
        return [*self.parameter_flags, VERBOSE_FLAG, *self._list_option_flags()]

    def validate_options(self, keywords: Mapping[str, Any]) -> None:
        """Raises `InputError` if the options among `keywords` are invalid."""
        names = keywords.keys() & {flag.keyword for flag in self._list_option_flags()}
        pkgutil.resolve_name(self.validator_class or self.config_class)(**{name: keywords[name] for name in names})

    def _list_option_flags(self) -> list[Flag]:
        return pkgutil.resolve_name(self.config_class).list_flags()
