"""Made-up rows with known figures, in the form that a run writes them."""

import json
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.config import WORK_KEYS, Cell, digest
from harness.schema import SCHEMA, SCHEMA_VERSION

_CLOCK = count()
_DEFAULTS = json.dumps(asdict(Cell(dtype="float32", device="cpu", ranks=1)))


def make_row(latency=1.0, *, backend="hf", run="run-a", round=1, settings=None, torch="2.13.0", cpu="EPYC", **columns):
    """A measured row. `settings` are dotted config keys, and `columns` replace the row's own."""
    config = json.loads(_DEFAULTS)
    config["model"]["name"] = "org/model"
    config["backend"] = {"_target_": f"backends.{backend}", "name": backend, "quant": None, f"{backend}_option": 1}
    for key, value in (settings or {}).items():
        *path, last = key.split(".")
        section = config
        for part in path:
            section = section[part]
        section[last] = value
    workload = config["workload"]
    batch, new = workload["batch_size"], workload["new_tokens"]
    ttft_ms, tpot_ms = latency * 200, latency * 800 / max(new - 1, 1)
    return {
        "schema_version": SCHEMA_VERSION,
        "run_id": run,
        "cell_id": digest([config[key] for key in WORK_KEYS]),
        "round": round,
        "label": config["label"],
        "started_at": datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_CLOCK)),
        "status": "ok",
        "warnings": [],
        "model": config["model"]["name"],
        "revision": "a" * 40,
        "weights": "pretrained",
        "backend": backend,
        "quant": config["backend"]["quant"],
        **dict.fromkeys(("dtype", "compute_dtype"), config["dtype"]),
        "device": "cpu",
        "device_name": cpu,
        "ranks": config["ranks"],
        "parallel": "none" if config["ranks"] == 1 else "tensor",
        "threads": 2,
        **{key: workload[key] for key in ("batch_size", "prompt_tokens", "new_tokens")},
        "latency_s": latency,
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms if new > 1 else None,
        "tokens_per_s": batch * new / latency,
        "latencies_s": [latency * factor for factor in (0.98, 0.99, 1, 1.01, 1.02)],
        "ttfts_ms": [ttft_ms] * 5,
        "token_gaps_ms": [tpot_ms * (0.9 + step % 11 / 50) for step in range(5 * (new - 1))],
        "weight_bytes": 500_000_000,
        "peak_memory_bytes": 900_000_000,
        "kl": 0.001,
        "kl_max": 0.02,
        "prompts": [f"Prompt number {index}" for index in range(batch)],
        "outputs": [" and what followed it"] * batch,
        "output_ids": [list(range(new))] * batch,
        "config": json.dumps(config),
        "environment": json.dumps({"versions": {"torch": torch}, "cpu": cpu, "backend": {"kind": backend}}),
        **columns,
    }


def failed_row(**options):
    row = make_row(**options)
    known = ("schema_version", "run_id", "cell_id", "round", "label", "started_at", "model", "backend", "config")
    failure = {"status": "failed", "error_kind": "oom", "error": "Rank 0 ran out of memory.", "log": "_logs/x.log"}
    return {key: row[key] for key in known} | failure | {"environment": "{}"}


def rounds(latencies, **options):
    return [make_row(latency, round=number, **options) for number, latency in enumerate(latencies, 1)]


def write_table(folder: Path, rows) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(rows), 200):
        part = pa.Table.from_pylist(rows[start : start + 200], SCHEMA)
        pq.write_table(part, folder / f"rows-{len(list(folder.iterdir())):04}.parquet")
    return str(folder)


def sweep(cells: int, round_count: int, random):
    """A sweep over backends, batch sizes, ranks and prompt lengths, with 2% noise."""
    backends = {
        "hf": (1.6, 1e-9),
        "deepspeed": (1.4, 0.001),
        "bigdl": (0.9, 0.5),
        "ipex": (0.5, 0.002),
        "fused": (0.3, 0.12),
    }
    rows = []
    for index in range(cells):
        backend, (latency, kl) = list(backends.items())[index % 5]
        batch, ranks = 2 ** (index // 5 % 4), 1 + index // 20 % 2
        settings = {"workload.batch_size": batch, "ranks": ranks, "workload.prompt_tokens": 32 * (1 + index // 40)}
        latency *= (1 + batch / 5) * (1 + index // 40 / 10) / ranks**0.5
        latencies = [latency * random.lognormvariate(0, 0.02) for _ in range(round_count)]
        rows += rounds(latencies, backend=backend, settings=settings, kl=kl)
    return rows
