"""Tasks of a projection: prepare a row of inputs, or multiply a block of rows by a few panels."""

import math
from typing import Any

import numpy as np
from numba import float32, int16, int32
from numba.extending import register_jitable

from harness.backends.fused.cpu.intrinsics import (
    bfloat16_bits,
    call_tile,
    exp,
    floats,
    inline,
    kernel,
    larger,
    longs,
    reduction,
    round_to_fp8,
    shorts,
)
from harness.backends.fused.cpu.records import BFLOAT16, BLOCK_PANELS, BLOCK_ROWS, FLOAT32, FP8, INT16
from harness.backends.fused.cpu.tiles import LANES

SUMS_STRIDE = 4 * LANES * BLOCK_PANELS
SUMS_BYTES = SUMS_STRIDE * BLOCK_ROWS


@register_jitable
def padded(width: int) -> int:
    """Floats in an odd number of cache lines, which keeps a tile's rows out of each other's cache sets."""
    return (-(-width // LANES) | 1) * LANES


@reduction
def normalize(source: Any, target: Any, size: int, gain: Any, epsilon: float) -> None:
    squares = float32(0)
    for k in range(size):
        squares += source[k] * source[k]
    scale = float32(1) / math.sqrt(squares / float32(size) + epsilon)
    for k in range(size):
        target[k] = source[k] * scale * gain[k]


@kernel
def prepare_row(step: Any, row: int, scratch: int) -> None:
    size, target = step.inputs, step.target + row * step.target_stride
    values = floats(step.source + row * step.source_stride)
    if step.gain:
        normed = floats(target if step.rounding == FLOAT32 else scratch)
        normalize(values, normed, size, floats(step.gain), step.epsilon)
        values = normed
    if step.rounding == FP8:
        multiplier, shift = float32(1) / step.multiplier, floats(step.shift)
        for k in range(size):
            floats(target)[k] = round_to_fp8((values[k] - shift[k]) * multiplier)
    elif step.rounding == BFLOAT16:
        for k in range(size):
            shorts(target)[k] = bfloat16_bits(values[k])
    elif step.rounding == INT16:
        floats(step.row_steps)[row] = _round_to_int16(values, target, size, step.group_size)


@reduction
def _round_to_int16(values: Any, target: int, size: int, group_size: int) -> float:
    """Returns the step. Each group's sum follows the row, for INT4's offsets."""
    largest, poison = float32(1e-30), float32(0)
    for k in range(size):
        largest = larger(largest, abs(values[k]))
        poison += values[k] - values[k]  # NaN if any value is not finite, which rounding would hide
    multiplier, rounded = float32(32767) / largest, shorts(target)
    for k in range(size):
        rounded[k] = int16(int32(np.rint(values[k] * multiplier)))
    for group in range(size // group_size if group_size else 0):
        members, total = shorts(target + 2 * group * group_size), float32(0)
        for k in range(group_size):
            total += float32(members[k])
        floats(target + 2 * size)[group] = total
    return largest / float32(32767) + poison


@kernel
def multiply_rows(
    step: Any, panel: int, depth: int, inputs: int, stride: int, rows: int, sums: int, width: int, add: int
) -> None:
    """Any number of rows times one panel. `width` is the stride of the sums."""
    tiles = -(-rows // step.tile_rows)
    while rows:
        count = -(-rows // tiles)  # even tiles: a last one with a single row would be slow
        call_tile(longs(step.tiles)[count - 1], (panel, inputs, stride, depth, sums, width, add))
        inputs, sums, rows, tiles = inputs + count * stride, sums + count * width, rows - count, tiles - 1


@inline
def _task_shape(step: Any, job: Any) -> tuple[int, int, int]:
    """The panels of outputs, the panels in one task, and the tasks for one block of rows."""
    panels = -(-step.outputs // LANES)
    each = max(1, min(BLOCK_PANELS // 2 if step.gate else BLOCK_PANELS, panels // (6 * job.threads)))
    return panels, each, -(-panels // each)


@kernel
def count_products(step: Any, job: Any) -> int:
    return _task_shape(step, job)[2] * -(-job.rows // BLOCK_ROWS)


@kernel
def multiply_block(step: Any, job: Any, task: int, sums: int) -> None:
    panels, each, tasks = _task_shape(step, job)
    first_row, first = task // tasks * BLOCK_ROWS, task % tasks * each
    rows, count = min(BLOCK_ROWS, job.rows - first_row), min(each, panels - first)
    halves, inputs = 2 if step.gate else 1, step.source + first_row * step.source_stride
    # A gate's panels alternate with those that they multiply, so that the weights are read in order.
    for index in range(count * halves):
        panel = step.weights + (first * halves + index) * step.panel_bytes
        place = sums + index % halves * (SUMS_STRIDE // 2) + index // halves * LANES * 4
        multiply_rows(step, panel, step.inputs, inputs, step.source_stride, rows, place, SUMS_STRIDE, 0)
    columns = min(count * LANES, step.outputs - first * LANES)
    for row in range(rows):
        _finish_row(step, first_row + row, first * LANES, columns, sums + row * SUMS_STRIDE)


@kernel
def _finish_row(step: Any, row: int, first: int, columns: int, sums: int) -> None:
    multiplier = floats(step.row_steps)[row] if step.row_steps else step.multiplier
    for half in range(2 if step.gate else 1):
        values, offset = floats(sums + half * (SUMS_STRIDE // 2)), 4 * (half * step.outputs + first)
        if step.scales:
            scales = floats(step.scales + offset)
            for n in range(columns):
                values[n] *= multiplier * scales[n]
        elif step.row_steps:
            for n in range(columns):
                values[n] *= multiplier
        if step.bias:
            bias = floats(step.bias + offset)
            for n in range(columns):
                values[n] += bias[n]
    values, target = floats(sums), floats(step.target + row * step.target_stride + 4 * first)
    if step.gate:
        _apply_gate(step.gate, values, floats(sums + SUMS_STRIDE // 2), columns)
    if step.add:
        for n in range(columns):
            target[n] += values[n]
    else:
        for n in range(columns):
            target[n] = values[n]


@kernel
def _apply_gate(gate: int, values: Any, up: Any, columns: int) -> None:
    if gate == 3:
        for n in range(columns):
            values[n] *= float32(0.5) * (float32(1) + math.erf(values[n] * float32(0.7071067812))) * up[n]
        return
    # SiLU and GELU's tanh form are both x × sigmoid(ax + bx³).
    linear, cubic = (float32(1), float32(0)) if gate == 1 else (float32(1.5957691216), float32(0.0713548163))
    for n in range(columns):
        x = values[n]
        values[n] = x / (float32(1) + exp(-x * (linear + cubic * x * x))) * up[n]
