"""How each kernel's work is cut up. The rules come from `benchmarks/fused_tilings.py` on Hopper GPUs.

They are rules rather than a search at start-up, so that the first result comes soon and every run uses the same kernels.
"""

from dataclasses import dataclass

from triton import cdiv, next_power_of_2


@dataclass(frozen=True)
class Gpu:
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


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    block: int
    splits: int = 1
    least_blocks: int = 1
    warps: int = 4
    stages: int = 2


def tile_product(gpu: Gpu, rows: int, outputs: int, inputs: int, weight_bits: int, input_bits: int) -> ProductTiling:
    if rows == 1 and inputs * weight_bits % 128 == 0:
        return ProductTiling(1, 8, warps=4 if weight_bits > 4 else 2, prefetch=2048)
    if input_bits == 32:
        return ProductTiling(16 if rows <= 16 else 64, 32, 128 if weight_bits == 4 else 32, stages=2)
    if rows > 128:
        depth = 128 if 4 in (weight_bits, input_bits // 2) else 64
        tile_rows, tile_outputs = (256, 128) if rows * outputs >= 2**15 * gpu.processors else (128, 128)
        tiling = ProductTiling(tile_rows, tile_outputs, depth, warps=8, stages=3)
    else:
        tile_rows, depth = max(16, next_power_of_2(rows)), 256 if input_bits == 8 else 128
        splits = max(1, min(8, inputs // (4 * depth), 2 * gpu.processors // cdiv(outputs, 64)))
        tiling = ProductTiling(tile_rows, 64, depth, splits, stages=4, prefetch=512)
    return _fit(tiling, gpu, weight_bits, input_bits)


def _fit(tiling: ProductTiling, gpu: Gpu, weight_bits: int, input_bits: int) -> ProductTiling:
    return tiling


def tile_attention(gpu: Gpu, longest: int, heads: int, group: int, head_bytes: int) -> AttentionTiling:
    """`heads` counts the key heads of every sequence, and `head_bytes` is one key's size as it is multiplied."""
    block = max(16, min(64, gpu.shared_bytes // 2**16 * 2**13 // head_bytes))
    block = next_power_of_2(block + 1) // 2
    if longest > 1:
        rows = 128 if longest * group >= 512 and head_bytes <= 256 else 64 if head_bytes <= 512 else 16
        return AttentionTiling(max(rows, next_power_of_2(group)), block, warps=8 if rows == 128 else 4, stages=3)
    splits = min(16, next_power_of_2(cdiv(gpu.processors, heads)))
    return AttentionTiling(max(16, next_power_of_2(group)), block, splits, stages=3)
