"""A comparison in words, and as a regression gate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from harness.analysis import intervals, summary
from harness.analysis.formats import Block, Listing, at_most, counted, number, shorten
from harness.analysis.naming import shorten_setting
from harness.analysis.quality import BEST_FIRST, NOT_SCORED

if TYPE_CHECKING:
    from harness.analysis.comparison import Comparison

# kl may grow by this factor and then this amount before the gate trips. Low-bit kernels wander by 0.006 unchanged.
KL_GROWTH, KL_NOISE = 1.25, 0.01
_MOST_LINES = 20


def comparison_blocks(comparison: Comparison) -> list[Block]:
    names, metric = comparison.names, comparison.metric
    grid = []
    for pair, record in zip(comparison.pairs, comparison.records, strict=True):
        before, after = names.cells(pair.before), names.cells(pair.after)
        cells = {key: _change(*map(shorten_setting, (before[key], after[key]))) for key in after}
        memory = [record[f"peak_memory_bytes_{side}"] for side in ("before", "after")]
        agreed = record["tokens_before_difference"]
        grid.append(
            {
                **cells,
                metric: f"{number(record['before'])} → {number(record['after'])}" if record["speedup"] else "",
                "speed-up": f"{record['speedup']:.3f}x" if record["speedup"] else "",
                "interval": f"{_bound(record['low'])} to {_bound(record['high'])}" if record["high"] else "",
                "verdict": record["verdict"],
                "rounds": _change(str(record["rounds_before"]), str(record["rounds_after"])),
                "peak memory": f"{memory[1] / memory[0] - 1:+z.0%}" if all(memory) else "",
                "kl": _change(number(record["kl_before"]), number(record["kl_after"])),
                "fidelity": _change(record["fidelity_before"], record["fidelity_after"]),
                "output": record["output"] + ("" if agreed is None else f" at token {agreed + 1}"),
            }
        )
    compared = list(dict.fromkeys(pool for pair in comparison.pairing.pairs for pool in pair))
    return [
        names.shared(),
        grid,
        *caveats(comparison),
        Listing("Warnings", at_most(summary.warnings(compared, names), 10)),
    ]


def caveats(comparison: Comparison) -> list[Listing]:
    return [
        Listing("Notes", notes(comparison)),
        Listing("What else differs", at_most(_changes(comparison), _MOST_LINES)),
        Listing("No partner", at_most(left_out(comparison), _MOST_LINES)),
    ]


def notes(comparison: Comparison) -> list[str]:
    records, lines = comparison.records, []
    if comparison.tested:
        together = f", adjusted to hold for all {comparison.tested:,} pairs at once" if comparison.tested > 1 else ""
        lines.append(
            f"Above 1x is faster. Intervals are {intervals.CONFIDENCE:.0%}{together}. "
            f"`same` means within {comparison.tolerance * 100:g}%."
        )
    if absent := sum(record["speedup"] is None for record in records):
        lines.append(f"{comparison.metric} was not measured for {counted(absent, 'pair')}.")
    if single := sum(record["speedup"] is not None and record["low"] is None for record in records):
        lines.append(f"One round gives no interval ({counted(single, 'pair')}). Measure with measure.rounds=5.")
    needed = [r["rounds_needed"] for r in records if r["verdict"] == intervals.INCONCLUSIVE and r["low"] is not None]
    if known := [rounds for rounds in needed if rounds]:
        lines.append(f"About measure.rounds={max(known)} should settle {counted(len(known), 'inconclusive pair')}.")
    if None in needed:
        lines.append(
            f"Too noisy to settle in {intervals.MOST_ROUNDS:,} rounds: use a quieter machine or a wider --tolerance."
        )
    if any(not pair.interleaved for pair in comparison.pairs):
        lines.append(
            "Where the two sides come from separate runs, drift between the runs cannot be told from a change. "
            "To interleave them, sweep both in one run, as in: harness -m python=old/bin/python,new/bin/python "
            "measure.rounds=5, and compare with --baseline python=old/bin/python."
        )
    if any(pair.is_one_measurement for pair in comparison.pairs):
        lines.append("Some pairs have the very same rows on both sides, which shows nothing.")
    return lines


def left_out(comparison: Comparison) -> list[str]:
    pairing, names = comparison.pairing, comparison.names
    return [
        *summary.failures(pairing.newly_failing, names),
        *(f"{names.name(pool)}: {_missing(comparison)}" for pool in pairing.missing),
        *(f"{names.name(pool)}: {reason}" for pool, reason in pairing.unpaired),
        *(f"{names.name(pool)}: another measurement of this cell was a closer match" for pool in pairing.passed_over),
    ]


def check_gates(comparison: Comparison, gates: Collection[str]) -> tuple[list[str], list[str]]:
    """Why the gate trips, and what keeps it from knowing. It passes only if both are empty."""
    pairing, names = comparison.pairing, comparison.names
    tripped = [f"{names.name(pool)}: newly {pool.latest['status']}" for pool in pairing.newly_failing]
    tripped += [f"{names.name(pool)}: {_missing(comparison)}" for pool in pairing.missing]
    # Between two tables, a cell that only AFTER has is just new.
    unknown = [f"{names.name(pool)}: {reason}" for pool, reason in pairing.unpaired if pairing.keys]
    for pair, record in zip(comparison.pairs, comparison.records, strict=True):
        if pair.is_one_measurement:
            unknown.append(f"{record['cell']}: both sides are the same rows")
        for gate in gates:
            fault, doubt = _GATES[gate](record, comparison.tolerance)
            tripped += [f"{record['cell']}: {fault}"] if fault else []
            unknown += [f"{record['cell']}: {doubt}"] if doubt else []
    return tripped, unknown


def _speed_gate(record: dict[str, Any], tolerance: float) -> tuple[str, str]:
    if record["verdict"] == intervals.SLOWER:
        return f"slower, at {record['speedup']:.3f}x", ""
    if record["speedup"] is None:
        return "", f"{record['metric']} was not measured"
    if intervals.rules_out_slowdown(record["low"], tolerance):
        return "", ""
    rounds = record["rounds_needed"] or (5 if record["low"] is None else None)
    remedy = f"measure.rounds={rounds} or a wider --tolerance" if rounds else "a wider --tolerance"
    return "", f"too few rounds to rule out a slowdown of {tolerance * 100:g}%; use {remedy}"


def _output_gate(record: dict[str, Any], tolerance: float) -> tuple[str, str]:
    if record["output"] == "differs":
        return f"its output differs at token {record['tokens_before_difference'] + 1}", ""
    return "", "" if record["output"] == "same" else f"the outputs cannot be compared ({record['output']})"


def _fidelity_gate(record: dict[str, Any], tolerance: float) -> tuple[str, str]:
    before, after = record["fidelity_before"], record["fidelity_after"]
    if NOT_SCORED in (before, after):
        return "", "one side was not scored; measure with fidelity.enabled=true"
    grew = record["kl_after"] > record["kl_before"] * KL_GROWTH + KL_NOISE
    if grew or BEST_FIRST.index(after) > BEST_FIRST.index(before):
        return (
            f"fidelity fell: {_change(before, after)}, kl {number(record['kl_before'])} → {number(record['kl_after'])}",
            "",
        )
    return "", ""


_GATES = {"slower": _speed_gate, "output": _output_gate, "fidelity": _fidelity_gate}


def _missing(comparison: Comparison) -> str:
    return "nothing was measured against this baseline" if comparison.pairing.keys else "missing from AFTER"


def _changes(comparison: Comparison) -> list[str]:
    # One backend's details always differ from another's.
    counts = Counter(
        f"{key}: {shorten(before, 80)} → {shorten(after, 80)}"
        for pair in comparison.pairs
        for key, (before, after) in pair.changes.items()
        if not (key.startswith("backend.") and pair.before.latest["backend"] != pair.after.latest["backend"])
    )
    everywhere = len(comparison.pairs)
    return [line if count == everywhere else f"{line} ({counted(count, 'pair')})" for line, count in counts.items()]


def _change(before: str, after: str) -> str:
    return after if before == after else f"{before or 'none'} → {after or 'none'}"


def _bound(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 1000 else f"{ratio:.0e}"
