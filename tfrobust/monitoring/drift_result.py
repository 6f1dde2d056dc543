"""`DriftResult`, the outcome of one drift test."""

import dataclasses
from typing import Self

from tfrobust.stats.drift import DriftTest


@dataclasses.dataclass(frozen=True)
class HistogramBin:
    """A class or score range, with its fraction of the reference images (`before`) and of the new inputs (`now`)."""

    name: str
    before: float
    now: float


@dataclasses.dataclass(frozen=True)
class DriftResult:
    """The result of one drift test.

    Attributes:
        distance: Distance between the reference and the new distribution, from 0 to 1. For "class_frequency", the
            largest factor by which a class's frequency is shown to have changed, which is at least 1.
        limit: The largest `distance` that raises no alarm.
        shifted: Whether `distance` exceeds `limit`.
        change: A sentence on the largest difference.
        shares: The histogram of both distributions.
        caveat: A sentence on a change that the test has too few images to detect, if there is one.
    """

    distance: float
    limit: float
    shifted: bool
    change: str
    shares: list[HistogramBin]
    caveat: str | None = None

    @classmethod
    def from_test(cls, test: DriftTest, change: str, bins: list[HistogramBin], caveat: str | None = None) -> Self:
        """Returns the result of `test`, with its description."""
        return cls(test.distance, test.limit, test.shifted, change, bins, caveat)
