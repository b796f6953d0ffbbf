"""Is B really faster than A, and what else changed?"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from statistics import fmean
from typing import Any, TypeAlias

import pandas as pd

from harness.analysis import intervals
from harness.analysis.loading import TablePath, last_run, load, select
from harness.analysis.naming import Names, as_text, differences
from harness.analysis.pairing import Pairing, pair_tables, pair_with_baseline
from harness.analysis.pooling import Pool, listed
from harness.analysis.verdicts import left_out, notes
from harness.errors import BadInput, require_choice

METRICS = ("tokens_per_s", "latency_s", "ttft_ms", "tpot_ms")
_METRIC_ALIASES = {"throughput": "tokens_per_s", "latency": "latency_s", "ttft": "ttft_ms", "tpot": "tpot_ms"}
_SAME_MEASUREMENT = ["run_id", "cell_id", "round", "label", "started_at", "status", *METRICS]

Source: TypeAlias = TablePath | pd.DataFrame
Baseline = str | Sequence[str] | Mapping[str, Any]


class Pair:
    """Two pools, and the evidence on one metric. The unit is the round: samples of one process are not independent."""

    def __init__(self, before: Pool, after: Pool, metric: str) -> None:
        self.before, self.after = before, after
        first, second = _logs_by_round(before, metric), _logs_by_round(after, metric)
        shared = [key for key in first if key in second]
        self.interleaved = len(shared) >= 2 or (len(shared) == len(first) == len(second) == 1)
        self.logs = [[side[key] for key in (shared if self.interleaved else side)] for side in (first, second)]
        self.estimate: intervals.Estimate | None = None
        if first and second:
            method = intervals.paired if self.interleaved else intervals.welch
            # A speed-up is above 1 for every metric.
            self.estimate = method(*self.logs) if metric == "tokens_per_s" else method(*reversed(self.logs))

    @property
    def is_one_measurement(self) -> bool:
        """Whether both sides are the very same rows, as in a table and its copy."""
        times = [[row["started_at"] for row in pool.rows] for pool in (self.before, self.after)]
        return self.interleaved and self.logs[0] == self.logs[1] and times[0] == times[1]

    @cached_property
    def changes(self) -> dict[str, list[str]]:
        """What differs besides the settings: the weights and the environment."""
        return differences([{"revision": p.latest["revision"], **p.environment} for p in (self.before, self.after)])

    def output_change(self) -> tuple[str, int | None]:
        """same, differs, or why that cannot be told, with the number of tokens before the first that differs."""
        first, second = self.before.latest, self.after.latest
        if first["output_ids"] is None or second["output_ids"] is None:
            return "unknown", None
        # A larger batch, or more replicas, begins with the same prompts.
        prompts = list(zip(listed(first["prompts"]), listed(second["prompts"]), strict=False))
        if first["model"] != second["model"] or any(mine != theirs for mine, theirs in prompts):
            return "other input", None
        if not prompts and first["prompt_tokens"] != second["prompt_tokens"]:
            return "other input", None
        keys = [pool.config.get("workload.new_tokens") for pool in (self.before, self.after)]
        align: Any = zip_longest if keys[0] == keys[1] else zip
        parted = [
            next((index for index, (a, b) in enumerate(align(listed(mine), listed(theirs))) if a != b), None)
            for mine, theirs in zip(first["output_ids"], second["output_ids"], strict=False)
            if mine is None or theirs is None or mine.tobytes() != theirs.tobytes()
        ]
        agreed = min((index for index in parted if index is not None), default=None)
        return ("same" if agreed is None else "differs"), agreed


@dataclass
class Comparison:
    pairing: Pairing
    metric: str = "tokens_per_s"
    tolerance: float = 0.03

    @cached_property
    def names(self) -> Names:
        return Names(self.pairing.pools, self.pairing.keys)

    @cached_property
    def pairs(self) -> list[Pair]:
        ordered = sorted(self.pairing.pairs, key=lambda pair: self.names.order(pair[1]))
        return [Pair(before, after, self.metric) for before, after in ordered]

    @cached_property
    def tested(self) -> int:
        """How many pairs have an interval."""
        return sum(pair.estimate is not None and pair.estimate.error is not None for pair in self.pairs)

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return [self._record(pair) for pair in self.pairs]

    def _record(self, pair: Pair) -> dict[str, Any]:
        before, after, estimate = pair.before, pair.after, pair.estimate
        interval = estimate.interval(self.tested) if estimate else None
        verdict = intervals.verdict(interval, self.tolerance)
        unsettled = estimate if verdict == intervals.INCONCLUSIVE else None
        output, agreed = pair.output_change()
        settings = {key: after.value(key) for key in self.names.varying if key != "environment"}
        return {
            "cell": self.names.name(after),
            "baseline": self.names.name(before),
            "cell_id": after.latest["cell_id"],
            "baseline_cell_id": before.latest["cell_id"],
            **{column: after.latest[column] for column in ("model", "backend")},
            **settings,
            "metric": self.metric,
            "before": math.exp(fmean(pair.logs[0])) if pair.logs[0] else None,
            "after": math.exp(fmean(pair.logs[1])) if pair.logs[1] else None,
            "speedup": math.exp(estimate.difference) if estimate else None,
            "low": interval[0] if interval else None,
            "high": interval[1] if interval else None,
            "verdict": verdict,
            "method": "paired" if pair.interleaved else "welch",
            "rounds_before": len(pair.logs[0]),
            "rounds_after": len(pair.logs[1]),
            "rounds_needed": unsettled.rounds_to_settle(self.tested, self.tolerance) if unsettled else None,
            **{
                f"{column}_{side}": pool.value(column)
                for column in ("peak_memory_bytes", "kl", "fidelity")
                for side, pool in (("before", before), ("after", after))
            },
            "output": output,
            "tokens_before_difference": agreed,
            "differences": pair.changes,
        }


def compare(
    before: Source,
    after: Source | None = None,
    *,
    baseline: Baseline | None = None,
    metric: str = "tokens_per_s",
    tolerance: float = 0.03,
    where: str | None = None,
    last: bool = False,
) -> pd.DataFrame:
    """One row for each pair of cells, with `speedup`, its interval from `low` to `high`, and a `verdict`.

    Give two tables, or one table and a baseline such as "backend=hf". A table is a folder, or rows from `load`.
    The result's `attrs` hold the `notes` and the cells with `no_partner`.
    """
    comparison = build_comparison(before, after, baseline, metric, tolerance, where, last)
    result = pd.DataFrame(
        comparison.records, columns=None if comparison.records else ["speedup", "low", "high", "verdict"]
    )
    result.attrs = {"notes": notes(comparison), "no_partner": left_out(comparison)}
    return result


def build_comparison(
    before: Source,
    after: Source | None,
    baseline: Baseline | None,
    metric: str,
    tolerance: float,
    where: str | None,
    last: bool,
) -> Comparison:
    metric = _METRIC_ALIASES.get(metric.lower(), metric)
    require_choice("metric", metric, METRICS)
    if not 0 <= tolerance < 1:
        raise BadInput(f"The tolerance is {tolerance:g}.\nGive a fraction from 0 to 1, such as 0.03 for 3%.")
    if (after is None) == (not baseline):
        raise BadInput("Compare either two tables, or one table with a baseline such as --baseline backend=hf.")
    rows = _rows(before, where, last)
    if after is None:
        if isinstance(baseline, Mapping):
            baseline = [f"{key}={as_text(value)}" for key, value in baseline.items()]
        pairing = pair_with_baseline(rows, [baseline] if isinstance(baseline, str) else list(baseline or ()))
    else:
        pairing = pair_tables(*_without_copies(rows, _rows(after, where, last)))
    if not pairing.pairs and not pairing.newly_failing:
        raise BadInput(
            "No cell was measured in both tables, so there are no pairs.\n"
            "To compare different settings, run them into one table and name one with --baseline, as in backend=hf."
        )
    return Comparison(pairing, metric, tolerance)


def _rows(source: Source, where: str | None, last: bool) -> pd.DataFrame:
    if not isinstance(source, pd.DataFrame):
        return load(source, where=where, last=last, without=("token_gaps_ms", "rank_latencies_s", "outputs"))
    if source.empty or not {*_SAME_MEASUREMENT, "config", "environment", "revision"} <= set(source):
        raise BadInput("The DataFrame must hold rows from harness.load or harness.run, with all their columns.")
    return select(last_run(source) if last else source, where)


def _without_copies(before: pd.DataFrame, after: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table that began as a copy of the other would pair its old rows with themselves, and hide its new ones."""
    both = pd.concat([side[_SAME_MEASUREMENT] for side in (before, after)], ignore_index=True)
    copied_after = both.duplicated().to_numpy()[len(before) :]
    copied_before = both.duplicated(keep="last").to_numpy()[: len(before)]

    def own_rows(rows: pd.DataFrame, copied: Any) -> pd.DataFrame:
        return rows[~(copied & rows["cell_id"].isin(rows["cell_id"][~copied]))]

    own_after = own_rows(after, copied_after)
    return (own_rows(before, copied_before) if len(own_after) == len(after) else before), own_after


def _logs_by_round(pool: Pool, metric: str) -> dict[tuple[str, int], float]:
    logs = defaultdict(list)
    for row in pool.rows:
        if row[metric] is not None and 0 < row[metric] < math.inf:
            logs[row["run_id"], row["round"]].append(math.log(row[metric]))
    return {key: fmean(values) for key, values in logs.items()}
