"""The Jinja environment of the HTML pages."""

from collections.abc import Callable
from typing import Any

import jinja2

from tfrobust.core.errors import escape_control_characters


def _escape_value(value: Any) -> Any:
    # Markup, a subclass of str, is the output of a macro and is already escaped.
    return escape_control_characters(value) if type(value) is str else value


def create_environment(**filters: Callable[..., Any]) -> jinja2.Environment:
    """Returns an environment for `templates/` that escapes every value, with `filters` and `format_integer`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tfrobust.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_integer": "{:,}".format, **filters}
    return environment
