import numpy as np
import pytest
from pytest import approx
from scipy import stats

from harness.analysis import intervals

TRIALS = 2000


def test_intervals_equal_those_of_scipys_tests():
    random = np.random.default_rng(0)
    before, after, longer = random.normal(0, 0.02, 5), random.normal(0.1, 0.05, 5), random.normal(0.1, 0.05, 9)
    expected = stats.ttest_rel(after, before).confidence_interval(1 - 0.05 / 3)
    assert intervals.paired(before, after).interval(3) == approx(np.exp(expected))
    expected = stats.ttest_ind(longer, before, equal_var=False).confidence_interval(0.95)
    assert intervals.welch(before, longer).interval(1) == approx(np.exp(expected))


def round_medians(random, rounds, noise=0.02):
    """Logarithms of each process's median: its own offset, and five samples of which a tenth are far too slow."""
    samples = random.normal(0, 0.01, (rounds, 5)) + (random.random((rounds, 5)) < 0.1) * random.exponential(
        0.5, (rounds, 5)
    )
    return random.normal(0, noise, rounds) + np.median(samples, axis=1)


def coverage(estimates, truth=1.0, comparisons=1):
    return np.array([low <= truth <= high for low, high in (each.interval(comparisons) for each in estimates)])


@pytest.mark.parametrize("rounds", [2, 5, 12])
def test_paired_intervals_cover_despite_drift_and_outliers(rounds):
    random, estimates = np.random.default_rng(rounds), []
    for _ in range(TRIALS):
        # The machine's speed wanders, and each round measures the two cells in a new order.
        drift = random.permuted(np.cumsum(random.normal(0.01, 0.02, 2 * rounds)).reshape(rounds, 2), axis=1)
        before, after = (drift[:, side] + round_medians(random, rounds) for side in (0, 1))
        estimates.append(intervals.paired(before, after + np.log(1.2)))
    assert 0.935 <= coverage(estimates, 1.2).mean() <= 0.975


def test_welch_intervals_cover_with_unequal_noise_and_rounds():
    random = np.random.default_rng(1)
    estimates = [intervals.welch(round_medians(random, 4, 0.06), round_medians(random, 9, 0.01)) for _ in range(TRIALS)]
    assert 0.935 <= coverage(estimates).mean() <= 0.975


def test_twenty_intervals_cover_together():
    random = np.random.default_rng(2)
    estimates = [intervals.paired(*random.normal(0, 0.03, (2, 5))) for _ in range(20 * 600)]
    assert coverage(estimates, comparisons=20).reshape(-1, 20).all(axis=1).mean() >= 0.93
    assert coverage(estimates).reshape(-1, 20).all(axis=1).mean() < 0.5


def test_five_rounds_find_a_tenth_more_time_when_rounds_vary_by_two_percent():
    random = np.random.default_rng(3)
    estimates = [intervals.paired(*random.normal([[0], [-np.log(1.1)]], 0.02, (2, 5))) for _ in range(TRIALS)]
    assert np.mean([intervals.verdict(each.interval(1), 0.03) == "slower" for each in estimates]) >= 0.9


@pytest.mark.parametrize(
    ("interval", "word"),
    [
        ((1.01, 1.2), "faster"),
        ((0.8, 0.99), "slower"),
        ((0.98, 1.02), "same"),
        ((1.005, 1.02), "same"),
        ((0.99, 1.04), "inconclusive"),
        (None, "inconclusive"),
    ],
)
def test_verdicts(interval, word):
    assert intervals.verdict(interval, 0.03) == word


@pytest.mark.parametrize("difference", [0.0, 0.015, -0.06])
def test_the_suggested_rounds_are_the_fewest_that_settle_it(difference):
    def verdict_at(rounds):
        return intervals.verdict(
            intervals.Estimate(difference, rounds, 0.08 / rounds**0.5, rounds - 1).interval(2), 0.03
        )

    needed = intervals.Estimate(difference, 3, 0.08 / 3**0.5, 2).rounds_to_settle(2, 0.03)
    assert verdict_at(needed) != "inconclusive"
    assert verdict_at(needed - 1) == "inconclusive"
