import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from harness.samples import Sample, across_ranks, drift, summarize


def sample(ttft, step, steps, sequences=1, prompt=10):
    times = [ttft + step * index for index in range(steps)]
    return Sample(times[-1], times, sequences, sequences * prompt, sequences * steps)


def test_shards_make_one_batch_and_replicas_one_each():
    ranks = [sample(0.1, 0.1, 5, sequences=2), sample(0.2, 0.2, 5, sequences=2)]
    shards, replicas = (summarize([[across_ranks(ranks, replicas)]]) for replicas in (False, True))
    assert shards["latency_s"] == replicas["latency_s"] == approx(1.0)
    assert (shards["tokens_per_s"], replicas["tokens_per_s"]) == approx((10, 20))
    assert shards["token_gaps_ms"] == approx([200] * 4)


def test_one_token_has_no_decode_figures():
    row = summarize([[sample(0.25, 0, 1)]])
    assert (row["tpot_ms"], row["itl_p99_ms"], row["decode_tokens_per_s"]) == (None, None, None)
    assert (row["ttft_ms"], row["tokens_per_s"], row["token_gaps_ms"]) == (250, 4, [])


def test_a_pass_over_several_batches_is_all_its_tokens_over_all_its_time():
    assert summarize([[sample(1, 0, 1, sequences=8), sample(3, 0, 1, sequences=2)]])["tokens_per_s"] == approx(10 / 4)


@pytest.mark.parametrize(("seconds", "expected"), [([2, 2, 1.5, 1, 1], -0.5), ([1, 2, 1, 2, 1], None), ([9, 1], None)])
def test_drift_is_a_trend_and_not_noise(seconds, expected):
    assert drift([[sample(second, 0, 1)] for second in seconds]) == expected


@settings(derandomize=True, deadline=None)
@given(st.floats(1e-3, 10), st.floats(1e-3, 1), st.integers(2, 50), st.integers(1, 9), st.integers(1, 6))
def test_the_columns_agree_with_each_other(ttft, step, steps, sequences, repeats):
    row = summarize([[sample(ttft, step, steps, sequences)]] * repeats)
    assert row["ttft_ms"] + (steps - 1) * row["tpot_ms"] == approx(1e3 * row["latency_s"])
    assert row["decode_tokens_per_s"] == approx(sequences / step)
    assert len(row["token_gaps_ms"]) == repeats * (steps - 1)
