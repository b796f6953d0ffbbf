"""From what each rank reports to one row."""

import json
from dataclasses import asdict
from datetime import datetime
from statistics import mean, median
from typing import Any

from harness.planning.plan import Planned
from harness.planning.preview import parallelism
from harness.planning.schedule import reference_name
from harness.redaction import redact
from harness.samples import Sample, across_ranks, drift, summarize

Row = dict[str, Any]
Report = dict[str, Any]  # one rank's result of `harness.worker.actions.measure`

_MOSTLY = 0.995  # less than this is too little to show as a percentage


def planned_row(plan: Planned) -> Row:
    """What is known before the cell runs, and all that a failed row has."""
    cell, calls, environment = plan.cell, plan.calls, plan.machine["environment"]
    return {
        "cell_id": plan.cell_id,
        "label": cell.label,
        "status": "ok",
        "warnings": [],
        "model": cell.model.name,
        "revision": plan.revision,
        "weights": cell.model.weights,
        "parameters": plan.geometry.parameters,
        "backend": plan.backend.name,
        "quant": plan.backend.quant,
        "dtype": cell.dtype,
        "device": cell.device,
        "device_name": environment["gpu"] if cell.device == "cuda" else environment["cpu"],
        "ranks": cell.ranks,
        "parallel": parallelism(plan),
        "threads": cell.threads,
        "batch_size": max(len(batch.ids) for batch in calls.batches),
        "prompt_tokens": round(mean(calls.lengths)),
        "new_tokens": max(batch.new_tokens for batch in calls.batches),
        "reference": reference_name(plan),
        "config": asdict(cell),
        "environment": environment | plan.setup,
    }


def measured_columns(plan: Planned, reports: list[Report]) -> Row:
    first, facts = reports[0], [report["facts"] for report in reports]
    by_rank = [[[Sample(**sample) for sample in one] for one in report["passes"]] for report in reports]
    replicas = parallelism(plan) == "replica"
    passes = [
        [across_ranks(list(call), replicas) for call in zip(*same_pass, strict=True)]
        for same_pass in zip(*by_rank, strict=True)
    ]
    energies, peaks = ([report[key] for report in reports] for key in ("energy_j", "peak_memory_bytes"))
    tokens = sum(sample.new_tokens for one in passes for sample in one)
    row = {
        "started_at": datetime.fromisoformat(first["started_at"]),
        "quant": facts[0]["quant"],
        "compute_dtype": facts[0]["compute_dtype"],
        "threads": first["threads"],
        "sharded_fraction": min(one["sharded_fraction"] for one in facts),
        "quantized_fraction": min(one["quantized_fraction"] for one in facts),
        "placement": first["placement"] and json.dumps(first["placement"]),
        **summarize(passes),
        "bandwidth_gb_s": _bandwidth_gb_s(plan, facts, passes),
        "load_s": max(report["load_s"] for report in reports),
        "warmup_s": max(report["warmup_s"] for report in reports),
        "rank_latencies_s": [[sample.latency_s for one in rank for sample in one] for rank in by_rank],
        "weight_bytes": max(one["weight_bytes"] for one in facts),
        "peak_memory_bytes": None if None in peaks else max(peaks),
        "energy_j_per_token": None if None in energies else sum(energies) / tokens,
        "prompts": plan.calls.texts,
        "prompt_lengths": plan.calls.lengths,
        "outputs": first["outputs"],
        "output_ids": first["output_ids"],
        "environment": _environment(reports) | plan.setup,
    }
    return row | {"warnings": _doubts(plan, reports, passes, row)}


def stored_form(row: Row) -> Row:
    """The row with no secret in it, and its nested settings as JSON."""
    texts = ("label", "error", "warnings", "model", "prompts", "outputs", "config", "environment", "command")
    clean = row | {key: redact(row.get(key)) for key in texts}
    return clean | {key: json.dumps(clean[key], ensure_ascii=False) for key in ("config", "environment")}


