"""Gathering the rows that measure the same thing."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean, median
from typing import Any

import pandas as pd
import pyarrow as pa

from harness.analysis.quality import fidelity_word
from harness.config import flatten
from harness.errors import BadInput
from harness.schema import SCHEMA

POOL_COLUMNS = ("cell_id", "label", "revision", "environment", "status")
SPEED_COLUMNS = (
    "tokens_per_s",
    "latency_s",
    "ttft_ms",
    "tpot_ms",
    "itl_p99_ms",
    "prefill_tokens_per_s",
    "decode_tokens_per_s",
    "bandwidth_gb_s",
    "load_s",
    "warmup_s",
    "energy_j_per_token",
)
_FIDELITY_COLUMNS = ("kl", "top1_agreement", "perplexity", "reference_perplexity", "reference")

Row = dict[str, Any]


@lru_cache(maxsize=2**15)
def parse_settings(text: str | None) -> dict[str, Any]:
    """A row's `config` or `environment` by dotted keys. The result is shared, so do not change it."""
    try:
        return flatten(json.loads(text or "{}"))
    except (ValueError, AttributeError, RecursionError):
        raise BadInput(f"A row's config or environment is not a JSON object: {text!r:.60}") from None


def setting_of(row: Row, key: str) -> Any:
    config = parse_settings(row["config"])
    return config[key] if key in config else row.get(key)


@dataclass(eq=False)
class Pool:
    """The rounds of one cell with one label, set of weights, environment and status, oldest first."""

    rows: list[Row]

    @cached_property
    def latest(self) -> Row:
        return self.rows[-1]

    @cached_property
    def ok(self) -> bool:
        return self.latest["status"] == "ok"

    @cached_property
    def config(self) -> dict[str, Any]:
        return parse_settings(self.latest["config"])

    @cached_property
    def environment(self) -> dict[str, Any]:
        return parse_settings(self.latest["environment"])

    @cached_property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for row in self.rows for warning in listed(row["warnings"])))

    @cached_property
    def fidelity(self) -> str:
        return fidelity_word(self.value("kl"), self.value("kl_max"))

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row[column] is not None]

    def value(self, column: str) -> Any:
        """Speed is the median of the rounds, fidelity and memory are the worst round's, and the rest is the latest."""
        if column == "fidelity":
            return self.fidelity
        if column == "rounds":
            return len(self.rows)
        if column in _FIDELITY_COLUMNS:
            return max(self.rows, key=lambda row: -math.inf if row["kl"] is None else row["kl"])[column]
        if column in ("kl_max", "peak_memory_bytes"):
            return max(self.values(column), default=None)
        if column in SPEED_COLUMNS:
            values = self.values(column)
            return median(values) if values else None
        return self.latest[column] if column in self.latest else self.config.get(column)

    def spread(self, column: str) -> float | None:
        """Standard deviation ÷ mean, between rounds or, with one round, between its samples."""
        values = self.values(column)
        if len(values) == 1:
            values = _samples(next(row for row in self.rows if row[column] is not None), column)
        if len(values) < 2 or not (mean := fmean(values)):
            return None
        return math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1) / mean


def pool_rows(rows: pd.DataFrame, apart_by: Sequence[str] = ()) -> list[Pool]:
    """Pools in the order in which they were first measured. `apart_by` names more columns or keys that must agree."""
    groups = defaultdict(list)
    for row in _records(rows.sort_values("started_at", kind="stable")):
        key = (*(row[column] for column in POOL_COLUMNS), *(repr(setting_of(row, name)) for name in apart_by))
        groups[key].append(row)
    return [Pool(group) for group in groups.values()]


def listed(value: Iterable[Any] | None) -> list[Any]:
    """A list column's cell, which pandas gives as an array or None."""
    return [] if value is None else list(value)


def _records(rows: pd.DataFrame) -> list[Row]:
    """Rows with None for an unknown, and whole numbers where pandas had made floats of them."""
    counts = {field.name: "Int64" for field in SCHEMA if field.type == pa.int64() and field.name in rows}
    typed = rows.astype(counts)
    columns = [typed[name].to_numpy(dtype=object, na_value=None) for name in typed]
    names, blank = list(typed), dict.fromkeys([*SCHEMA.names, "table"])
    return [blank | dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _samples(row: Row, column: str) -> list[float]:
    """Numbers in proportion to a column's value in each pass over the prompts."""
    passes = parse_settings(row["config"]).get("measure.repeats")
    latencies, ttfts = (_by_pass(listed(row[name]), passes) for name in ("latencies_s", "ttfts_ms"))
    if column == "tpot_ms":
        return [latency * 1000 - ttft for latency, ttft in zip(latencies, ttfts, strict=False)]
    if column == "tokens_per_s":
        return [1 / latency for latency in latencies if latency]
    return {"latency_s": latencies, "ttft_ms": ttfts}.get(column, [])


def _by_pass(times: list[float], passes: int | None) -> list[float]:
    """A prompt file's batches differ in their work, which is not noise."""
    batches = max(len(times) // (passes or len(times) or 1), 1)
    return [sum(times[start : start + batches]) for start in range(0, len(times), batches)]
