"""Escapes CSV cells that a spreadsheet would interpret as formulas, numbers or dates."""

import re

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A spreadsheet converts these to numbers too, but displays them unchanged.
_PLAIN_INTEGER_PATTERN = re.compile(r"0|[1-9][0-9]{0,10}")
_INTERPRETED_PATTERN = re.compile(
    rf"""[=+\-@'\#\s].*
    | (?=.*\d) [\d\s.,/:%$€£()+\-]+ (e[+-]?\d+ | [ap]m)?
    | (\d+[\s/-]?)? {_MONTH} [\s/-]?\d+ | \d+[\s/-]?{_MONTH}
    | true | false""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def escape_cell(text: str) -> str:
    """Returns `text`, prefixed with an apostrophe if a spreadsheet would evaluate or convert it.

    >>> [escape_cell(name) for name in ("cat/1.png", "7", "007", "=x", "1e5", "3-4")]
    ['cat/1.png', '7', "'007", "'=x", "'1e5", "'3-4"]
    """
    return f"'{text}" if _INTERPRETED_PATTERN.fullmatch(text) and not _PLAIN_INTEGER_PATTERN.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    """Returns the text that `escape_cell` turned into `cell`.

    >>> unescape_cell(escape_cell("'quoted'"))
    "'quoted'"
    """
    return cell.removeprefix("'")
