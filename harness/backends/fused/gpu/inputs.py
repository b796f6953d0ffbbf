"""The kernel that turns activations into what a product reads: normed, and rounded to FP8 or to 16-bit integers."""

# Triton takes annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from harness.backends.fused.gpu.primitives import await_previous, narrow, release_next


@triton.jit
def prepare_inputs(
    source,
    target,
    gain,
    shift,
    steps,
    epsilon,
    multiplier,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program for each CHUNK of each row. Integers get a step for each chunk, and go where `gemv` reads them."""
    release_next(OVERLAP)
    row, chunk = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1)
    k = chunk * CHUNK + tl.arange(0, CHUNK)
    if gain is not None:
        gains = tl.load(gain + k, k < WIDTH, 0.0)
    if shift is not None:
        shifts = tl.load(shift + k, k < WIDTH, 0.0)
    await_previous(OVERLAP)
    values = tl.load(source + row + k, k < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        if CHUNK == WHOLE:
            whole = values
        else:
            whole = tl.load(source + row + tl.arange(0, WHOLE), tl.arange(0, WHOLE) < WIDTH, 0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(whole * whole) / WIDTH + epsilon) * gains
    if shift is not None:
        values = (values - shifts) * multiplier
    if target.dtype.element_ty == tl.int16:
        step = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 32767
        tl.store(steps + chunk, step)
        # A word of weights meets one pair of inputs from each plane.
        if GROUP > 0:
            plane = k % GROUP // (GROUP // 2) * 2 + k // 2 % 2
            place = plane * (WIDTH // 4) + (k // GROUP * (GROUP // 8) + k % (GROUP // 2) // 4) * 2 + k % 2
        else:
            place = k // 2 % 2 * (WIDTH // 2) + k // 4 * 2 + k % 2
        tl.store(target + place, tl.floor(values / step + 0.5).to(tl.int16), k < WIDTH)
    else:
        tl.store(target + row + k, narrow(values, target.dtype.element_ty), k < WIDTH)
