"""Plain transformers."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from harness.backends.base import Backend, Engine, require_packages
from harness.config import Cell, setting
from harness.errors import BadInput, Unsupported, require_choice

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World

_FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


@dataclass(frozen=True)
class HF(Backend):
    """transformers' own `generate`, optionally compiled, or quantised by bitsandbytes."""

    quant: str | None = setting(None, "int8 or nf4, through bitsandbytes.")
    attention: str | None = setting(
        None, "eager, sdpa, flex_attention or flash_attention_2/3. By default, the model's."
    )
    compile: bool = setting(False, "Use a static cache and a compiled decode step.")

    placeable: ClassVar[bool] = True
    loads_quantized: ClassVar[tuple[str, ...]] = ("fp8", "bitsandbytes")

    @property
    def compiled(self) -> bool:
        return self.compile or self.attention == "flex_attention"

    def validate(self) -> None:
        if "sym_" in (self.quant or ""):
            raise BadInput(f"backend.quant={self.quant} is a format of BigDL's.\nAdd backend=bigdl.")
        if self.quant is not None:
            require_choice("backend.quant", self.quant, ["int8", "nf4"])
        if self.attention is not None:
            require_choice("backend.attention", self.attention, ["eager", "sdpa", "flex_attention", *_FLASH_PACKAGES])
        if self.compile and self.quant:
            raise BadInput("transformers does not compile bitsandbytes models.\nDrop backend.compile or backend.quant.")

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        from harness.worker.loading import skeleton

        if self.quant:
            require_packages(self.name, "bitsandbytes")
            if cell.dtype == "float64":
                raise Unsupported("bitsandbytes has no float64 kernels.\nUse dtype=float32 or a 16-bit dtype.")
        if (package := _FLASH_PACKAGES.get(self.attention or "")) and not find_spec(package):
            # transformers would fetch a kernel from the hub and run it.
            raise Unsupported(f"{self.attention} needs the {package} package.\nInstall it, or use sdpa.")
        if self.attention:
            try:
                skeleton(cell, attn_implementation=self.attention)
            except (ImportError, ValueError) as error:
                reason = str(error).split(". ")[0]
                raise Unsupported(f"backend.attention={self.attention} cannot run here: {reason}.") from error

    def start(self, cell: Cell, world: World) -> None:
        if self.quant:
            import_module("bitsandbytes")

    def load(self, cell: Cell, world: World) -> PreTrainedModel:
        import torch
        from transformers import BitsAndBytesConfig

        from harness.worker.loading import load_model

        options: dict[str, Any] = {"attn_implementation": self.attention} if self.attention else {}
        if self.quant:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_8bit=self.quant == "int8",
                load_in_4bit=self.quant == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=getattr(torch, cell.dtype),
                llm_int8_enable_fp32_cpu_offload=True,  # offloaded layers stay whole, and the row shows it
            )
        return load_model(cell, world, **options)

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        from harness.backends.engine import TransformersEngine
        from harness.backends.facts import read_facts

        if world.device.type == "cuda" and not any(parameter.is_cuda for parameter in model.parameters()):
            # Accelerate would run it on the CPU, and the row would name the GPU.
            raise Unsupported("placement left no layer on a GPU.\nRaise placement.max_memory, or use device=cpu.")
        facts = read_facts(model, details={"attention": model.config._attn_implementation})
        if getattr(model, "hf_quantizer", None):
            from harness.backends.bitsandbytes import add_quantization
            from harness.worker.loading import own_parameters

            own_parameters(model)
            add_quantization(facts, model, cell)
        return TransformersEngine(model, facts, **(_compile_options(model, world) if self.compile else {}))


def _compile_options(model: PreTrainedModel, world: World) -> dict[str, Any]:
    import torch
    from transformers import CompileConfig

    compilable = getattr(model, "_can_compile_fullgraph", False) or getattr(model, "_supports_static_cache", False)
    places = set(getattr(model, "hf_device_map", {}).values())
    if (
        not compilable
        or getattr(model, "hf_quantizer", None)
        or "disk" in places
        or ("cpu" in places and len(places) > 1)
    ):
        # transformers would run it uncompiled.
        raise Unsupported(
            f"transformers cannot compile this {model.config.model_type} model as stored and placed.\nUse backend=hf."
        )
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise Unsupported("torch.compile is switched off.\nUnset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE.")
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # rather than go on uncompiled
    config = CompileConfig(mode="reduce-overhead" if world.device.type == "cuda" else "default")
    config._compile_all_devices = True  # otherwise it skips compiling on a CPU
    return {"cache_implementation": "static", "compile_config": config}