def _environment(reports: list[Report]) -> dict[str, Any]:
    first = reports[0]["environment"]
    environment = first | {
        "hosts": list(dict.fromkeys(_host(report) for report in reports)),
        "threads": reports[0]["threads"],
        "binding": [report["cores"] for report in reports],
        "backend": reports[0]["facts"]["details"],
    }
    unlike = {
        _host(report): differing
        for report in reports
        if (
            differing := {
                k: v for k, v in report["environment"].items() if k in ("versions", "cpu", "gpu") and v != first[k]
            }
        )
    }
    return environment | ({"unlike_hosts": unlike} if unlike else {})


def _host(report: Report) -> str:
    return report["environment"]["hosts"][0]


def _bandwidth_gb_s(plan: Planned, facts: list[dict[str, Any]], passes: list[list[Sample]]) -> float | None:
    """The bytes that all ranks must read in the decode steps, over those steps' time."""
    geometry, weights = plan.geometry, sum(one["step_bytes"] for one in facts)
    copies = len(facts) if parallelism(plan) == "replica" else 1
    total = 0.0
    for batch, sample in zip(plan.calls.batches, passes[0], strict=True):
        steps = len(sample.token_times_s) - 1
        cached = sum(geometry.cached_values(len(ids) + (steps + 1) / 2) for ids in batch.ids)
        total += steps * (weights + copies * cached * facts[0]["cache_itemsize"])
    if not total or not geometry.plain:
        return None
    return total / median(sum(sample.decode_s for sample in one) for one in passes) / 1e9


def competing_cores(local: list[Report]) -> float | None:
    """What other processes used of one machine, if it is much of the whole or of the cores that our ranks had."""
    longest = max(local, key=lambda report: report["wall_s"])
    busy_s, own_s = dict(enumerate(longest["busy_s"])), sum(report["own_cpu_s"] for report in local)
    for cpus in ({cpu for report in local for cpu in report["cores"] or busy_s}, busy_s.keys()):
        others = (sum(busy_s.get(cpu, 0) for cpu in cpus) - own_s) / longest["wall_s"]
        if longest["wall_s"] > 0.3 and others > max(0.25, 0.1 * len(cpus)):  # the kernel counts in ticks of 10 ms
            return others
    return None


def _doubts(plan: Planned, reports: list[Report], passes: list[list[Sample]], row: Row) -> list[str]:
    doubts = list(dict.fromkeys(text for report in reports for text in report["facts"]["warnings"]))
    if change := drift(passes):
        doubts.append(f"samples were still drifting ({change:+.0%} from the first to the last): raise measure.warmup")
    for host in dict.fromkeys(map(_host, reports)):
        local = [report for report in reports if _host(report) == host]
        if others := competing_cores(local):
            doubts.append(f"the machine was busy: other processes used {others:.1f} cores during the samples")
        if local[0]["oversubscribed"]:
            doubts.append(f"more ranks or threads than cores: {len(local)} × {local[0]['threads']} had to share")
    if any(report["gpu_is_shared"] for report in reports):
        doubts.append("the GPU was busy: another process was using it")
    if len({report["output_digest"] for report in reports}) > 1:
        doubts.append("the ranks disagree on the tokens; the outputs are rank 0's")
    if "unlike_hosts" in row["environment"]:
        doubts.append("the machines differ in hardware or library versions")
    if parallelism(plan) == "tensor" and row["sharded_fraction"] < _MOSTLY:
        doubts.append(
            f"{1 - row['sharded_fraction']:.0%} of the linear weights are not sharded, so every rank has them"
        )
    if row["quant"] and row["quantized_fraction"] < _MOSTLY:
        doubts.append(f"{1 - row['quantized_fraction']:.0%} of the linear weights are not quantised")
    if plan.geometry.quantization == "fp8" and plan.cell.model.weights == "pretrained":
        doubts.append(f"the FP8 checkpoint was dequantised to {plan.cell.dtype} as it was loaded")
    if plan.reference and plan.reference.geometry.quantization:
        doubts.append("the reference is quantised too, so kl leaves out that loss: set fidelity.reference")
    if any(len(batch.ids) < plan.cell.workload.batch_size for batch in plan.calls.batches):
        doubts.append("some batches are smaller than batch_size, because the prompts do not fill them")
    return doubts
