"""One eight-cell sweep by the harness, by a bare script and, if given its Python, by optimum-benchmark."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from targets import HARNESS, Targets, wall_s

MODEL = "EleutherAI/pythia-70m"

# One process and one import for both dtypes, where the harness gives each dtype its own.
BARE = f"""
import time, torch
from transformers import AutoModelForCausalLM
for dtype in (torch.float32, torch.bfloat16):
    model = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=dtype).eval()
    for batch in (1, 4):
        for length in (16, 128):
            ids, times = torch.randint(10, 30000, (batch, length)), []
            for _ in range(2 + 5):
                start = time.perf_counter()
                model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, min_new_tokens=16)
                times.append(time.perf_counter() - start)
            print(dtype, batch, length, sorted(times[2:])[2])
"""

OURS = [f"model={MODEL}", "device=cpu", "dtype=float32,bfloat16", "workload.batch_size=1,4"]
OURS += ["workload.prompt_tokens=16,128", "workload.new_tokens=16", "fidelity.enabled=false"]

PEER = f"""
defaults: [benchmark, {{scenario: inference}}, {{launcher: process}}, {{backend: pytorch}}, _self_]
name: sweep
backend: {{device: cpu, model: {MODEL}, task: text-generation}}
scenario:
  latency: true
  warmup_runs: 2
  iterations: 5
  duration: 0
  input_shapes: {{batch_size: 1, sequence_length: 16}}
  generate_kwargs: {{max_new_tokens: 16, min_new_tokens: 16}}
"""
PEER_SWEEP = ["backend.torch_dtype=float32,bfloat16", "scenario.input_shapes.batch_size=1,4"]
PEER_SWEEP += ["scenario.input_shapes.sequence_length=16,128", "hydra.job.chdir=true"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="an optimum-benchmark 0.6.0 command, which needs transformers 4.57")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        commands = {"bare": [sys.executable, "-c", BARE], "harness": [*HARNESS, "-m", *OURS]}
        times = {name: [] for name in commands}
        for turn in range(arguments.turns):
            for name in sorted(commands, reverse=bool(turn % 2)):
                times[name].append(wall_s(*commands[name], cwd=folder))
        print({name: [round(seconds, 1) for seconds in found] for name, found in times.items()})
        bare, ours = (statistics.median(times[name]) for name in commands)
        targets.at_most("harness ÷ bare script", ours / bare, 1.15, "x")
        if arguments.peer:
            (Path(folder) / "sweep.yaml").write_text(PEER)
            peer = wall_s(
                arguments.peer, "--config-dir", folder, "--config-name", "sweep", "-m", *PEER_SWEEP, cwd=folder
            )
            assert len(list(Path(folder).rglob("benchmark_report.json"))) == 8, "the peer did not run every cell"
            print(f"optimum-benchmark: {peer:.1f} s")
            targets.at_least("optimum-benchmark ÷ harness", peer / ours, 3.5, "x")
    targets.exit()
