"""Whether a row is the library's own speed: each backend against a bare script, from loading on, in separate processes.

Processes differ by more than 1%, so this finds only large faults. overhead.py times the timing itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from targets import Targets

import harness
from harness.backends.ipex import IPEX

MODEL, NEW_TOKENS, REPEATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 5


def bare(backend, ranks, dtype, batch_size):
    python = IPEX().interpreter() if backend == "ipex" else sys.executable
    runner = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    script = [Path(__file__).with_name("bare_library.py"), MODEL, backend, dtype, batch_size, NEW_TOKENS, REPEATS]
    variables = {"LOCAL_SIZE": str(ranks), "OMP_NUM_THREADS": str(psutil.cpu_count(logical=False) // ranks)}
    before = set(Path("/dev/shm").glob("deepspeed_allreduce_buffer_*"))
    command = [python, *runner, *map(str, script)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    for left in set(Path("/dev/shm").glob("deepspeed_allreduce_buffer_*")) - before:
        left.unlink()
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[") and ":" not in line))


def reported(backend, ranks, dtype, batch_size):
    cell = [f"model={MODEL}", f"backend={backend}", f"ranks={ranks}", f"dtype={dtype}", "device=cpu"]
    work = [f"workload.batch_size={batch_size}", f"workload.new_tokens={NEW_TOKENS}", f"measure.repeats={REPEATS}"]
    with tempfile.TemporaryDirectory() as table:
        row = harness.run(*cell, *work, "fidelity.enabled=false", f"output={table}").iloc[0]
    return min(row["ttfts_ms"]) / 1000, min(row["latencies_s"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cells = ["hf", "hf-int8", "hf-nf4", "deepspeed:2", "bigdl", "ipex"]
    parser.add_argument("cells", nargs="*", default=cells, metavar="BACKEND[:RANKS]")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    arguments = parser.parse_args()
    targets = Targets()
    for cell in arguments.cells:
        backend, _, ranks = cell.partition(":")
        settings = (backend, int(ranks or 1), arguments.dtype, arguments.batch_size)
        theirs, ours = np.min([[bare(*settings), reported(*settings)] for _ in range(arguments.turns)], 0)
        for name, mine, other in zip(("first token", "latency"), ours, theirs, strict=True):
            gap = max(mine / other, other / mine)
            targets.at_most(f"{cell}, {name}: {mine:.3f} s reported, {other:.3f} s bare, apart by", gap, 1.25, "x")
    targets.exit()
