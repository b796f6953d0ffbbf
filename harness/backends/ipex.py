"""Intel Extension for PyTorch, which runs in an environment of its own."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from harness.backends.base import Engine, require_packages
from harness.backends.deepspeed import OnShards
from harness.config import Cell, digest
from harness.errors import Unsupported
from harness.folders import cache_folder

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World

PACKAGE = "intel-extension-for-pytorch"
REQUIREMENTS = (
    "torch==2.8.0",
    f"{PACKAGE}==2.8.0",
    "transformers==4.51.3",  # 4.52 breaks ipex.llm.optimize
    "accelerate==1.16.0",
    "deepspeed==0.20.4",
    "ninja==1.13.2",
    "py-cpuinfo==9.0.0",
)


def environment_folder() -> Path:
    return cache_folder("environments") / f"ipex-{digest(REQUIREMENTS)}"


def ready_marker() -> Path:
    """Written last, so that a half-built environment never looks usable."""
    return environment_folder() / "ready"


@dataclass(frozen=True)
class IPEX(OnShards):
    """`ipex.llm.optimize`: fused, traced decoder layers."""

    @property
    def compiled(self) -> bool:
        return True  # TorchScript specialises its trace during the first calls

    def interpreter(self) -> str:
        if not ready_marker().exists():
            raise Unsupported("IPEX needs its own environment, which is not set up.\nRun: harness setup ipex")
        return str(environment_folder() / "bin" / "python")

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        import torch

        require_packages(self.name, PACKAGE)
        # From metadata, because under another torch the import itself crashes.
        if version(PACKAGE).split(".")[:2] != version("torch").split(".")[:2]:
            raise Unsupported(
                f"IPEX {version(PACKAGE)} cannot run on torch {version('torch')}.\nRun: harness setup ipex"
            )
        runnable = {
            "float32": True,
            "bfloat16": torch.ops.mkldnn._is_mkldnn_bf16_supported(),
            "float16": torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        }
        if not runnable.get(cell.dtype):
            raise Unsupported(f"IPEX has no {cell.dtype} kernels for this CPU.\nUse dtype=float32.")
        super().check(cell, config)

    def start(self, cell: Cell, world: World) -> None:
        super().start(cell, world)
        import_module("intel_extension_for_pytorch")

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        import intel_extension_for_pytorch as ipex
        import torch

        from harness.backends.engine import TransformersEngine
        from harness.backends.facts import read_facts
        from harness.worker.loading import own_parameters

        known = self.shard(model, cell, world)
        own_parameters(model)
        facts = read_facts(model, **known)  # now, since IPEX repacks the same weights out of sight
        model.config.architectures = [type(model).__name__]  # IPEX picks its layers by this
        model.config.use_cache = True
        model.config.lm_head_generation = True  # or a prefill runs the head on every position, unlike transformers'
        model = ipex.llm.optimize(model, dtype=getattr(torch, cell.dtype), inplace=True)
        classes = [type(module).__name__ for module in model.modules()]
        facts.details |= {
            "fused_layers": classes.count("_IPEXDecoderLayerCPU"),
            "traced": hasattr(model, "trace_graph"),
        }
        if not any(name.startswith("_IPEX") for name in classes):
            raise Unsupported(f"IPEX optimises nothing in a {model.config.model_type} model.\nUse backend=hf.")
        if not facts.details["fused_layers"]:
            facts.warnings.append("IPEX replaced this model's linear layers only, and fused no decoder layer")
        return TransformersEngine(model, facts)
