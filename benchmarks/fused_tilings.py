"""Time the fused backend's GPU kernels under many tilings, to check or improve the rules in `gpu/tilings.py`.

    python benchmarks/fused_tilings.py llama:1:int4 gemma:64:fp8 llama:2048:bf16:prefill

Kernels overlap their neighbours, so each tiling is timed within a whole layer, with the best found so far elsewhere.
"""

import multiprocessing
import sys
from contextlib import suppress
from dataclasses import astuple, replace
from functools import lru_cache
from itertools import product
from unittest.mock import patch

import torch
from triton.errors import TritonError

from harness.backends.fused.cache import CacheFormat, PagedCache
from harness.backends.fused.formats import FP8, Matrix, quantize
from harness.backends.fused.gpu import tilings
from harness.backends.fused.gpu.kernels import TritonKernels
from harness.backends.fused.instructions import Attend, Norm, Project, Rows
from harness.backends.fused.projections import Projection

# hidden size, MLP size, key heads, query heads for each, head size
SHAPES = {"llama": (4096, 14336, 8, 4, 128), "gemma": (3072, 24576, 16, 1, 256), "qwen": (1024, 3072, 8, 2, 128)}
CONTEXT, LAYERS_TIMED = 266, 8
DEVICE = torch.device("cuda")


class Layer:
    """One decoder layer with random weights. FP8 comes with the FP8 cache."""

    def __init__(self, work):
        shape, count, quant, *prefill = work.split(":")
        hidden, mlp, heads, group, dim = SHAPES[shape]
        self.count, self.kernels = int(count), TritonKernels(DEVICE)
        self.rules = {}

        def project(name, source, outputs, gate=None):
            weight = torch.randn(outputs * (2 if gate else 1), source.shape[1], device=DEVICE) / 100
            matrix = Matrix(weight.bfloat16()) if quant == "bf16" else quantize(weight, quant)
            norm = Norm(torch.ones(hidden, device=DEVICE), 1e-6) if source is state else None
            target = buffer(outputs) if norm else state
            shift = torch.zeros(source.shape[1], device=DEVICE) if quant == "fp8" else None
            return Project(name, Projection(matrix, input_shift=shift), source, target, norm, gate, accumulate=not norm)

        def buffer(width):
            return torch.randn(self.count, width, device=DEVICE).bfloat16()

        sequences, length = (1, self.count) if prefill else (self.count, CONTEXT)
        form = CacheFormat(1, heads, dim, 64, FP8 if quant == "fp8" else torch.bfloat16)
        pages = PagedCache(form, sequences * form.pages_for(length), sequences, length, DEVICE)
        pages.assign([length] * sequences)
        pages.pool.copy_(torch.randn(pages.pool.shape, device=DEVICE))
        each = self.count // sequences
        positions = torch.arange(length - each, length, device=DEVICE).repeat(sequences).int()
        self.rows = Rows(positions, torch.arange(sequences + 1, device=DEVICE).int() * each, each)
        state, rotary = buffer(hidden), torch.rand(length, 2, dim, device=DEVICE)
        qkv = project("qkv_proj", state, heads * (group + 2) * dim)
        attend = Attend(qkv.target, buffer(heads * group * dim), pages, 0, 0.1, rotary=rotary)
        gate_up = project("gate_up_proj", state, mlp, "silu")
        out, down = project("o_proj", attend.target, hidden), project("down_proj", gate_up.target, hidden)
        self.steps = {step.name: step for step in (qkv, attend, out, gate_up, down)}
        for name in self.steps:
            self.run(name)

    def run(self, name, tiling=None):
        """With no tiling, it notes the one that the rules give."""
        rule_name = "tile_attention" if name == "attention" else "tile_product"
        rule = getattr(tilings, rule_name)
        with patch.object(tilings, rule_name, lambda *sizes: tiling or self.rules.setdefault(name, rule(*sizes))):
            self.kernels.build([self.steps[name]])(self.count, self.rows)

    def microseconds(self, chosen):
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for name, tiling in chosen.items():
                self.run(name, tiling)
            graph.capture_begin()
            for name, tiling in [*chosen.items()] * LAYERS_TIMED:
                self.run(name, tiling)
            graph.capture_end()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
            for mark in marks:
                graph.replay()
                mark.record()
        torch.cuda.synchronize()
        return sorted(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))[3] * 1e3 / LAYERS_TIMED

    def candidates(self, name):
        rule = self.rules[name]
        if name == "attention":
            splits = {1, rule.splits} if self.rows.longest == 1 else {1}
            return vary(rule, block=(32, 64), splits=splits, warps=(2, 4, 8), stages=(2, 3, 5))
        layer = self.steps[name].projection
        if self.count > 128:
            return vary(rule, rows=(128, 256), outputs=(128, 256), stages=(3, 4))
        found = []
        if self.count == 1:
            found = vary(tilings.ProductTiling(1, 8), outputs=(4, 8, 16), warps=(1, 2, 4), prefetch=(0, 2048))
        if self.count > 1 or layer.quant in (None, "fp8"):
            depth = 256 if layer.quant == "fp8" else 128
            base = tilings.ProductTiling(max(16, self.count), 64, depth, prefetch=512)
            for outputs, waves in product((32, 64) if self.count <= 16 else (64, 128), (1, 2)):
                splits = max(1, waves * self.kernels.gpu.processors * outputs // layer.outputs)
                found += vary(replace(base, outputs=outputs, splits=splits), depth=(depth // 2, depth), stages=(3, 5))
        return list(dict.fromkeys(found))

    def refinements(self, name, best):
        if name == "attention" or self.count > 128:
            return []
        return vary(best, prefetch=(0, 1024, 8192), early=(False, True))


def vary(tiling, **choices):
    return [replace(tiling, **dict(zip(choices, values, strict=True))) for values in product(*choices.values())]


@lru_cache(maxsize=1)
def layer_for(work):
    return Layer(work)


def compile_tiling(job):
    """Some tilings do not fit the GPU, or do not compile. They are left out."""
    with suppress(TritonError, RuntimeError):
        layer_for(job[0]).run(*job[1:])


def search(pool, best, propose):
    jobs = [(work, name, tiling) for work in best for name in best[work] for tiling in propose(work, name)]
    pool.map(compile_tiling, jobs, chunksize=4)
    for work, chosen in best.items():
        layer = layer_for(work)
        print(f"{work}: {layer.microseconds(chosen):.1f} µs a layer")
        for name in chosen:
            times = {}
            for tiling in [chosen[name], *propose(work, name)]:
                with suppress(TritonError, RuntimeError):
                    times[tiling] = layer.microseconds(chosen | {name: tiling})
            ranked = sorted(times, key=times.get)
            chosen[name] = ranked[0]
            print(f"  {name}", *(f"{astuple(tiling)} {times[tiling]:.1f}" for tiling in ranked), sep="; ", flush=True)
        print(f"{work}: {layer.microseconds(chosen):.1f} µs a layer with the best of these")


def main(works):
    print(torch.cuda.get_device_name())
    with multiprocessing.get_context("spawn").Pool(min(14, multiprocessing.cpu_count())) as pool:
        best = dict(zip(works, pool.map(rules_for, works), strict=True))
        search(pool, best, lambda work, name: layer_for(work).candidates(name))
        search(pool, best, lambda work, name: layer_for(work).refinements(name, best[work][name]))


def rules_for(work):
    return layer_for(work).rules


if __name__ == "__main__":
    main(sys.argv[1:])
