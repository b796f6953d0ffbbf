"""What a run prints when it ends."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.analysis.formats import Block
    from harness.supervising.sweep import Outcome


def present(outcome: Outcome) -> None:
    from harness.analysis.formats import Listing, print_blocks
    from harness.analysis.summary import print_summary

    records = outcome.rows.astype(object).where(outcome.rows.notna(), None).to_dict("records")
    if outcome.table is None:
        print_blocks(_plan_blocks(records))
    elif records:
        print_summary(outcome.rows)
        table = outcome.table.relative_to(Path.cwd()) if outcome.table.is_relative_to(Path.cwd()) else outcome.table
        profiles = [block for row in records if row["profile"] for block in _profile_blocks(row, table)]
        captures = [f"{table / row['capture']} ({_identify(row)})" for row in records if row["capture"]]
        print()
        print_blocks([*profiles, Listing("Captures", captures), f"Table: {table}"])


def _identify(row: dict[Any, Any]) -> str:
    return f"backend={row['backend']} dtype={row['dtype']} ranks={row['ranks']} cell {row['cell_id']}"


def _plan_blocks(records: list[dict[Any, Any]]) -> list[Block]:
    from harness.analysis.formats import Listing, byte_size, counted

    grid = [
        {
            **{key: str(record[key]) for key in ("cell", "dtype", "device", "ranks", "parallel", "cell_id")},
            "rounds to run": str(record["rounds_to_run"]),
            "memory per rank": byte_size(record["memory_bytes"]),
            "reference": byte_size(record["reference_memory_bytes"]),
        }
        for record in records
    ]
    refusals = [f"{one['cell']}: {' '.join(one['unsupported'].split())}" for one in records if one["unsupported"]]
    rows = sum(record["rounds_to_run"] for record in records)
    return [
        grid,
        Listing("Unsupported", refusals),
        f"{counted(len(records), 'cell')}, {counted(rows, 'row')} to measure. Memory is weights and cache alone.",
    ]


def _profile_blocks(row: dict[Any, Any], table: Path) -> list[Block]:
    from harness.analysis.formats import number

    summary = json.loads((table / row["profile"] / "summary.json").read_text())
    title = f"Profile of {_identify(row)}, with traces in {table / row['profile']}."
    if row["bandwidth_gb_s"]:
        # Each rank measured its own share, while the others measured theirs.
        reached, limit = row["bandwidth_gb_s"], summary["machine_gb_s"] * row["ranks"]
        title += f" Decoding reads {number(reached)} GB/s, {reached / limit:.0%} of the measured {number(limit)}."
    headings = {"prefill": "prefill operator", "decode": f"decode operator ({summary['decode_steps']} steps)"}
    grids = [
        [{heading: one["name"][:80], "ms": number(one["ms"]), "calls": str(one["calls"])} for one in summary[phase]]
        for phase, heading in headings.items()
    ]
    return [title, *grids]
