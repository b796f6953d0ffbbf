"""`harness doctor`: which backends and devices work here, and how to get the rest."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness.config import Cell, Model
from harness.errors import BadInput
from harness.worker.job import Job, Step

if TYPE_CHECKING:
    from harness.planning.plan import Planned

_TINY = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256}


def main(argv: list[str]) -> int:
    argparse.ArgumentParser("harness doctor", description="Say which backends and devices work here.").parse_args(argv)
    from harness.analysis.formats import Listing, byte_size, number, print_blocks
    from harness.supervising.ranks import runner_refusal
    from harness.supervising.sweep import lone_worker

    plans = _tiny_plans()
    with lone_worker({plan.python for plan in plans}) as ask:
        devices = ask("devices", Job([Step("devices", Cell())], sys.executable))[0]
        backend_grid = [_try_backend(ask, plan, devices) for plan in plans]
        # Bandwidth comes last, when no interpreter is still importing.
        device_grid = [
            {
                "device": name,
                "name": found["environment"]["gpu" if name == "cuda" else "cpu"],
                "count": str(found["count"]) if name == "cuda" else f"{found['environment']['cores']} cores",
                "memory": byte_size(found["memory_bytes"]),
                "dtype=auto": "bfloat16" if found["bfloat16"] else "float32",
                "read GB/s": number(ask(name, Job([Step("bandwidth", Cell(device=name))], sys.executable))[0]),
            }
            for name, found in devices.items()
        ]

    versions = devices["cpu"]["environment"]["versions"]
    advice = [" ".join(refusal.split()) for refusal in [runner_refusal()] if refusal]
    if "cuda" not in devices:
        advice.append(
            "No GPU: " + ("check `nvidia-smi`." if "cuda" in versions else "this build of torch has no CUDA.")
        )
    if not shutil.which(os.environ.get("CXX", "c++")):
        advice.append("No C++ compiler: install g++ for compiled CPU backends and DeepSpeed's fast all-reduce.")
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    print_blocks([device_grid, backend_grid, listed, Listing("To get the rest", advice)])
    return 0


def _try_backend(ask: Callable[[str, Job], list[Any]], plan: Planned, devices: dict[str, Any]) -> dict[str, str]:
    """Load a tiny model in a worker, on the device and in the dtype that a run would choose."""
    from harness.planning.plan import place

    place(plan, devices, None)
    problem = plan.refusal
    if not problem:
        try:
            ask(f"backend={plan.backend.name}", Job([Step("load", plan.cell)], plan.python))
        except BadInput as error:
            problem = str(error)
    return {"backend": plan.backend.name, "device": plan.cell.device, "state": " ".join((problem or "loads").split())}


def _tiny_plans() -> list[Planned]:
    from harness.backends.base import build_backend
    from harness.planning.compose import Composer
    from harness.planning.plan import Planned, choose_python

    cells = Composer().expand(["backend=glob(*)", "ranks=1"], multirun=True)
    tiny = Model("tiny", weights="random", shape=_TINY)
    return [Planned(replace(cell, model=tiny), build_backend(cell.backend), *choose_python(cell)) for cell in cells]
