"""BigDL-LLM's low-bit linear layers."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from harness.backends.base import Engine, require_packages
from harness.backends.deepspeed import OnShards
from harness.config import Cell, setting
from harness.errors import Unsupported, require_choice

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World

FORMATS = ("sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8")
BLOCK = 64  # a layer's input width must be a multiple of this


@dataclass(frozen=True)
class BigDL(OnShards):
    """BigDL-LLM's `optimize_model`. Whatever it does not quantise computes in float32."""

    quant: str = setting("sym_int4", f"The weight format: {', '.join(FORMATS)}.")

    def start(self, cell: Cell, world: World) -> None:
        super().start(cell, world)  # BigDL imports DeepSpeed even on one rank
        level = logging.root.level
        import_module("bigdl.llm.transformers.low_bit_linear")
        logging.root.setLevel(level)  # importing BigDL sets it to INFO

    def validate(self) -> None:
        require_choice("backend.quant", self.quant, FORMATS)

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        require_packages(self.name, "bigdl-llm")
        if cell.dtype == "float64":
            raise Unsupported("BigDL computes in float32, so it cannot run float64.\nUse dtype=float32.")
        super().check(cell, config)

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        from harness.backends.engine import TransformersEngine
        from harness.backends.facts import read_facts
        from harness.worker.loading import own_parameters

        known = self.shard(model, cell, world)
        fraction = quantize(model, self.quant)
        own_parameters(model)
        known["details"]["kernel_library"] = _loaded_library()
        return TransformersEngine(model, read_facts(model, quant=self.quant, quantized_fraction=fraction, **known))


def quantize(model: PreTrainedModel, quant: str) -> float:
    """Convert every linear layer that BigDL can run. Returns their share of this rank's linear weights."""
    from bigdl.llm import optimize_model
    from bigdl.llm.transformers.low_bit_linear import LowBitLinear

    from harness.backends.facts import converted_share, linear_sizes

    sizes = linear_sizes(model)
    # An odd width raises, and the empty layers of a rank with no KV head abort. BigDL skips by leaf name only.
    skipped = {
        name.rpartition(".")[2]
        for name, layer in model.named_modules()
        if name in sizes and (not sizes[name] or layer.weight.shape[1] % BLOCK)
    }
    optimize_model(model, low_bit=quant, optimize_llm=False, modules_to_not_convert=sorted(skipped))
    for layer in model.eval().modules():
        if isinstance(layer, LowBitLinear):
            layer.register_forward_pre_hook(_contiguous)
    fraction = converted_share(sizes, model, lambda layer: isinstance(layer, LowBitLinear))
    if not fraction:
        raise Unsupported(f"BigDL can quantise no layer of this model: input widths must be multiples of {BLOCK}.")
    return fraction


def _contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """BigDL's kernel ignores strides, and the head's input after a batch's prefill has them."""
    return (inputs[0].contiguous(),)


def _loaded_library() -> list[str]:
    """BigDL picks a build by the CPU's flags, and they differ in speed."""
    mapped = {line.rpartition("/")[2] for line in Path("/proc/self/maps").read_text().splitlines()}
    return sorted(name for name in mapped if name.startswith("libllama_"))
