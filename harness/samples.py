"""From samples to a row's speed columns. Pure arithmetic."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import mean, median, quantiles
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One generate call. Times run from its start, and counts are of real tokens in all its sequences."""

    latency_s: float
    token_times_s: list[float]
    sequences: int
    prompt_tokens: int
    new_tokens: int

    @property
    def ttft_s(self) -> float:
        return self.token_times_s[0]

    @property
    def decode_s(self) -> float:
        return self.latency_s - self.ttft_s


def across_ranks(samples: list[Sample], replicas: bool) -> Sample:
    """One call as all ranks saw it. The slowest sets the time; shards make one batch, and replicas one each."""
    counted = samples if replicas else samples[:1]
    steps = max(len(sample.token_times_s) for sample in samples)
    return Sample(
        latency_s=max(sample.latency_s for sample in samples),
        # A replica that stopped early keeps its last time.
        token_times_s=[max(s.token_times_s[min(i, len(s.token_times_s) - 1)] for s in samples) for i in range(steps)],
        sequences=sum(sample.sequences for sample in counted),
        prompt_tokens=sum(sample.prompt_tokens for sample in counted),
        new_tokens=sum(sample.new_tokens for sample in counted),
    )


def summarize(passes: list[list[Sample]]) -> dict[str, Any]:
    """The speed columns. A pass is one call for each batch of the workload, and rates are those of the median pass."""
    samples = [sample for one_pass in passes for sample in one_pass]
    gaps = [1e3 * (later - earlier) for sample in samples for earlier, later in pairwise(sample.token_times_s)]
    tpots = [1e3 * s.decode_s / (len(s.token_times_s) - 1) for s in samples if len(s.token_times_s) > 1]

    def rate(tokens: Any, seconds: Any) -> float:
        return mean(sum(map(tokens, one)) for one in passes) / median(sum(map(seconds, one)) for one in passes)

    return {
        "latency_s": median(sample.latency_s for sample in samples),
        "ttft_ms": 1e3 * median(sample.ttft_s for sample in samples),
        "tpot_ms": median(tpots) if tpots else None,
        "itl_p99_ms": quantiles(gaps, n=100, method="inclusive")[-1] if len(gaps) > 1 else max(gaps, default=None),
        "tokens_per_s": rate(lambda s: s.new_tokens, lambda s: s.latency_s),
        "prefill_tokens_per_s": rate(lambda s: s.prompt_tokens, lambda s: s.ttft_s),
        "decode_tokens_per_s": rate(lambda s: s.new_tokens - s.sequences, lambda s: s.decode_s) if gaps else None,
        "latencies_s": [sample.latency_s for sample in samples],
        "ttfts_ms": [1e3 * sample.ttft_s for sample in samples],
        "token_gaps_ms": gaps,
    }


def drift(passes: list[list[Sample]]) -> float | None:
    """How far the later passes moved from the earlier ones, if it is over 10% and the two halves do not overlap."""
    times = [sum(sample.latency_s for sample in one_pass) for one_pass in passes]
    half = len(times) // 2
    if half < 2:
        return None
    early, late = times[:half], times[-half:]
    change = median(late) / median(early) - 1
    return change if abs(change) > 0.1 and (max(early) < min(late) or max(late) < min(early)) else None
