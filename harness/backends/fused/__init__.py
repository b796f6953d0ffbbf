"""The fused backend: transformers' own model, transformed one switch at a time.

`preparing` applies the transforms, `engine` is the decode loop, and `cpu` and `gpu` hold each device's kernels.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from harness.backends.base import Backend, Engine, require_packages
from harness.config import Cell, setting
from harness.errors import BadInput, Unsupported, require_choice

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World

_NEEDS = {"compile": ("merge", "paged"), "graph": ("paged",), "fp8_cache": ("paged",)}


@dataclass(frozen=True)
class Fused(Backend):
    """Merged projections, a paged cache, compiled layers and a recorded decode step, in 16, 8 or 4 bits."""

    quant: str | None = setting(None, "fp8 (weights and activations), or int8 or int4 (weights only).")
    merge: bool = setting(True, "One product for Q, K and V, and one for gate and up.")
    paged: bool = setting(True, "A paged KV cache with our attention kernel, in place of transformers' cache.")
    compile: bool = setting(True, "Run each layer as a few fused kernels. Needs merge and paged.")
    graph: bool = setting(
        True, "One CUDA graph per decode step; on a CPU, one native call for all layers. Needs paged."
    )
    device_sampling: bool = setting(True, "Choose tokens on the GPU, rather than copy the logits to the host.")
    run_ahead: bool = setting(True, "Queue steps on the GPU with no wait for each token.")
    page_size: int = setting(64, "Tokens in a page: 16, 32, 64, 128 or 256.")
    fp8_cache: bool = setting(False, "Keep keys and values in FP8, with calibrated scales. Needs paged.")
    group_size: int = setting(64, "INT4 weights that share a step and an offset: 32, 64 or 128.")
    calibration: str | None = setting(
        None, "A text file or hub dataset to calibrate on, in place of the built-in text."
    )
    calibration_field: str | None = setting(None, "The column or key of backend.calibration that holds the text.")
    calibration_tokens: int = setting(1024, "The most tokens to calibrate on.")
    save_fp8: str | None = setting(None, "Write the FP8 weights and scales to this safetensors file.")
    load_fp8: str | None = setting(None, "Read them from this file, with no calibration and no 16-bit copy.")

    @property
    def compiled(self) -> bool:
        return True

    @property
    def calibrates(self) -> bool:
        return (self.quant in ("fp8", "int4") or self.fp8_cache) and not self.load_fp8

    def validate(self) -> None:
        if self.quant is not None:
            require_choice("backend.quant", self.quant, ["fp8", "int8", "int4"])
        require_choice("backend.page_size", str(self.page_size), ["16", "32", "64", "128", "256"])
        require_choice("backend.group_size", str(self.group_size), ["32", "64", "128"])
        if self.calibration_tokens < 1:
            raise BadInput(f"backend.calibration_tokens={self.calibration_tokens} is too few.\nUse at least 1.")
        if (self.save_fp8 or self.load_fp8) and self.quant != "fp8":
            raise BadInput("backend.save_fp8 and backend.load_fp8 are for FP8 weights.\nUse backend=fused-fp8.")
        if self.save_fp8 and self.load_fp8:
            raise BadInput("backend.save_fp8 would only copy backend.load_fp8.\nDrop one of them.")
        if self.load_fp8 and not Path(self.load_fp8).expanduser().is_file():
            raise BadInput(f"backend.load_fp8={self.load_fp8} is not a file.\nMake one with backend.save_fp8.")
        if self.calibration_field and not self.calibration:
            raise BadInput("backend.calibration_field names a field of backend.calibration.\nSet that too.")
        if self.calibration and not self.calibrates:
            raise BadInput(
                "backend.calibration would not be used: only INT4, FP8 and the FP8 cache calibrate, and not when "
                "loaded from a file.\nLeave it out."
            )

    def inputs(self) -> list[str]:
        return [str(Path(path).expanduser()) for path in (self.calibration, self.load_fp8) if path]

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        # Unsupported rather than bad input, so that a sweep over every switch still runs the cells that make sense.
        for switch, needed in _NEEDS.items():
            if getattr(self, switch) and (missing := [name for name in needed if not getattr(self, name)]):
                raise Unsupported(
                    f"backend.{switch} needs backend.{missing[0]}.\n"
                    f"Add backend.{switch}=false, or start from backend=fused-merged or backend=fused-paged."
                )
        if cell.dtype == "float64" and (self.paged or self.quant):
            raise Unsupported("fused has no float64 kernels.\nUse dtype=float32, or backend=fused-merged.")
        if cell.capture.activations and (self.compile or (self.graph and cell.device == "cuda")):
            raise Unsupported("Compiled layers and graphs run no modules to capture.\nUse backend=fused-paged.")
        if cell.device == "cuda" and not find_spec("triton"):
            raise Unsupported("fused needs Triton on a GPU.\nInstall a CUDA build of torch, which brings it.")
        if cell.device == "cpu":
            require_packages(self.name, "numba")
        # Earlier releases divide a model among its modules differently, such as Gemma's embedding scale.
        if tuple(map(int, version("transformers").split(".")[:2])) < (5, 17):
            raise Unsupported("fused needs transformers 5.17 or later.\nUse another `python`, or backend=hf.")
        from harness.backends.fused.preparing import check

        check(self, cell, config)

    def load(self, cell: Cell, world: World) -> PreTrainedModel:
        from harness.backends.fused import fp8_file

        return fp8_file.load(Path(self.load_fp8), cell, world.device) if self.load_fp8 else super().load(cell, world)

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        from harness.backends.fused.instructions import kernels_for
        from harness.backends.fused.preparing import prepare

        return prepare(self, model, cell, world, kernels_for(world.device, self.graph))
