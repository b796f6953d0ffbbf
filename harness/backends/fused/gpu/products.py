"""Matrix products in every weight format, each with its scales, bias, gate and residual in the same kernel."""

# Triton takes annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from harness.backends.fused.gpu.primitives import (
    await_previous,
    is_last_to_arrive,
    prefetch,
    release_next,
    step_and_offset,
    widen,
)


@triton.jit
def _weight_rows(block, outputs, OUTPUTS: tl.constexpr, GATE: tl.constexpr):
    """The weight rows of a block. With a gate, each gate row is followed by the row that it multiplies."""
    n = (block * OUTPUTS + tl.arange(0, OUTPUTS)) % outputs
    return n % 2 * (outputs // 2) + n // 2 if GATE > 0 else n


@triton.jit
def _finish(sums, block, m, rows, outputs, target, scales, bias, multiplier, GATE: tl.constexpr, ADD: tl.constexpr):
    """Store sums, [outputs, rows], as the target's columns."""
    OUTPUTS: tl.constexpr = sums.shape[0]
    n = _weight_rows(block, outputs, OUTPUTS, GATE)
    if scales is not None:
        sums *= (tl.load(scales + n) * multiplier)[:, None]
    if bias is not None:
        sums += tl.load(bias + n)[:, None]
    if GATE > 0:
        gate, up = tl.split(tl.permute(tl.reshape(sums, (OUTPUTS // 2, 2, sums.shape[1])), (0, 2, 1)))
        if GATE == 1:
            sums = gate * tl.sigmoid(gate) * up
        elif GATE == 2:
            sums = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
        else:
            sums = gate * 0.5 * (1 + tl.erf(gate * 0.7071067812)) * up
        width = outputs // 2
    else:
        width = outputs
    column = block * sums.shape[0] + tl.arange(0, sums.shape[0])
    places = target + m[None, :] * width + column[:, None]
    inside = (m[None, :] < rows) & (column[:, None] < width)
    if ADD:
        sums += tl.load(places, inside, 0.0).to(tl.float32)
    tl.store(places, sums.to(target.dtype.element_ty), inside)


@triton.jit
def _int4_halves(weights, groups, n, start, inputs, DEPTH: tl.constexpr, GROUP: tl.constexpr, dtype: tl.constexpr):
    """DEPTH inputs' weights as two tiles, of the low and the high nibbles, and the input of each low nibble."""
    byte = start // 2 + tl.arange(0, DEPTH // 2)
    codes = tl.load(weights + n[:, None] * (inputs // 2) + byte[None, :], byte[None, :] < inputs // 2, 0)
    group = start // GROUP + tl.arange(0, DEPTH // GROUP)
    words = tl.load(groups + n[:, None] * (inputs // GROUP) + group[None, :], group[None, :] < inputs // GROUP, 0)
    step, offset = step_and_offset(
        tl.reshape(tl.broadcast_to(words[:, :, None], (n.shape[0], DEPTH // GROUP, GROUP // 2)), codes.shape)
    )
    # As the mantissa of 2^23, a code needs no conversion instruction.
    low = ((codes.to(tl.int32) & 15) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    high = ((codes.to(tl.int32) >> 4) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    k = byte // (GROUP // 2) * GROUP + byte % (GROUP // 2)
    return (low * step + offset).to(dtype), (high * step + offset).to(dtype), k


@triton.jit(do_not_specialize=["rows"])
def matmul(
    source,
    weights,
    groups,
    scales,
    bias,
    target,
    partials,
    counters,
    multiplier,
    rows,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    GROUP: tl.constexpr,
    GATE: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Several rows, on the tensor cores. The weights are the left operand, which may not be narrow.

    SPLITS programs share a block's inputs. The last to finish adds their sums in order, so results are repeatable.
    """
    block, split = tl.program_id(1), tl.program_id(2)
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = _weight_rows(block, outputs, OUTPUTS, GATE).to(tl.int64)
    share: tl.constexpr = (inputs + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    packing: tl.constexpr = 2 if GROUP > 0 else 1
    first = split * share
    prefetch(weights + (n * inputs + first) // packing, (tl.minimum(share, inputs - first)) // packing, PREFETCH)
    await_previous(OVERLAP)
    release_next(OVERLAP and EARLY)

    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    columns, real = source + m[None, :] * inputs, m[None, :] < rows
    for offset in range(0, share, DEPTH):
        if GROUP > 0:
            low, high, k = _int4_halves(
                weights, groups, n, first + offset, inputs, DEPTH, GROUP, source.dtype.element_ty
            )
            inside = real & (k[:, None] < inputs)
            sums = tl.dot(low, tl.load(columns + k[:, None], inside, 0.0), sums, input_precision="ieee")
            sums = tl.dot(high, tl.load(columns + k[:, None] + GROUP // 2, inside, 0.0), sums, input_precision="ieee")
        else:
            k = first + offset + tl.arange(0, DEPTH)
            within = (k < inputs) | (share * SPLITS == inputs)
            w = tl.load(weights + n[:, None] * inputs + k[None, :], within[None, :], 0.0)
            x = tl.load(columns + k[:, None], real & within[:, None], 0.0)
            if x.dtype == tl.uint8:
                sums = tl.dot(widen(w), widen(x), sums)
            elif x.dtype == tl.float8e4nv:
                # Hopper sums FP8 products in about 14 bits, so each turn's sum is moved to float32.
                sums = tl.dot(w, x, sums, max_num_imprecise_acc=DEPTH)
            else:
                sums = tl.dot(w.to(x.dtype), x, sums, input_precision="ieee")
    release_next(OVERLAP and not EARLY)

    if SPLITS == 1:
        _finish(sums, block, m, rows, outputs, target, scales, bias, multiplier, GATE, ADD)
    else:
        tile = tl.program_id(0) * tl.num_programs(1) + block
        mine = (
            partials + (tile * SPLITS * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
        )
        tl.store(mine + split * OUTPUTS * ROWS, sums)
        if is_last_to_arrive(counters + tile, SPLITS):
            total = tl.load(mine, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(mine + other * OUTPUTS * ROWS, cache_modifier=".cg")
            _finish(total, block, m, rows, outputs, target, scales, bias, multiplier, GATE, ADD)


@triton.jit
def expand_int4(weights, groups, target, outputs, inputs: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr):
    """Dequantise a matrix once, for a product with so many rows that each block of them would do it again."""
    await_previous(OVERLAP)
    n = _weight_rows(tl.program_id(1), outputs, 16, 0).to(tl.int64)
    low, high, k = _int4_halves(weights, groups, n, tl.program_id(0) * 512, inputs, 512, GROUP, target.dtype.element_ty)
    places = target + n[:, None] * inputs + k[None, :]
    tl.store(places, low, k[None, :] < inputs)
    tl.store(places + GROUP // 2, high, k[None, :] < inputs)


@triton.jit
def _dot_bytes(words, first, second, total, ASSEMBLY: tl.constexpr):
    """Add each word's four signed bytes times the four 16-bit integers of `first` and `second`."""
    if ASSEMBLY:
        code: tl.constexpr = "{ .reg .s32 t; dp2a.lo.s32.s32 t, $2, $1, $4; dp2a.hi.s32.s32 $0, $3, $1, t; }"
        return tl.inline_asm_elementwise(code, "=r,r,r,r,r", [words, first, second, total], tl.int32, True, 1)
    else:
        total += (words << 24 >> 24) * (first << 16 >> 16) + (words << 16 >> 24) * (first >> 16)
        return total + (words << 8 >> 24) * (second << 16 >> 16) + (words >> 24) * (second >> 16)


@triton.jit
def gemv(
    source,
    weights,
    groups,
    scales,
    bias,
    target,
    steps,
    multiplier,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    GROUP: tl.constexpr,
    GATE: tl.constexpr,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
    CHUNK: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One row. At each turn a thread takes 16 bytes of each of the block's weight rows.

    Integer weights and their 16-bit inputs come as 32-bit words, which multiply with no conversion.
    """
    block = tl.program_id(0)
    integers: tl.constexpr = weights.dtype.element_ty == tl.int32
    packing: tl.constexpr = (8 if GROUP > 0 else 4) if integers else 1
    length: tl.constexpr = inputs // packing
    EACH: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
    n = _weight_rows(block, outputs, OUTPUTS, GATE).to(tl.int64)
    prefetch(weights + n * length, length, PREFETCH)
    if GROUP > 0:
        prefetch(groups + n * (inputs // GROUP), inputs // GROUP, PREFETCH // 8)
    await_previous(OVERLAP)
    release_next(OVERLAP and EARLY)

    # Threads come first because Triton then gives every load the same layout, and nothing passes through shared memory.
    sums = tl.zeros((THREADS, OUTPUTS), tl.float32)
    for turn in range(0, tl.cdiv(length, THREADS * EACH)):
        start = (turn * THREADS + tl.arange(0, THREADS)[:, None]) * EACH
        active = (start < length) | (length % (THREADS * EACH) == 0)
        k, inside = start[:, :, None] + tl.arange(0, EACH)[None, None, :], active[:, :, None]
        w = tl.load(weights + n[None, :, None] * length + k, inside, 0.0)
        x = tl.load(source + k, inside, 0.0)
        if integers:
            second = tl.load(source + length + k, inside, 0)
            step = tl.load(steps + start * packing // CHUNK, active, 0.0)
            if GROUP > 0:
                third, fourth = tl.load(source + 2 * length + k, inside, 0), tl.load(source + 3 * length + k, inside, 0)
                dots = _dot_bytes(w & 0x0F0F0F0F, x, second, 0, ASSEMBLY)
                dots = _dot_bytes((w >> 4) & 0x0F0F0F0F, third, fourth, dots, ASSEMBLY)
                ones = tl.full(x.shape, 0x01010101, tl.int32)
                total = _dot_bytes(ones, third, fourth, _dot_bytes(ones, x, second, 0, ASSEMBLY), ASSEMBLY)
                words = tl.load(groups + n[None, :] * (inputs // GROUP) + start * packing // GROUP, active, 0)
                scale, offset = step_and_offset(words)
                sums += (tl.sum(dots, 2).to(tl.float32) * scale + tl.sum(total, 2).to(tl.float32) * offset) * step
            else:
                sums += tl.sum(_dot_bytes(w, x, second, 0, ASSEMBLY), 2).to(tl.float32) * step
        else:
            sums += tl.sum(widen(w).to(tl.float32) * widen(x).to(tl.float32), 2)
    release_next(OVERLAP and not EARLY)
    _finish(tl.sum(sums, 0)[:, None], block, tl.arange(0, 1), 1, outputs, target, scales, bias, multiplier, GATE, ADD)
