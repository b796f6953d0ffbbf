"""Single instructions, each with the answer that plain PyTorch gives. Every device's kernels face the same ones."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import rotate_half

from harness.backends.fused.cache import CacheFormat, PagedCache
from harness.backends.fused.formats import FP8, Matrix, int4_codes, quantize
from harness.backends.fused.instructions import Attend, Norm, Project, Rows
from harness.backends.fused.projections import Projection

ACTIVATIONS = {"silu": functional.silu, "gelu": functional.gelu}
ACTIVATIONS["gelu_tanh"] = partial(functional.gelu, approximate="tanh")
INPUT_SCALE, CACHE_SCALES = 2.0**-7, (2.0**-6, 2.0**-5)  # the first saturates a few inputs


def to_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8).double() * scale


def dequantize(matrix):
    if matrix.scales is None:
        return matrix.values.float()
    if matrix.quant != "int4":
        return matrix.values.float() * matrix.scales[:, None]
    step, offset = matrix.scales.float().split(1, -1)
    return (int4_codes(matrix) * step + offset).flatten(1)


def draw(generator, dtype, *shape):
    return torch.randn(shape, generator=generator).to(dtype)


@dataclass(frozen=True)
class Product:
    quant: str | None
    rows: int
    outputs: int = 100
    inputs: int = 384
    gate: str | None = None
    norm: bool = False
    add: bool = False
    group_size: int = 64

    def _data(self, dtype):
        normal = partial(draw, torch.Generator().manual_seed(0), dtype)
        weight = normal(self.outputs * (2 if self.gate else 1), self.inputs) * self.inputs**-0.5
        matrix = quantize(weight, self.quant, self.group_size) if self.quant else Matrix(weight)
        spare_row = 1  # it must be left alone
        source, target = normal(self.rows + spare_row, self.inputs), normal(self.rows + spare_row, self.outputs)
        return matrix, normal(len(weight)), 1 + normal(self.inputs).float() / 4, source, target

    def run(self, kernels, dtype, device="cpu"):
        matrix, bias, gain, source, target = self._data(dtype)
        projection = Projection(matrix, bias, *((INPUT_SCALE, 1 - gain) if self.quant == "fp8" else ())).to(device)
        projection.gated = bool(self.gate)
        projection.use(kernels)
        source, target = (tensor.to(device, kernels.activation_dtype(dtype)) for tensor in (source, target))
        norm = Norm(gain.to(device), 1e-2) if self.norm else None
        kernels.build([Project("", projection, source, target, norm, self.gate, self.add)])(self.rows, None)
        return target.cpu().double()

    def expected(self, dtype):
        matrix, bias, gain, source, target = self._data(dtype)
        inputs, target = source[:-1].double(), target.double()
        if self.norm:
            inputs = functional.rms_norm(inputs, [self.inputs], gain.double(), 1e-2)
        if self.quant == "fp8":
            inputs = to_fp8(inputs - (1 - gain), INPUT_SCALE)
        outputs = functional.linear(inputs, dequantize(matrix).double(), bias.double())
        if self.gate:
            gate, up = outputs.chunk(2, 1)
            outputs = ACTIVATIONS[self.gate](gate) * up
        target[:-1] = outputs + target[:-1] * self.add
        return target


@dataclass(frozen=True)
class Attention:
    """Prompts in two passes, the second on the first's cache, and then two decode steps."""

    prompts: tuple[int, ...]
    heads: int = 2
    group: int = 1
    head_dim: int = 32
    window: int | None = None
    norm: bool = False
    fp8_cache: bool = False
    page_size: int = 16

    def _data(self, dtype):
        normal = partial(draw, torch.Generator().manual_seed(0), dtype)
        angles = normal(max(self.prompts) + 2, self.head_dim // 2).float().repeat(1, 2)
        gains = 1 + normal(2, self.head_dim).float() / 4
        sequences = [normal(length + 2, self.heads * (self.group + 2), self.head_dim) for length in self.prompts]
        return sequences, torch.stack([angles.cos(), angles.sin()], 1), gains

    def run(self, kernels, dtype, device="cpu"):
        sequences, rotary, gains = self._data(dtype)
        scales = [CACHE_SCALES] if self.fp8_cache else None
        form = CacheFormat(1, self.heads, self.head_dim, self.page_size, FP8 if self.fp8_cache else dtype, scales)
        lengths = [len(sequence) for sequence in sequences]
        cache = PagedCache(form, sum(map(form.pages_for, lengths)), len(lengths), max(lengths), torch.device(device))
        cache.assign(lengths)
        norms = [Norm(gain.to(device), 1e-2) if self.norm else None for gain in gains]
        outputs = [[] for _ in sequences]
        for step in range(4):
            spans = [range(*[0, n // 3, n, n + 1, n + 2][step : step + 2]) for n in self.prompts]
            source = torch.cat(
                [sequence[span.start : span.stop] for sequence, span in zip(sequences, spans, strict=True)]
            )
            source = source.flatten(1).to(device, kernels.activation_dtype(dtype))
            target = source.new_full((len(source), self.heads * self.group * self.head_dim), torch.nan)
            counts, ints = [len(span) for span in spans], {"dtype": torch.int32, "device": device}
            positions = torch.tensor([position for span in spans for position in span], **ints)
            rows = Rows(positions, torch.tensor([0, *counts], **ints).cumsum(0).int(), max(counts))
            attend = Attend(source, target, cache, 0, 0.2, self.window, rotary.to(device), *norms)
            kernels.build([attend])(len(rows), rows)
            for found, part in zip(outputs, target.split(counts), strict=True):
                found.append(part)
        return torch.cat([part for found in outputs for part in found]).cpu().double()

    def expected(self, dtype):
        sequences, rotary, gains = self._data(dtype)
        outputs = []
        for sequence in sequences:
            q, k, v = sequence.double().transpose(0, 1).split([self.heads * self.group, self.heads, self.heads])
            if self.norm:
                q, k = (
                    functional.rms_norm(x, [self.head_dim], g.double(), 1e-2)
                    for x, g in zip((q, k), gains, strict=True)
                )
            cosines, sines = rotary[: len(sequence)].unbind(1)
            q, k = (x * cosines + rotate_half(x) * sines for x in (q, k))
            if self.fp8_cache:
                k, v = map(to_fp8, (k, v), CACHE_SCALES)
            distance = torch.arange(len(sequence))[:, None] - torch.arange(len(sequence))
            visible = (distance >= 0) & (distance < (self.window or len(sequence)))
            attended = functional.scaled_dot_product_attention(q, k, v, visible, scale=0.2, enable_gqa=True)
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


CASES = [
    *(
        case
        for quant in (None, "fp8", "int8", "int4")
        for case in (
            Product(quant, 1, norm=True, gate="silu"),
            Product(quant, 1, inputs=2304, add=True),
            Product(quant, 7, inputs=2304, outputs=36, norm=True, gate="gelu_tanh"),
            Product(quant, 101, add=True),
        )
    ),
    Product(None, 3, inputs=50, gate="gelu"),
    Product("int4", 1, group_size=32),
    Product("int4", 5, group_size=32),
    Product("int4", 1, group_size=128),
    Product("int4", 300, group_size=128, norm=True),
    Attention((70, 1, 16)),
    Attention((47, 30), group=3, norm=True),
    Attention((90,), heads=1, group=4, window=21),
    Attention((150, 63), heads=1, group=2, head_dim=24, page_size=64),
    Attention((40, 15), group=2, fp8_cache=True),
]
