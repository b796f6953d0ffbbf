"""DeepSpeed's inference engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from harness.backends.base import Backend, Engine, require_packages
from harness.config import Cell
from harness.errors import BadInput

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World


@dataclass(frozen=True)
class DeepSpeed(Backend):
    """AutoTP tensor parallelism, through `init_inference`."""

    tensor_parallel: ClassVar[bool] = True

    def validate(self) -> None:
        if self.quant:
            raise BadInput(f"backend={self.name} does not quantise.\nDrop backend.quant, or use backend=bigdl.")

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        require_packages(self.name, "deepspeed")
        from harness.backends.sharding import check_shardable

        check_shardable(cell)

    def start(self, cell: Cell, world: World) -> None:
        from harness.backends.sharding import connect

        if world.size > 1:
            connect(world)

    def load(self, cell: Cell, world: World) -> PreTrainedModel:
        from harness.worker.loading import load_mapped

        return load_mapped(cell, world) if world.size > 1 else super().load(cell, world)

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        from harness.backends.engine import TransformersEngine
        from harness.backends.facts import read_facts
        from harness.backends.sharding import shard

        sharding = shard(model, cell, world)
        return TransformersEngine(model, read_facts(model, **sharding))


@dataclass(frozen=True)
class OnShards(DeepSpeed):
    """A CPU library that replaces linear layers, applied to DeepSpeed's shards when there are several ranks."""

    devices: ClassVar[tuple[str, ...]] = ("cpu",)

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        if cell.ranks != 1:
            super().check(cell, config)

    def shard(self, model: PreTrainedModel, cell: Cell, world: World) -> dict[str, Any]:
        if world.size == 1:
            return {"details": {}}
        from harness.backends.sharding import shard

        # AutoTP's head slices its input, and the library's replacement would drop that slice.
        return shard(model, cell, world, keep_head_whole=True)
