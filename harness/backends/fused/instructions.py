"""The two operations that a decoder is made of, and what a device's kernels promise to do with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from harness.backends.fused.cache import PagedCache
    from harness.backends.fused.projections import Projection

# Kernels know a gate by its place here, counting from 1.
GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


@dataclass(frozen=True)
class Norm:
    """RMSNorm: x / sqrt(mean(x²) + epsilon) × gain."""

    gain: Tensor  # float32
    epsilon: float


@dataclass(frozen=True)
class Project:
    """target = projection(norm(source)), row by row.

    With a gate, the projection's first half is activated and multiplies its second half.
    """

    name: str
    projection: Projection
    source: Tensor
    target: Tensor
    norm: Norm | None = None
    gate: str | None = None
    accumulate: bool = False  # add to the target: the residual connection

    @property
    def gate_code(self) -> int:
        return list(GATES).index(self.gate) + 1 if self.gate else 0


@dataclass(frozen=True)
class Attend:
    """Norm and rotate each row's queries and keys, cache its keys and values, and attend causally to the cache.

    A row of `source` holds every query head, then every key head, then every value head. It may be overwritten.
    """

    source: Tensor
    target: Tensor
    cache: PagedCache
    layer: int
    scaling: float
    window: int | None = None
    rotary: Tensor | None = None  # float32 cosines and sines, [positions, 2, head_dim]
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    name: str = "attention"

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.target.shape[1] // (self.cache.heads * self.cache.head_dim)


@dataclass(frozen=True)
class Rows:
    """The tokens of one forward pass, with no padding: each sequence's rows follow the previous sequence's."""

    positions: Tensor  # int32, [rows]; consecutive within a sequence
    starts: Tensor  # int32, [sequences + 1]: each sequence's first row, then the number of rows
    longest: int  # the most rows that one sequence has

    def __len__(self) -> int:
        return self.positions.shape[0]


Instruction = Project | Attend
# Runs its instructions on the first `count` rows of their tensors. Only attention needs the rows described.
Program = Callable[[int, Rows | None], None]


class Kernels(Protocol):
    name: str
    most_rows: int  # longer prefills are cut into passes of about this many rows
    native_fp8: bool

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the instructions' tensors, for a model of this dtype."""

    def arithmetic(self, quant: str | None, dtype: torch.dtype, batch_size: int) -> str:
        """What the projections multiply in, for the row's `compute_dtype`."""

    def pack(self, projection: Projection) -> None:
        """Rearrange the projection's weights, in place, as these kernels read them."""

    def build(self, instructions: Sequence[Instruction]) -> Program: ...


def kernels_for(device: torch.device, whole_programs: bool = True) -> Kernels:
    """`whole_programs` lets a CPU run a program in one native call, as a CUDA graph does for a GPU."""
    if device.type == "cuda":
        from harness.backends.fused.gpu.kernels import TritonKernels

        return TritonKernels(device)
    from harness.backends.fused.cpu.kernels import NumbaKernels

    return NumbaKernels(whole_programs)
