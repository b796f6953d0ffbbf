"""Confidence intervals for a ratio, from one value a round."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtrit  # Student's t quantile. scipy.stats wraps it, and takes a second to import.

CONFIDENCE = 0.95
MOST_ROUNDS = 1000

FASTER, SLOWER, SAME, INCONCLUSIVE = "faster", "slower", "same", "inconclusive"


@dataclass(frozen=True)
class Estimate:
    """The mean difference of two sets of logarithms, with its standard error if there were two rounds or more."""

    difference: float
    rounds: int
    error: float | None = None
    freedom: float = 0.0

    def interval(self, comparisons: int) -> tuple[float, float] | None:
        """Bounds on the ratio. Bonferroni's correction makes those of all the comparisons hold together."""
        if self.error is None:
            return None
        margin = min(_critical(self.freedom, comparisons) * self.error, 100.0)
        return math.exp(self.difference - margin), math.exp(self.difference + margin)

    def rounds_to_settle(self, comparisons: int, tolerance: float) -> int | None:
        """About how many rounds would give a verdict, if the difference and the noise stayed as they are."""
        if self.error is None:
            return None
        # A verdict comes once the interval leaves out 1, or fits within the tolerance.
        wanted = max(abs(self.difference), math.log1p(tolerance) - abs(self.difference))
        counts = range(self.rounds + 1, MOST_ROUNDS + 1)
        deviation = self.error * math.sqrt(self.rounds)
        index = bisect_left(counts, True, key=lambda n: _critical(n - 1, comparisons) * deviation / n**0.5 < wanted)
        return counts[index] if index < len(counts) else None


def paired(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """For logarithms from the same rounds, so that drift which both saw cancels."""
    differences = [second - first for first, second in zip(before, after, strict=True)]
    if len(differences) < 2:
        return Estimate(fmean(differences), len(differences))
    return Estimate(fmean(differences), len(differences), math.sqrt(_mean_variance(differences)), len(differences) - 1)


def welch(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """For logarithms from separate runs."""
    difference, rounds = fmean(after) - fmean(before), min(len(before), len(after))
    if rounds < 2:
        return Estimate(difference, rounds)
    first, second = _mean_variance(before), _mean_variance(after)
    weights = first**2 / (len(before) - 1) + second**2 / (len(after) - 1)
    freedom = (first + second) ** 2 / weights if weights else rounds - 1
    return Estimate(difference, rounds, math.sqrt(first + second), freedom)


def verdict(interval: tuple[float, float] | None, tolerance: float) -> str:
    if interval is None:
        return INCONCLUSIVE
    low, high = interval
    if rules_out_slowdown(low, tolerance) and high <= 1 + tolerance:
        return SAME
    return FASTER if low > 1 else SLOWER if high < 1 else INCONCLUSIVE


def rules_out_slowdown(low: float | None, tolerance: float) -> bool:
    return low is not None and low >= 1 / (1 + tolerance)


def _critical(freedom: float, comparisons: int) -> float:
    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / max(comparisons, 1)))


def _mean_variance(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) ** 2 / (len(values) - 1) / len(values)
