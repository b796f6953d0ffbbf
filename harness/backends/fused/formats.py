"""Weight formats, in the layout that files and GPU kernels use. Every format is quantised row by row."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Calibration text never shows the largest value. Being a floating-point format, FP8 loses nothing by leaving room.
FP8_HEADROOM = 2.0
CLIPPINGS = (1.0, 0.92, 0.84, 0.76, 0.68)  # the shares of a group's range that INT4 tries to cover
REFITS = 2


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, [outputs, inputs].

    | quant | values                        | scales                                            |
    |-------|-------------------------------|---------------------------------------------------|
    | None  | the model's dtype             | none                                              |
    | fp8   | float8_e4m3fn                 | float32, [outputs]                                |
    | int8  | int8                          | float32, [outputs]                                |
    | int4  | uint8, [outputs, inputs / 2]  | bfloat16 (step, offset), [outputs, groups, 2]     |

    A weight is its value times its output's scale or, in INT4, its code times the step plus the offset.
    An INT4 group's first half is in the low nibbles of its bytes, and its second half in the high nibbles.
    """

    values: Tensor
    scales: Tensor | None = None
    quant: str | None = None


def int4_codes(matrix: Matrix) -> Tensor:
    """The codes from 0 to 15, as [outputs, groups, group size]."""
    assert matrix.scales is not None
    pairs = matrix.values.view(*matrix.scales.shape[:2], -1)
    return torch.cat([pairs & 15, pairs >> 4], -1)


def concatenate(parts: list[Matrix]) -> Matrix:
    scales = [part.scales for part in parts if part.scales is not None]
    return Matrix(torch.cat([part.values for part in parts]), torch.cat(scales) if scales else None, parts[0].quant)


def fp8_scale(largest: float) -> float:
    """The static scale for activations whose largest magnitude in calibration was `largest`."""
    return float(torch.tensor(max(largest, 1e-12) * FP8_HEADROOM / FP8_MAX))  # as a file would store it


def quantize(weight: Tensor, quant: str, group_size: int = 64, energy: Tensor | None = None) -> Matrix:
    """`energy` is each input's mean square. INT4 keeps the error small where that is large."""
    # Slices stay in a CPU's cache, and bound the memory that a GPU needs beside the model.
    rows = max(1, (2**25 if weight.is_cuda else 2**18) // weight.shape[1])
    slices = (part.float() for part in weight.split(rows))
    if quant == "int4":
        energy = torch.ones_like(weight[0], dtype=torch.float32) if energy is None else energy
        return concatenate([_to_int4(part, group_size, energy) for part in slices])
    return concatenate([_to_8_bits(part, quant) for part in slices])


def _to_8_bits(weight: Tensor, quant: str) -> Matrix:
    scales = weight.abs().amax(1).clamp(min=1e-12) / (FP8_MAX if quant == "fp8" else 127)
    scaled = weight / scales[:, None]
    values = scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8) if quant == "fp8" else scaled.round().to(torch.int8)
    return Matrix(values, scales, quant)


def _to_int4(weight: Tensor, group_size: int, energy: Tensor) -> Matrix:
    groups = weight.view(len(weight), -1, group_size)
    importance = energy.view(-1, group_size) + 1e-3 * energy.median() + 1e-20
    step, offset = _choose_grid(groups, importance / importance.sum(-1, keepdim=True))
    scales = torch.cat([step, offset], -1).bfloat16()
    low, high = _nearest_codes(groups, *scales.float().split(1, -1)).to(torch.uint8).chunk(2, -1)
    return Matrix((low | high << 4).flatten(1), scales, "int4")


def _choose_grid(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's step and offset: try each clipping, refit it by weighted least squares, and keep the best."""

    def mean(values: Tensor) -> Tensor:
        return (values * importance).sum(-1, keepdim=True)

    low, high, centre = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True), mean(groups)
    centred = groups - centre
    variance = mean(centred.square())
    best_step, best_offset, least = (high - low) / 15, low, torch.full_like(low, torch.inf)
    for share in CLIPPINGS:
        step, offset = (high - low) * share / 15, centre + (low - centre) * share
        for _ in range(REFITS):
            codes = _nearest_codes(groups, step, offset)
            middle = mean(codes)
            covariance, spread = mean(codes * centred), mean(codes.sub_(middle).square_())
            step = torch.where(spread > 1e-6, covariance / spread, step)
            offset = centre - step * middle
        error = variance - 2 * step * covariance + step.square() * spread
        better = error < least
        best_step, best_offset = step.where(better, best_step), offset.where(better, best_offset)
        least = error.where(better, least)
    return best_step, best_offset


def _nearest_codes(groups: Tensor, step: Tensor, offset: Tensor) -> Tensor:
    return (groups - offset).div_(step.clamp(min=1e-30)).round_().clamp_(0, 15)
