"""Small Triton functions that the kernels share.

FP8 tensors come typed as FP8 where the GPU has it, and as bytes where its arithmetic is to be emulated.
"""

# Triton takes annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release_next(OVERLAP: tl.constexpr):
    """Let the next kernel start, so that it can fetch its weights while this one runs (Hopper and later)."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous(OVERLAP: tl.constexpr):
    """Every kernel calls this before it touches anything that another kernel writes or reads."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(rows, length, BYTES: tl.constexpr):
    """Ask for the first BYTES of each row, which has `length` elements, to be brought into the L2 cache."""
    if BYTES > 0:
        line: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
        lines = rows[:, None] + tl.minimum(tl.arange(0, BYTES // 128) * line, length - 1)[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines.to(tl.int64)], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def is_last_to_arrive(counter, expected):
    """Whether every other program has stored its part. The counter is left at zero for the next launch."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """float32 values in `dtype`. FP8 saturates."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(values), 448.0)
        power = (tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        # Adding 2^20 times its power of two leaves a number three bits of mantissa.
        rounded = (size + power * 1048576.0) - power * 1048576.0
        bits = (rounded / 256).to(tl.float16).to(tl.int16, bitcast=True) >> 7
        return (bits | tl.where(values < 0, 128, 0)).to(tl.uint8)
    else:
        return values.to(dtype)


@triton.jit
def widen(values):
    """FP8 values as float16, which holds them exactly. Others are left as they are."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        return (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256
    elif values.dtype == tl.float8e4nv:
        return values.to(tl.float16)
    else:
        return values


@triton.jit
def step_and_offset(words):
    """An INT4 group's two bfloat16 numbers, from the word that holds them."""
    return (words << 16).to(tl.float32, bitcast=True), (words & -65536).to(tl.float32, bitcast=True)
