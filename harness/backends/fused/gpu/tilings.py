"""How each kernel's work is cut up. `benchmarks/fused_tilings.py` times the alternatives to these rules.

There is no search at start-up, so the first result comes soon and every run uses the same kernels.
"""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2


@dataclass(frozen=True)
class Gpu:
    capability: int  # such as 90; 0 is Triton's interpreter
    processors: int
    shared_bytes: int


@dataclass(frozen=True)
class ProductTiling:
    rows: int  # 1 is the kernel for one row
    outputs: int
    depth: int = 0
    splits: int = 1
    warps: int = 4
    stages: int = 1
    prefetch: int = 0  # the bytes of each weight row that are fetched while the previous kernel runs
    early: bool = False  # let the next kernel start before this one's loop, rather than after it


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    block: int
    splits: int = 1
    warps: int = 4
    stages: int = 2


def tile_product(gpu: Gpu, rows: int, outputs: int, inputs: int, weight_bits: int, input_bits: int) -> ProductTiling:
    if rows == 1 and inputs * weight_bits % 128 == 0:
        return ProductTiling(1, 8, warps=4 if weight_bits > 4 else 2, prefetch=2048)
    if input_bits == 32:
        return ProductTiling(16 if rows <= 16 else 64, 32, 128 if weight_bits == 4 else 32, stages=2)
    depth = 64 if input_bits == 16 and weight_bits > 4 else 128
    if rows > 128:
        # The largest tile leaves no registers for INT4's unpacking, or for FP8's second sum.
        large = rows * outputs >= 256 * 128 * gpu.processors and depth == 64
        tiling = ProductTiling(256 if large else 128, 128, depth, warps=8, stages=3)
    else:
        # Each block of outputs reads all the inputs again, so more rows call for wider blocks.
        width, depth = (128, depth) if rows > 32 else (64, 2 * depth)
        splits = max(1, min(8, inputs // (4 * depth), gpu.processors // cdiv(outputs, width)))
        tiling = ProductTiling(max(16, next_power_of_2(rows)), width, depth, splits, stages=4, prefetch=512)
    return _fit(tiling, gpu)


def _fit(tiling: ProductTiling, gpu: Gpu) -> ProductTiling:
    """Shrink the pipeline for GPUs with less shared memory than Hopper."""
    if gpu.shared_bytes > 200_000:
        return tiling
    return replace(
        tiling, rows=min(tiling.rows, 128), outputs=min(tiling.outputs, 64), warps=4, stages=min(tiling.stages, 3)
    )


def tile_attention(gpu: Gpu, longest: int, heads: int, group: int, head_dim: int, item_bytes: int) -> AttentionTiling:
    """`heads` counts the key heads of every sequence, and `head_dim` is a power of two."""
    least_rows = max(16, next_power_of_2(group))
    splits = 1 if longest > 1 else min(16, next_power_of_2(cdiv(gpu.processors, heads)))
    if item_bytes == 4:  # no tensor cores, so a larger tile would only spill registers
        return AttentionTiling(least_rows, 16, splits, stages=1)
    block = max(16, min(64, (8192 if gpu.shared_bytes > 150_000 else 4096) // head_dim))
    if longest == 1:
        return AttentionTiling(least_rows, block, splits, stages=3)
    rows = 128 if longest * group >= 512 and head_dim <= 128 else 64
    return AttentionTiling(max(rows, least_rows), block, warps=8 if rows == 128 else 4, stages=3)
