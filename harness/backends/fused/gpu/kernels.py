"""Launching the Triton kernels for a list of instructions."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from harness.backends.facts import dtype_name
from harness.backends.fused.formats import FP8
from harness.backends.fused.gpu import tilings
from harness.backends.fused.gpu.attention import attend
from harness.backends.fused.gpu.inputs import prepare_inputs
from harness.backends.fused.gpu.products import expand_int4, gemv, matmul
from harness.backends.fused.instructions import Attend, Instruction, Program, Project, Rows
from harness.backends.fused.projections import Projection
from harness.folders import cache_folder

INTEGER_CHUNK = 512  # inputs that share a step when they are rounded to 16 bits
EXPAND_ABOVE = 256  # rows
COUNTERS = 2**14


def _describe(device: torch.device) -> tilings.Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return tilings.Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


class TritonKernels:
    name = "triton"
    most_rows = 4096

    def __init__(self, device: torch.device, gpu: tilings.Gpu | None = None) -> None:
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder("triton")))
        self._device, self.gpu = device, gpu or _describe(device)
        self.native_fp8 = self.gpu.capability >= 89
        self._assembly = self.gpu.capability > 0
        self._overlap = self.gpu.capability >= 90
        self._counters = torch.zeros(COUNTERS, dtype=torch.int32, device=device)

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def arithmetic(self, quant: str | None, dtype: torch.dtype, batch_size: int) -> str:
        if quant == "fp8":
            return dtype_name(FP8) if self.native_fp8 else f"{dtype_name(FP8)} emulated in float16"
        return f"{dtype_name(dtype)} prefill, int16 decode" if quant and batch_size == 1 else dtype_name(dtype)

    def pack(self, projection: Projection) -> None:
        projection.weight = projection.weight.contiguous()

    def build(self, instructions: Sequence[Instruction]) -> Program:
        def run(count: int, rows: Rows | None) -> None:
            for instruction in instructions:
                if isinstance(instruction, Project):
                    self._project(instruction, count)
                else:
                    assert rows is not None
                    self._attend(instruction, rows)

        return run

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, OVERLAP=self._overlap, launch_pdl=self._overlap)

    def _empty(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def _typed(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.native_fp8 else tensor

    def _project(self, step: Project, count: int) -> None:
        layer, dtype = step.projection, step.source.dtype
        weights, scales, groups, group = self._typed(layer.weight), layer.weight_scale, None, layer.group_size
        if group and scales is not None:
            groups = scales.view(torch.int32)
            scales = None
        if group and count > EXPAND_ABOVE:
            expanded = self._empty(layer.outputs * layer.inputs, dtype)
            grid = (cdiv(layer.inputs, 512), cdiv(layer.outputs, 16))
            self._launch(expand_int4, grid, weights, groups, expanded, layer.outputs, layer.inputs, group)
            weights, groups, group = expanded, None, 0
        dtype = FP8 if layer.quant == "fp8" else dtype
        bits = 4 if group else 8 * weights.itemsize
        tiling = tilings.tile_product(self.gpu, count, layer.outputs, layer.inputs, bits, 8 * dtype.itemsize)
        blocks = cdiv(layer.outputs, tiling.outputs)
        shared = {
            "groups": groups,
            "scales": scales,
            "bias": layer.bias,
            "target": step.target,
            "multiplier": layer.input_scale,
            "outputs": layer.outputs,
            "inputs": layer.inputs,
            "GROUP": group,
            "GATE": step.gate_code,
            "ADD": step.accumulate,
            "OUTPUTS": tiling.outputs,
            "PREFETCH": tiling.prefetch if self._overlap else 0,
            "EARLY": tiling.early,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }
        if tiling.rows == 1:
            integers = layer.quant in ("int8", "int4")
            source, steps = self._prepare(step, count, torch.int16 if integers else dtype)
            if integers:
                source, weights = source.view(torch.int32), weights.view(torch.int32)
            sizes = {"THREADS": 32 * tiling.warps, "CHUNK": INTEGER_CHUNK, "ASSEMBLY": self._assembly}
            self._launch(gemv, (blocks,), source, weights, steps=steps, **sizes, **shared)
            return
        source, _ = self._prepare(step, count, dtype)
        tiles = (cdiv(count, tiling.rows), blocks, tiling.splits)
        size = tiles[0] * tiling.rows * blocks * tiling.outputs * tiling.splits
        merging = {"partials": self._empty(size) if tiling.splits > 1 else None, "counters": self._counters}
        sizes = {"rows": count, "ROWS": tiling.rows, "DEPTH": tiling.depth, "SPLITS": tiling.splits}
        self._launch(matmul, tiles, source, weights, **merging, **sizes, **shared)

    def _prepare(self, step: Project, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The product's inputs in `dtype` and, if those are integers, their steps."""
        layer, norm = step.projection, step.norm
        if norm is None and dtype == step.source.dtype:
            return step.source, None
        whole = next_power_of_2(layer.inputs)
        chunk = INTEGER_CHUNK if dtype == torch.int16 else whole if norm and count > 1 else min(whole, 1024)
        chunks = cdiv(layer.inputs, chunk)
        target = self._typed(self._empty(count * layer.inputs, dtype))
        steps = self._empty(chunks) if dtype == torch.int16 else None
        gain, epsilon = (norm.gain, norm.epsilon) if norm else (None, 0.0)
        sizes = (layer.inputs, whole, chunk, layer.group_size if dtype == torch.int16 else 0)
        arguments = (step.source, target, gain, layer.input_shift, steps, epsilon, 1 / layer.input_scale, *sizes)
        self._launch(prepare_inputs, (count, chunks), *arguments, num_warps=8 if chunk > 2048 else 4)
        return target, steps

    def _attend(self, step: Attend, rows: Rows) -> None:
        cache, sequences = step.cache, len(rows.starts) - 1
        padded = max(16, next_power_of_2(cache.head_dim))
        decoding = rows.longest == 1 and len(rows) == sequences
        longest = 1 if decoding else max(2, rows.longest)
        tiling = tilings.tile_attention(
            self.gpu, longest, sequences * cache.heads, step.group, padded, cache.pool.itemsize
        )
        norms = [norm and norm.gain for norm in (step.query_norm, step.key_norm)]
        parts = sequences * cache.heads * step.group * tiling.splits
        arguments = (
            *(step.source, step.target, *self._typed(cache.pool[step.layer]), cache.table, rows.starts, rows.positions),
            *(step.rotary, *norms, self._empty(parts * (padded + 4)) if tiling.splits > 1 else None, self._counters),
            *(step.key_norm.epsilon if step.key_norm else 0.0, step.scaling, *cache.scales[step.layer]),
            *(cache.table.shape[1], step.window or 0, cache.heads, step.group, next_power_of_2(step.group)),
            *(cache.head_dim, padded, cache.page_size),
        )
        sizes = {
            "ROWS": tiling.rows,
            "BLOCK": min(tiling.block, cache.page_size),
            "SPLITS": tiling.splits,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }
        # Tokens for each program, whether it stores, and whether it reads.
        launches = [(1, True, True)] if decoding else [(16, True, False), (tiling.rows // step.group, False, True)]
        for tokens, store, read in launches:
            grid = (tiling.splits if decoding else cdiv(rows.longest, tokens), cache.heads, sequences)
            self._launch(attend, grid, *arguments, **sizes, TOKENS=tokens, STORE=store, READ=read)
