"""Rearranging weights into the panels that tiles read."""

import contextlib
import mmap

import torch
from torch import Tensor

from harness.backends.fused.cpu.tiles import LANES
from harness.backends.fused.formats import Matrix, int4_codes

BLOCK_BYTES = 2**26


def to_panels(matrix: Matrix, gated: bool, paired: bool) -> Tensor:
    """Bytes, [panels, size], in the layouts that `tiles` describes. INT4's steps and offsets go in with its codes."""
    if matrix.quant == "int4":
        assert matrix.scales is not None
        # Of every eight inputs, the even ones go to a word's low half and the odd ones to its high half.
        codes = int4_codes(matrix).unflatten(2, (-1, 4, 2)).transpose(3, 4)
        words = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(2)
        units = torch.cat([words, matrix.scales.view(torch.uint8)], 2).view(torch.int32).flatten(1)
    else:
        unit = matrix.values.itemsize * (2 if paired or matrix.quant == "int8" else 1)
        units = matrix.values.contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[unit])
    halves = units.unflatten(0, (2 if gated else 1, -1))
    if spare := -halves.shape[1] % LANES:
        halves = torch.nn.functional.pad(halves, (0, 0, 0, spare))
    panels = halves.unflatten(1, (-1, LANES)).permute(1, 0, 3, 2).contiguous()
    return panels.view(torch.uint8).flatten(0, 1).flatten(1)


def from_panels(panels: Tensor, outputs: int, gated: bool) -> Tensor:
    """Unquantised weights again, transposed: [inputs, outputs]."""
    halves = 2 if gated else 1
    columns = panels.view(-1, halves, panels.shape[1] // LANES, LANES).permute(2, 1, 0, 3).flatten(2)
    return columns[:, :, : outputs // halves].flatten(1)


class Arena:
    """Weights laid end to end in huge pages: a step reads them all, and small pages would cost a walk every 4 KB."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, data: Tensor) -> Tensor:
        size = -(-data.numel() // 64) * 64
        if size > len(self._free):
            block = mmap.mmap(-1, max(size, BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # the system has none
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(block, dtype=torch.uint8)
        kept, self._free = self._free[: data.numel()], self._free[size:]
        return kept.view(data.shape).copy_(data)
