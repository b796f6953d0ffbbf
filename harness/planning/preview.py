"""What a sweep will do, said before it does it."""

import re
from dataclasses import asdict
from typing import Any

from harness.config import DTYPE_BYTES, flatten
from harness.planning.plan import Planned
from harness.planning.schedule import Group
from harness.redaction import redact


def cell_names(plans: list[Planned]) -> dict[int, str]:
    """A short name for each plan, by its id: the fewest settings that tell it from the others."""
    flat = [flatten(asdict(plan.lean) | {"workload": asdict(plan.cell.workload)}) for plan in plans]
    every_key = dict.fromkeys(key for one in flat for key in one)
    keys = sorted(every_key, key=lambda key: (not key.endswith(".name"), key.count(".")))
    names = [("",)] * len(plans)
    chosen = []
    for key in keys:
        longer = [(*name, str(one.get(key))) for name, one in zip(names, flat, strict=True)]
        if key == "backend.name" or len(set(longer)) > len(set(names)):
            names = longer  # type: ignore[assignment]
            chosen.append(key)
    return {
        id(plan): " ".join(f"{key.removesuffix('.name')}={redact(str(one.get(key))):.60}" for key in chosen)
        for plan, one in zip(plans, flat, strict=True)
    }


def parallelism(plan: Planned) -> str:
    return "none" if plan.cell.ranks == 1 else "tensor" if plan.backend.tensor_parallel else "replica"


def replica_notes(plans: list[Planned]) -> list[str]:
    replicated = {(plan.backend.name, plan.cell.ranks): None for plan in plans if parallelism(plan) == "replica"}
    return [
        f"backend={name} on {ranks} ranks runs independent replicas, each with the whole model and its own batch"
        for name, ranks in replicated
    ]


def preview(plans: list[Planned], groups: list[Group]) -> list[dict[str, Any]]:
    """One record for each cell. Memory is weights plus cache on one rank, without activations or libraries."""
    names = cell_names(plans)
    rounds: dict[int, int] = {}
    for group in groups:
        for plan in group.plans:
            rounds[id(plan)] = rounds.get(id(plan), 0) + 1
    return [
        {
            "cell_id": plan.cell_id,
            "cell": names[id(plan)],
            "dtype": plan.cell.dtype,
            "device": plan.cell.device,
            "ranks": plan.cell.ranks,
            "parallel": parallelism(plan),
            "rounds_to_run": rounds.get(id(plan), 0),
            "memory_bytes": _memory_bytes(plan),
            "reference_memory_bytes": plan.reference and 4 * plan.reference.geometry.parameters,
            "unsupported": plan.refusal,
        }
        for plan in plans
    ]


def _memory_bytes(plan: Planned) -> int:
    geometry, size = plan.geometry, DTYPE_BYTES[plan.cell.dtype]
    shards = (plan.cell.ranks or 1) if plan.backend.tensor_parallel else 1
    bits = re.search(r"\d+", plan.backend.quant or "")
    linear = geometry.linear_parameters * ((int(bits[0]) + 0.5) / 8 if bits else size)  # scales add about half a bit
    untied = geometry.tied_parameters if bits or shards > 1 else 0  # a head that is changed gets its own weights
    rest = (geometry.parameters - geometry.linear_parameters + untied) * size
    cache = max(
        len(batch.ids) * geometry.cached_values(max(map(len, batch.ids)) + batch.new_tokens)
        for batch in plan.calls.batches
    )
    return round((linear + cache * size) / shards + rest)
