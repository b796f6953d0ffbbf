"""Which cells run, in what order, and which of them share a worker."""

import json
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.config import Cell, digest
from harness.planning.plan import Planned, sharing_key
from harness.planning.validation import parse_part
from harness.redaction import redact

RowKey = tuple[str, str, int]  # run id, cell id and round
# They steer the sweep, and change nothing in a row.
_STEERING = ("output", "resume", "dry_run", "part", "timeout_s")
_RESUME_COLUMNS = [
    "run_id",
    "cell_id",
    "round",
    "status",
    "error_kind",
    "config",
    "revision",
    "environment",
    "reference",
    "kl",
]
_MACHINE = ("versions", "platform", "cpu", "cores", "usable_cores", "local_ranks", "gpu", "driver")
_SET_BY_WORKERS = ("OMP_NUM_THREADS", "NCCL_SOCKET_IFNAME")


@dataclass
class Group:
    """Cells that one worker measures on one load."""

    round: int
    plans: list[Planned]


def take_part(cells: list[Cell], part: str | None) -> list[Cell]:
    """Parts are even, and keep cells that can share a load together. They depend on the config alone."""
    if part is None:
        return cells
    index, count = parse_part(part)
    sharing: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        sharing.setdefault(sharing_key(cell), {})[digest(cell)] = cell
    ordered = [cell for group in sharing.values() for cell in group.values()]
    return ordered[len(ordered) * (index - 1) // count : len(ordered) * index // count]


def schedule(plans: list[Planned], done: set[tuple[int, int]]) -> list[Group]:
    """Round 1 runs as typed, and each later round in its own seeded order. `done` holds (id(plan), round)."""
    keys = {id(plan): id(plan) if plan.backend.compiled else sharing_key(plan.cell) for plan in plans}
    groups: list[Group] = []
    for number in range(1, max(plan.cell.measure.rounds for plan in plans) + 1):
        due = [plan for plan in plans if number <= (1 if plan.refusal else plan.cell.measure.rounds)]
        if number > 1:
            random.Random(f"{plans[0].cell.seed} {number}").shuffle(due)
        sharing: dict[Any, Group] = {}
        for plan in due:
            if (id(plan), number) not in done:
                sharing.setdefault(keys[id(plan)], Group(number, [])).plans.append(plan)
        groups += sharing.values()
    return groups


def already_measured(plans: list[Planned], table: Path) -> dict[tuple[int, int], RowKey]:
    """The stored row for each (id(plan), round) that has one with the same config, weights and environment."""
    import pyarrow.compute as pc

    from harness.table import read_table, table_files

    if not table_files(table):
        return {}
    wanted = {
        _identity(
            p.cell_id, redact(asdict(p.cell)), p.revision, p.machine["environment"] | p.setup, reference_name(p)
        ): p
        for p in plans
    }
    found = {}
    rows = read_table(table, _RESUME_COLUMNS, pc.field("cell_id").isin([plan.cell_id for plan in plans]))
    for row in rows.to_pylist():
        config, environment = json.loads(row["config"]), json.loads(row["environment"])
        plan = wanted.get(_identity(row["cell_id"], config, row["revision"], environment, row["reference"]))
        # A crash may not happen again, and what was unsupported may have been set up since.
        settled = row["error_kind"] in (None, "fidelity") or (row["status"] == "unsupported" and plan and plan.refusal)
        unscored = row["status"] == "ok" and row["reference"] and row["kl"] is None
        if plan and settled and not unscored and row["round"] <= plan.cell.measure.rounds:
            found[id(plan), row["round"]] = (row["run_id"], row["cell_id"], row["round"])
    return found


def reference_name(plan: Planned) -> str | None:
    if plan.reference is None:
        return None
    model, revision = plan.reference.cell.model, plan.reference.revision
    weights = ", random weights" if model.weights == "random" else ""
    return redact(f"{model.name}{f'@{revision[:12]}' if revision else ''} (transformers, float32{weights})")


def _identity(
    cell_id: str, config: dict[str, Any], revision: str | None, environment: dict[str, Any], *more: Any
) -> str:
    settings = {key: value for key, value in config.items() if key not in _STEERING}
    settings["measure"] = {**settings["measure"], "rounds": None}  # asking for more rounds adds to those there are
    # Not the host's name: a job that resumes on another node of the same kind should carry on.
    machine = [environment.get(key) for key in _MACHINE]
    variables = {key: value for key, value in environment["variables"].items() if key not in _SET_BY_WORKERS}
    return digest(cell_id, settings, revision, machine, redact(variables), *more)
