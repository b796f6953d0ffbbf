"""`harness doctor`: which backends and devices work here, and how to get the rest."""

import argparse
import os
import shutil
import sys
from dataclasses import replace
from typing import Any

from harness.config import Cell, Model
from harness.errors import BadInput, Unsupported
from harness.worker.job import Job, Step

_TINY = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256}


def main(argv: list[str]) -> int:
    argparse.ArgumentParser("harness doctor", description="Say which backends and devices work here.").parse_args(argv)
    from harness.analysis.formats import Listing, byte_size, number, print_blocks
    from harness.supervising.ranks import runner_refusal
    from harness.supervising.sweep import lone_worker

    with lone_worker() as ask:
        devices = ask(Job([Step("devices", Cell())], sys.executable))[0]
        device_grid = [
            {
                "device": name,
                "name": found["environment"]["gpu" if name == "cuda" else "cpu"],
                "count": str(found["count"]) if name == "cuda" else f"{found['environment']['cores']} cores",
                "memory": byte_size(found["memory_bytes"]),
                "dtype=auto": "bfloat16" if found["bfloat16"] else "float32",
                "read GB/s": number(ask(Job([Step("bandwidth", Cell(device=name))], sys.executable))[0]),
            }
            for name, found in devices.items()
        ]
        backend_grid = _try_backends(ask, devices)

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


def _try_backends(ask: Any, devices: dict[str, Any]) -> list[dict[str, str]]:
    """Load a tiny model with each backend, in a worker, on the device that it would choose."""
    from harness.backends.base import build_backend
    from harness.planning.compose import Composer
    from harness.planning.plan import choose_python

    grid = []
    for cell in Composer().expand(["backend=glob(*)"], multirun=True):
        backend = build_backend(cell.backend)
        device = next((name for name in backend.devices if name in devices), "cpu")
        dtype = "bfloat16" if devices[device]["bfloat16"] else "float32"
        cell = replace(cell, model=Model("tiny", weights="random", shape=_TINY), device=device, dtype=dtype, ranks=1)
        python, problem = choose_python(cell)
        try:
            if problem:
                raise Unsupported(problem)
            ask(Job([Step("load", cell)], python))
        except BadInput as error:
            problem = " ".join(str(error).split())
        grid.append({"backend": backend.name, "device": device, "state": problem or "loads"})
    return grid
