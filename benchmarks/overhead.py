"""What measuring costs: the reported latency against a bare generate loop, and the supervisors' CPU time."""

import argparse
import math
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from scipy import stats
from targets import HARNESS, Targets
from transformers import AutoModelForCausalLM

from harness.backends.hf import HF
from harness.config import Cell
from harness.worker.job import Batch
from harness.worker.timing import make_request, timed
from harness.worker.world import World


def latency_ratios(name, pairs, new_tokens):
    """The worker's own timing code against a stopwatch around `generate`, on one model, taking turns to go first."""
    world = World(torch.device("cpu"), Path())
    engine = HF().prepare(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), Cell(), world)
    request = make_request(Batch([list(range(100, 132))], new_tokens), world.device)

    def bare():
        start = time.perf_counter()
        engine.model.generate(request.input_ids, attention_mask=request.attention_mask, max_new_tokens=new_tokens)
        return time.perf_counter() - start

    def reported():
        return timed(engine, request, world, seed=0)[0].latency_s

    ratios = []
    for pair in range(-2, pairs):
        times = {side: side() for side in ((bare, reported) if pair % 2 else (reported, bare))}
        ratios.append(times[reported] / times[bare])
    return np.array(ratios[2:])


def supervisor_share(name, seconds=8):
    """Cores used by the command, the runner, the supervisors and the fork servers, while two ranks take samples."""
    with tempfile.TemporaryDirectory() as table:
        options = [f"model={name}", "backend=deepspeed", "ranks=2", "device=cpu", "fidelity.enabled=false"]
        command = [*HARNESS, *options, "measure.repeats=100000", f"output={table}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            try:
                next(line for line in run.stderr if line.rstrip().endswith("timing"))
                family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
                # A worker is a fork of its server, and so has its parent's command line.
                watchers = [process for process in family if process.cmdline() != process.parent().cmdline()]
                assert len(family) - len(watchers) == 2
                before = sum(map(_cpu_s, watchers))
                time.sleep(seconds)
                return (sum(map(_cpu_s, watchers)) - before) / seconds
            finally:
                run.terminate()


def _cpu_s(process):
    """From the scheduler's nanosecond count, since clock ticks are too coarse for so little."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--pairs", type=int, default=120)
    parser.add_argument("--new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    targets = Targets()
    logs = np.log(latency_ratios(arguments.model, arguments.pairs, arguments.new_tokens))
    interval = stats.quantile_test(logs).confidence_interval()
    print(f"reported ÷ bare, 95% interval of the median: {math.exp(interval.low):.4f} to {math.exp(interval.high):.4f}")
    targets.at_most("median difference from a bare loop", 100 * abs(math.expm1(np.median(logs))), 1, "%")
    targets.at_most("supervisors, of one core", 100 * supervisor_share(arguments.model), 1, "%")
    targets.exit()
