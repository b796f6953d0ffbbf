"""Encoding instructions as steps for the CPU machine."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from harness.backends.facts import dtype_name
from harness.backends.fused.cpu import library, records
from harness.backends.fused.cpu.attention import scratch_bytes
from harness.backends.fused.cpu.machine import launcher
from harness.backends.fused.cpu.packing import Arena, to_panels
from harness.backends.fused.cpu.products import SUMS_BYTES, padded
from harness.backends.fused.cpu.tiles import LANES, PAIRED, host_prefers_pairs, host_tiles
from harness.backends.fused.formats import FP8
from harness.backends.fused.instructions import Attend, Instruction, Norm, Program, Project, Rows
from harness.backends.fused.projections import Projection
from harness.worker.environment import has_native_bfloat16

Fields = dict[str, Any]
_STORED_AS = {torch.float32: records.FLOAT32, torch.bfloat16: records.BFLOAT16, torch.float16: records.FLOAT16}
_ROUNDED_TO = {None: records.FLOAT32, "fp8": records.FP8, "int8": records.INT16, "int4": records.INT16}


class NumbaKernels:
    name = "numba"
    native_fp8 = False

    def __init__(self, whole_programs: bool = True) -> None:
        self._pairs = host_prefers_pairs()
        self._library = has_native_bfloat16(torch.device("cpu")) and not self._pairs
        self.most_rows = library.MOST_ROWS if self._library else 4 * records.BLOCK_ROWS
        self._whole_programs = whole_programs
        self._launch = launcher()
        self._arena = Arena()

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def arithmetic(self, quant: str | None, dtype: torch.dtype, batch_size: int) -> str:
        if quant:
            return f"{dtype_name(FP8)} emulated in float32" if quant == "fp8" else "int16"
        if dtype == torch.bfloat16 and (self._pairs or self._library):
            return "bfloat16" if self._pairs else "float32, bfloat16 in long prefills"
        return "float32"

    def pack(self, projection: Projection) -> None:
        panels = self._arena.keep(to_panels(projection.matrix, projection.gated, self._pairs and _can_pair(projection)))
        if projection.quant == "int4":
            projection.weight, projection.weight_scale = panels, None
        else:
            projection.weight = panels.view(projection.weight.dtype)

    def build(self, instructions: Sequence[Instruction]) -> Program:
        return _Program(instructions, self._launch, self._whole_programs, self._pairs, self._library)


class _Program:
    def __init__(
        self,
        instructions: Sequence[Instruction],
        launch: Callable[[int, int], None],
        whole: bool,
        pairs: bool,
        use_library: bool,
    ) -> None:
        self._instructions, self._launch, self._whole = instructions, launch, whole  # and so their tensors stay alive
        self._pairs = pairs
        self._for_library = [use_library and library.suits_library(step) for step in instructions]
        self._most_rows = min(len(step.source) for step in instructions)
        widest = max(step.source.shape[1] for step in instructions)
        self._inputs, self._row_steps = torch.empty(self._most_rows, padded(widest)), torch.empty(self._most_rows)
        needs = [
            scratch_bytes(s.group, s.cache.head_dim, s.cache.capacity) for s in instructions if isinstance(s, Attend)
        ]
        self._scratch_bytes = -(-max([SUMS_BYTES, 4 * widest, *needs]) // records.LINE) * records.LINE
        encoded = [self._project(step) if isinstance(step, Project) else _attend(step) for step in instructions]
        self._bounds = np.cumsum([0, *map(len, encoded)]).tolist()
        names = records.STEP.names or ()
        steps = [tuple(_number(step.get(name)) for name in names) for parts in encoded for step in parts]
        self._steps = np.array(steps, records.STEP)
        self._job, self._threads = np.zeros(1, records.JOB), 0
        self._job_address, self._steps_address = self._job.ctypes.data, self._steps.ctypes.data

    def __call__(self, count: int, rows: Rows | None) -> None:
        if count > self._most_rows:
            raise ValueError(f"{count} rows do not fit buffers of {self._most_rows}.")  # the machine does not check
        if self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            self._scratch = torch.empty(self._threads, self._scratch_bytes, dtype=torch.uint8)
            self._counters = torch.empty(len(self._steps), self._threads + 1, records.LINE, dtype=torch.uint8).numpy()
            self._memory = (self._counters.ctypes.data, self._scratch.data_ptr(), self._scratch_bytes)
        described = (0, 0, 0, 0)
        if rows is not None:
            described = (rows.positions.data_ptr(), rows.starts.data_ptr(), rows.starts.shape[0] - 1, rows.longest)
        long = count >= library.LEAST_ROWS and any(self._for_library)
        # The profiler cannot see inside a native call, so under it each instruction gets its own.
        if self._whole and not long and not torch.autograd._profiler_enabled():
            self._run(0, len(self._steps), count, described)
            return
        for index, instruction in enumerate(self._instructions):
            with torch._C._profiler._RecordFunctionFast(f"fused::{instruction.name}"):
                if long and self._for_library[index]:
                    library.project_with_library(cast(Project, instruction), count)
                else:
                    self._run(self._bounds[index], self._bounds[index + 1], count, described)

    def _run(self, start: int, end: int, count: int, described: tuple[int, ...]) -> None:
        self._counters[: end - start].fill(0)
        steps = self._steps_address + start * records.STEP.itemsize
        self._job[0] = (steps, end - start, self._threads, 0, *self._memory, count, *described)
        self._launch(self._job_address, self._threads)

    def _project(self, step: Project) -> list[Fields]:
        layer, paired = step.projection, self._pairs and _can_pair(step.projection)
        rounding = records.BFLOAT16 if paired else _ROUNDED_TO[layer.quant]
        shared = {
            "inputs": layer.inputs,
            "group_size": layer.group_size,
            "multiplier": layer.input_scale,
            "row_steps": self._row_steps if rounding == records.INT16 else None,
        }
        steps, source = [], step.source
        if step.norm or rounding != records.FLOAT32:
            source = self._inputs.view(-1)[: self._most_rows * padded(layer.inputs)].view(self._most_rows, -1)
            preparing = {
                "operation": records.PREPARE,
                "rounding": rounding,
                "shift": layer.input_shift,
                **_norm(step.norm),
            }
            steps.append(shared | preparing | _between(step.source, source))
        kind = PAIRED if paired else layer.quant if rounding == records.INT16 else dtype_name(layer.weight.dtype)
        multiplying = shared | _tiles(kind, layer.group_size) | _between(source, step.target)
        multiplying |= {"operation": records.MULTIPLY, "gate": step.gate_code, "add": step.accumulate}
        panel_bytes = layer.weight[0].nbytes
        multiplying |= {"outputs": step.target.shape[1], "panel_bytes": panel_bytes}
        by_output = {"scales": layer.weight_scale, "bias": layer.bias}
        if step.gate or not layer.gated:
            return [*steps, multiplying | by_output | {"weights": layer.weight}]
        # With no gate, the two halves of a gated projection are two products, each of every other panel.
        half = layer.outputs // 2
        for index in range(2):
            part = {key: values[index * half :] for key, values in by_output.items() if values is not None}
            part |= {"weights": layer.weight[index], "target": step.target[0, index * half :]}
            steps.append(multiplying | part | {"outputs": half, "panel_bytes": 2 * panel_bytes})
        return steps


def _can_pair(layer: Projection) -> bool:
    return layer.weight.dtype == torch.bfloat16 and layer.inputs % 2 == 0


def _attend(step: Attend) -> list[Fields]:
    cache = step.cache
    assert cache.page_size % LANES == 0
    keys, values = cache.pool[step.layer]
    key_scale, value_scale = cache.scales[step.layer]
    shared = _between(step.source, step.target) | _tiles(dtype_name(keys.dtype)) | _norm(step.query_norm)
    shared |= {"keys": keys, "values": values, "key_scale": key_scale, "value_scale": value_scale}
    shared |= {"rounding": _STORED_AS.get(keys.dtype, records.FP8), "item_bytes": keys.itemsize}
    shared |= {"table": cache.table, "table_width": cache.table.shape[1]}
    shared |= {"page_size": cache.page_size, "page_bytes": keys[0, 0].nbytes}
    shared |= {"heads": cache.heads, "group": step.group, "head_dim": cache.head_dim, "window": step.window}
    shared |= {"scaling": step.scaling, "rotary": step.rotary, "key_gain": step.key_norm and step.key_norm.gain}
    return [shared | {"operation": operation} for operation in (records.STORE, records.ATTEND)]


def _between(source: Tensor, target: Tensor) -> Fields:
    strides = {"source_stride": 4 * source.shape[1], "target_stride": 4 * target.shape[1]}
    return {"source": source, "target": target, **strides}


def _tiles(kind: str | None, group_size: int = 0) -> Fields:
    addresses = host_tiles(kind, group_size).addresses
    return {"tiles": addresses.ctypes.data, "tile_rows": len(addresses)}


def _norm(norm: Norm | None) -> Fields:
    return {"gain": norm.gain, "epsilon": norm.epsilon} if norm else {}


def _number(value: Tensor | float | None) -> float:
    return value.data_ptr() if isinstance(value, Tensor) else value or 0
