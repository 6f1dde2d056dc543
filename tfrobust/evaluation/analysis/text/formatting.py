"""Number formats for reports."""

from tfrobust.core.results import Estimate
from tfrobust.evaluation.catalog import get_metric


def format_decimal(value: float) -> str:
    """Formats `value` with four decimals, or four significant digits above 1, and never rounds it to 0 above 1e-9.

    >>> format_decimal(0.98765), format_decimal(12.345), format_decimal(12345.6), format_decimal(0.000012)
    ('0.9877', '12.35', '12,346', '1.2e-05')
    """
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if 1e-9 < abs(value) < 5e-5:
        return f"{value:.1e}"
    return f"{value:z.4f}" if abs(value) < 1 else f"{value:#.4g}".rstrip(".")


def format_percent(fraction: float) -> str:
    """Formats `fraction` with one decimal, or two near 0% and 100%, and never rounds it up to 100%.

    >>> format_percent(0.8512), format_percent(0.99471), format_percent(0.999999), format_percent(1)
    ('85.1%', '99.47%', '99.99%', '100%')
    """
    if fraction in (0, 1):
        return f"{fraction:z.0%}"
    return f"{fraction:.1%}" if 0.01 <= abs(fraction) <= 0.99 else f"{min(fraction, 0.9999):z.2%}"


def format_metric(value: float, key: str) -> str:
    """Formats `value` as a percentage if the metric `key` is a fraction, and otherwise as a decimal."""
    return format_percent(value) if get_metric(key).is_fraction else format_decimal(value)


def format_change(change: float, key: str) -> str:
    """Formats `change` with its sign, in percentage points if the metric `key` is a fraction.

    >>> format_change(-0.012, "accuracy"), format_change(0.5, "nll")
    ('-1.20 pt', '+0.5000')
    """
    if get_metric(key).is_fraction:
        return f"{100 * change:+z.2f} pt"
    text = format_decimal(change)
    return text if text.startswith("-") else f"+{text}"


def format_interval(estimate: Estimate, key: str | None = None) -> str:
    """Formats the confidence interval of `estimate` in the unit of the metric `key`, or as decimals without one."""
    bounds = (estimate.low, estimate.high)
    return " to ".join(format_metric(bound, key) if key else format_decimal(bound) for bound in bounds)


def format_count(count: int, noun: str) -> str:
    """Formats `count` with the singular or plural of `noun`.

    >>> format_count(1, "image"), format_count(2000, "image")
    ('1 image', '2,000 images')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
