"""Linear layers in any weight format, and the transforms that quantise and merge a model's own."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from harness.backends.fused.formats import Matrix, concatenate
from harness.backends.fused.instructions import Kernels, Project

# Projections of one input, by the name of the projection that replaces them.
MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Projection(nn.Module):
    """A linear layer. It runs on torch's matrix product until `use` hands it to our kernels."""

    weight: Tensor
    weight_scale: Tensor | None
    bias: Tensor | None
    input_shift: Tensor | None

    def __init__(
        self, matrix: Matrix, bias: Tensor | None = None, input_scale: float = 1.0, input_shift: Tensor | None = None
    ) -> None:
        """FP8 rounds (input - input_shift) / input_scale. Its bias then holds the shift's exact product too."""
        super().__init__()
        self.quant = matrix.quant
        self.input_scale = input_scale
        self.register_buffer("input_shift", input_shift)
        self.outputs = len(matrix.values)
        self.inputs = matrix.values.shape[1] * (2 if matrix.quant == "int4" else 1)
        grouped = matrix.quant == "int4" and matrix.scales is not None
        self.group_size = self.inputs // matrix.scales.shape[1] if grouped else 0  # type: ignore[union-attr]
        self.register_buffer("weight", matrix.values)
        self.register_buffer("weight_scale", matrix.scales)
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.gated = False  # whether its halves are a gate and what the gate multiplies
        self._kernels: Kernels | None = None

    @property
    def matrix(self) -> Matrix:
        assert self._kernels is None, "packed weights have the kernels' own layout"
        return Matrix(self.weight, self.weight_scale, self.quant)

    def use(self, kernels: Kernels) -> None:
        if self.bias is not None:
            self.bias = self.bias.to(torch.float32, copy=True)  # the original may keep the checkpoint mapped
        kernels.pack(self)
        self._kernels = kernels

    def forward(self, inputs: Tensor) -> Tensor:
        if self._kernels is None:
            # With strided inputs, torch would multiply a weight that needs no gradient once for each sequence.
            return nn.functional.linear(inputs.contiguous(), self.weight, self.bias)
        source = inputs.reshape(-1, self.inputs).to(self._kernels.activation_dtype(inputs.dtype)).contiguous()
        target = source.new_empty(len(source), self.outputs)
        self._kernels.build([Project("projection", self, source, target)])(len(source), None)
        return target.to(inputs.dtype).view(*inputs.shape[:-1], -1)


class Part(nn.Module):
    """Stands where a merged projection was. The first part to be called runs the product for all of them."""

    def __init__(self, run: Callable[[Tensor], Tensor] | None, sizes: list[int], waiting: list[Tensor]) -> None:
        super().__init__()
        self._run, self._sizes, self._waiting = run, sizes, waiting

    def forward(self, inputs: Tensor) -> Tensor:
        if self._run is not None:
            self._waiting[:] = self._run(inputs).split(self._sizes, -1)
        return self._waiting.pop(0)


def linear_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


def projections(model: nn.Module) -> Iterator[tuple[str, Projection]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Projection))


def replace_linears(model: nn.Module, convert: Callable[[str, nn.Linear], Projection]) -> None:
    """One at a time, so that each original is freed before the next is converted."""
    for name in linear_names(model):
        model.set_submodule(name, convert(name, model.get_submodule(name)))  # type: ignore[arg-type]


def merge_projections(model: nn.Module) -> None:
    for parent in [module for module in model.modules() if not isinstance(module, Projection)]:
        for merged_name, names in MERGED.items():
            if hasattr(parent, names[0]):
                _merge(parent, merged_name, names)


def _merge(parent: nn.Module, merged_name: str, names: tuple[str, ...]) -> None:
    parts: list[Projection] = [getattr(parent, name) for name in names]
    biases = [part.bias for part in parts if part.bias is not None]
    bias = torch.cat(biases) if biases else None
    merged = Projection(concatenate([part.matrix for part in parts]), bias, parts[0].input_scale, parts[0].input_shift)
    merged.gated = merged_name == "gate_up_proj"
    parent.add_module(merged_name, merged)
    sizes = [part.outputs for part in parts]
    waiting: list[Tensor] = []
    for name in names:
        parent.add_module(name, Part(merged.__call__ if name == names[0] else None, sizes, waiting))
