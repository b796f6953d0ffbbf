"""The table that ends a run, and that `harness show` prints."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.formats import Block, Grid, Listing, at_most, byte_size, number, print_blocks, shorten
from harness.analysis.naming import Names, as_text, differences, shorten_setting
from harness.analysis.pooling import SPEED_COLUMNS, Pool, listed, pool_rows
from harness.analysis.quality import BROKEN, DEGRADED, MEANINGS, NOT_SCORED

HEADLINE_COLUMNS = ("tokens_per_s", "latency_s", "ttft_ms", "tpot_ms", "peak_memory_bytes", "kl", "fidelity")
_MOST_LINES = 20
_RECORD_COLUMNS = (
    *("cell_id", "label", "status", "error_kind", "error", "model", "revision", "weights", "backend", "quant"),
    *("dtype", "compute_dtype", "device", "device_name", "ranks", "parallel", "threads", "batch_size"),
    *("prompt_tokens", "new_tokens", "rounds", *SPEED_COLUMNS, "weight_bytes", "peak_memory_bytes"),
    *("fidelity", "kl", "kl_max", "top1_agreement", "perplexity"),
)


def print_summary(rows: pd.DataFrame) -> None:
    if rows.empty:
        return
    pools = pool_rows(rows)  # in the first round's order, which is the one that the user typed
    print_blocks(summary_blocks(pools, Names(pools)))


def summary_blocks(pools: Sequence[Pool], names: Names, columns: Sequence[str] = ()) -> list[Block]:
    return [
        names.shared(),
        summary_grid(pools, names, columns),
        Listing("Notes", notes(pools, names)),
        Listing("Generated text", _samples(pools, names)),
        Listing("Not measured, or failed", at_most(failures(pools, names), _MOST_LINES)),
        Listing("Warnings", at_most(warnings(pools, names), _MOST_LINES)),
    ]


def summary_grid(pools: Sequence[Pool], names: Names, columns: Sequence[str] = ()) -> Grid:
    any_failed = not all(pool.ok for pool in pools)
    any_repeated = any(len(pool.rows) > 1 for pool in pools)
    return [
        {
            **{key: shorten_setting(value) for key, value in names.cells(pool).items()},
            "status": pool.latest["status"] if any_failed else "",
            "tokens/s": with_spread(pool, "tokens_per_s"),
            "latency s": number(pool.value("latency_s")),
            "TTFT ms": with_spread(pool, "ttft_ms"),
            "TPOT ms": with_spread(pool, "tpot_ms"),
            "peak memory": byte_size(pool.value("peak_memory_bytes")),
            "kl": number(pool.value("kl")),
            "fidelity": pool.fidelity if pool.ok or pool.fidelity != NOT_SCORED else "",
            "rounds": str(len(pool.rows)) if any_repeated else "",
            **{column: _cell(pool.value(column)) for column in columns},
        }
        for pool in pools
    ]


def summary_record(pool: Pool, names: Names, columns: Sequence[str] = ()) -> dict[str, Any]:
    """One pool for programs to read, under the table's own column names."""
    record = {column: _plain_value(pool.value(column)) for column in (*_RECORD_COLUMNS, *columns)}
    others = {key: pool.config.get(key, text or None) for key, text in names.cells(pool).items() if key not in record}
    return record | others | {"tokens_per_s_spread": pool.spread("tokens_per_s"), "warnings": pool.warnings}


def with_spread(pool: Pool, column: str) -> str:
    spread = pool.spread(column)
    return number(pool.value(column)) + ("" if spread is None else f" ±{spread:.1%}")


def notes(pools: Sequence[Pool], names: Names) -> list[str]:
    """What a reader needs in order not to misread the table."""
    measured = [pool for pool in pools if pool.ok]
    counts = {len(pool.rows) > 1 for pool in measured}
    bases = {True: "between rounds", False: "between the samples of one round"}
    lines = [f"Medians ± standard deviation {' or '.join(bases[many] for many in sorted(counts))}."] if counts else []
    words = {pool.fidelity for pool in pools}
    lines += [f"{word}: {MEANINGS[word]}." for word in (DEGRADED, BROKEN) if word in words]
    if any(pool.latest["parallel"] == "replica" for pool in measured):
        lines.append("replica: each rank generates its own batch, and tokens/s counts them all.")
    if names.environments:
        described = [f"environment {tag}: {text}" for text, tag in names.environments.items()]
        return lines + at_most(described, _MOST_LINES)
    environments = list({pool.latest["environment"]: pool.environment for pool in measured}.values())
    for key, values in differences(environments).items():
        if key.partition(".")[0] in ("versions", "hosts", "driver") and len(set(values) - {"none"}) > 1:
            lines.append(f"These rows differ in {key}: {', '.join(at_most(values, 5))}.")
    return lines


def failures(pools: Sequence[Pool], names: Names) -> list[str]:
    lines = []
    for pool in pools:
        if not pool.ok:
            row = pool.latest
            kind = f" ({row['error_kind']})" if row["error_kind"] not in (None, row["status"]) else ""
            cause = shorten(" ".join((row["error"] or "no cause was recorded").split()), 400)
            log = f" Log: {Path(row['table'] or pool.config.get('output') or '') / row['log']}" if row["log"] else ""
            lines.append(f"{names.name(pool)}: {row['status']}{kind}: {cause}{log}")
    return lines


def warnings(pools: Sequence[Pool], names: Names) -> list[str]:
    affected = defaultdict(list)
    for pool in pools:
        for warning in pool.warnings:
            affected[warning].append(pool)
    return [
        warning if len(some) == len(pools) else f"{'; '.join(at_most([names.name(p) for p in some], 3))}: {warning}"
        for warning, some in affected.items()
    ]


def _samples(pools: Sequence[Pool], names: Names) -> list[str]:
    """The first prompt, and each different way in which it was continued."""
    with_text = [pool for pool in pools if listed(pool.latest["outputs"]) and listed(pool.latest["prompts"])]
    if not with_text:
        return []
    prompt = with_text[0].latest["prompts"][0] or ""
    writers = defaultdict(list)
    for pool in with_text:
        if (pool.latest["prompts"][0] or "") == prompt:
            writers[shorten(pool.latest["outputs"][0] or "", 110)].append(pool)
    lines = []
    for text, some in writers.items():
        others = f" and {len(some) - 1:,} more" if len(some) > 1 else ""
        lines.append(f'{"output" if len(some) == len(pools) else names.name(some[0]) + others}: "{text}"')
    return [f'prompt: "{shorten(prompt[::-1], 110)[::-1]}"', *at_most(lines, 6)]


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, float) else shorten(as_text(_plain_value(value)), 80)


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain_value(item) for item in value.tolist()]
    return value.isoformat() if isinstance(value, pd.Timestamp) else value
