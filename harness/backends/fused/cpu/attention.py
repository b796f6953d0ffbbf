"""Tasks of attention. Each takes a few tokens of one sequence, and one key head with its query heads.

In a page, keys are panels of 16 tokens, [page_size / 16, head_dim, 16], and values are panels of 16 dimensions,
[head_dim / 16, page_size, 16]. Both of attention's products are then tiles.
"""

from typing import Any

from numba import float32, uint8

from harness.backends.fused.cpu.intrinsics import (
    bfloat16_bits,
    exp,
    floats,
    half_bits,
    inline,
    ints,
    kernel,
    larger,
    octets,
    reduction,
    round_to_fp8,
    shorts,
)
from harness.backends.fused.cpu.products import multiply_rows, normalize, padded
from harness.backends.fused.cpu.records import ATTENTION_ROWS, BFLOAT16, FLOAT16, FLOAT32
from harness.backends.fused.cpu.tiles import LANES


def scratch_bytes(group: int, head_dim: int, capacity: int) -> int:
    """What `attend_tokens` needs for its queries, sums and scores."""
    return 4 * max(ATTENTION_ROWS, group) * (2 * (head_dim + LANES) + capacity + 2 * LANES)


@inline
def _tokens_per_task(step: Any) -> int:
    return max(1, ATTENTION_ROWS // step.group)


@kernel
def count_attention(step: Any, job: Any) -> int:
    return job.sequences * step.heads * -(-job.longest // _tokens_per_task(step))


@kernel
def _locate(step: Any, job: Any, task: int) -> tuple[int, int, int, int]:
    """The task's sequence, key head, first row and number of rows, which is not positive if it has none."""
    each = _tokens_per_task(step)
    blocks = -(-job.longest // each)
    sequence, starts = task // blocks // step.heads, ints(job.starts)
    row = starts[sequence] + task % blocks * each
    return sequence, task // blocks % step.heads, row, min(each, starts[sequence + 1] - row)


@inline
def _page_offset(step: Any, sequence: int, head: int, position: int) -> int:
    page = ints(step.table)[sequence * step.table_width + position // step.page_size]
    return (page * step.heads + head) * step.page_bytes


@kernel
def _rotate(step: Any, head: int, gain: int, position: int, target: int, scale: float) -> None:
    """Write the head at this address to `target`: normed, rotated and scaled."""
    size, half, values, result = step.head_dim, step.head_dim // 2, floats(head), floats(target)
    if gain:
        normalize(values, values, size, floats(gain), step.epsilon)
    if not step.rotary:
        for d in range(size):
            result[d] = values[d] * scale
        return
    cosines, sines = floats(step.rotary + 8 * size * position), floats(step.rotary + 8 * size * position + 4 * size)
    for d in range(half):
        result[d] = (values[d] * cosines[d] - values[half + d] * sines[d]) * scale
    for d in range(half):
        result[half + d] = (values[half + d] * cosines[half + d] + values[d] * sines[half + d]) * scale


@inline
def _write(rounding: int, page: int, index: int, value: float) -> None:
    if rounding == FLOAT32:
        floats(page)[index] = value
    elif rounding == BFLOAT16:
        shorts(page)[index] = bfloat16_bits(value)
    elif rounding == FLOAT16:
        shorts(page)[index] = half_bits(value)
    else:
        bits = half_bits(round_to_fp8(value) / float32(256))
        octets(page)[index] = uint8(bits >> 7 & 127 | bits >> 8 & 128)


@kernel
def store_tokens(step: Any, job: Any, task: int, scratch: int) -> None:
    sequence, head, first, count = _locate(step, job, task)
    size, rounding, page_size = step.head_dim, step.rounding, step.page_size
    for row in range(first, first + count):
        position = ints(job.positions)[row] + 0
        page, slot = _page_offset(step, sequence, head, position), position % page_size
        key = step.source + row * step.source_stride + 4 * size * (step.heads * step.group + head)
        _rotate(step, key, step.key_gain, position, scratch, float32(1) / step.key_scale)
        keys, values, value = step.keys + page, step.values + page, floats(key + 4 * size * step.heads)
        key_slot, value_multiplier = slot // LANES * size * LANES + slot % LANES, float32(1) / step.value_scale
        for d in range(size):
            _write(rounding, keys, key_slot + d * LANES, floats(scratch)[d])
            _write(rounding, values, (d // LANES * page_size + slot) * LANES + d % LANES, value[d] * value_multiplier)


@kernel
def attend_tokens(step: Any, job: Any, task: int, scratch: int) -> None:
    sequence, head, first, count = _locate(step, job, task)
    if count <= 0:
        return
    size, group, page_size, panel_row = step.head_dim, step.group, step.page_size, LANES * step.item_bytes
    position, rows = ints(job.positions)[first] + 0, count * group
    start = max(0, position - step.window + 1) // LANES * LANES if step.window else 0
    end = position + count
    head_stride, stride = 4 * LANES * -(-size // LANES), 4 * padded(end - start)
    queries, sums, scores = scratch, scratch + rows * head_stride, scratch + 2 * rows * head_stride

    for row in range(rows):
        query = step.source + (first + row // group) * step.source_stride + 4 * size * (head * group + row % group)
        _rotate(
            step, query, step.gain, position + row // group, queries + row * head_stride, step.scaling * step.key_scale
        )
    for seen in range(start, end, LANES):
        keys = step.keys + _page_offset(step, sequence, head, seen) + seen % page_size // LANES * size * panel_row
        multiply_rows(step, keys, size, queries, head_stride, rows, scores + 4 * (seen - start), stride, 0)
    for row in range(rows):
        last = position + row // group - start
        oldest = max(0, last - step.window + 1) if step.window else 0
        total = _exponentiate(scores + row * stride, oldest, last + 1, end - start)
        floats(queries)[row] = step.value_scale / total
    seen = start
    while seen < end:
        values = step.values + _page_offset(step, sequence, head, seen) + seen % page_size * panel_row
        depth, weights = min(end - seen, page_size - seen % page_size), scores + 4 * (seen - start)
        for d in range(0, size, LANES):
            panel = values + d // LANES * page_size * panel_row
            multiply_rows(step, panel, depth, weights, stride, rows, sums + 4 * d, head_stride, seen - start)
        seen += depth
    for row in range(rows):
        target = step.target + (first + row // group) * step.target_stride + 4 * size * (head * group + row % group)
        result, scale = floats(sums + row * head_stride), floats(queries)[row]
        for d in range(size):
            floats(target)[d] = result[d] * scale


@kernel
def _exponentiate(scores: int, start: int, end: int, length: int) -> float:
    """Softmax's numerators from start to end, and zeros elsewhere. Returns its denominator."""
    visible, best = floats(scores + 4 * start), float32(-3e38)
    for t in range(end - start):
        best = larger(best, visible[t])
    for t in range(end - start):
        visible[t] = exp(visible[t] - best)
    for t in range(start):
        floats(scores)[t] = 0
    for t in range(end, length):
        floats(scores)[t] = 0
    return _sum(visible, end - start)


@reduction
def _sum(values: Any, size: int) -> float:
    total = float32(0)
    for index in range(size):
        total += values[index]
    return total
