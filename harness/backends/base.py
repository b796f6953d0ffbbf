"""What a backend is, and what its engine promises. Planning imports this, so torch appears only in annotations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from harness.config import Cell
from harness.errors import Unsupported

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PretrainedConfig, PreTrainedModel

    from harness.worker.world import World


@dataclass(frozen=True)
class Request:
    """One generate call. Both tensors are [batch, longest prompt], padded on the left, on the engine's device."""

    input_ids: Tensor
    attention_mask: Tensor
    new_tokens: int
    sampling: Mapping[str, Any] = field(default_factory=dict)  # keys of SAMPLING_OPTIONS; empty is greedy
    stop_ids: tuple[int, ...] = ()  # empty: every sequence gets exactly new_tokens


@dataclass
class Facts:
    """What really runs on this rank, read off the prepared model."""

    compute_dtype: str
    weight_bytes: int
    step_bytes: int  # the weight bytes that one decode step must read
    cache_itemsize: int
    quant: str | None = None
    sharded_fraction: float = 0.0  # this and the next: shares of the linear layers' weights
    quantized_fraction: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)  # stored in `environment`, so nothing that varies by run
    warnings: list[str] = field(default_factory=list)


class Engine(Protocol):
    """A prepared model. Both methods are called under `torch.no_grad`, with requests of any shape."""

    model: nn.Module
    facts: Facts

    def generate(self, request: Request, mark: Callable[[], None]) -> Tensor:
        """Return the new tokens, [batch, steps], calling `mark` once as each step's tokens are produced.

        On a GPU `mark` records an event and does not wait. The caller drops whatever follows a stop id.
        """

    def force(self, request: Request, tokens: Tensor, observe: Callable[[Tensor], None]) -> None:
        """Generate `tokens`, [batch, request.new_tokens], through the same prefill and decode step.

        `observe` gets each step's raw logits, [batch, vocabulary], the prefill's first, and must not keep them.
        """


@dataclass(frozen=True)
class Backend:
    """A way of running a model. A subclass's fields are its `backend.*` keys."""

    name: str = ""  # as typed, such as fused-int4
    quant: str | None = None

    devices: ClassVar[tuple[str, ...]] = ("cuda", "cpu")  # device=auto takes the first that is present
    tensor_parallel: ClassVar[bool] = False  # otherwise several ranks are replicas
    placeable: ClassVar[bool] = False  # whether `placement` applies
    loads_quantized: ClassVar[tuple[str, ...]] = ("fp8",)  # quantised checkpoints that it takes; FP8 is dequantised

    @property
    def compiled(self) -> bool:
        """Whether it specialises to shapes. Then each cell gets its own worker, and each shape is warmed up."""
        return False

    def validate(self) -> None:
        """Raise BadInput for a wrong option. It runs while planning, and must not import torch."""

    def inputs(self) -> list[str]:
        """Local files or folders whose content decides the work. A change in one makes a new cell."""
        return []

    def interpreter(self) -> str | None:
        """The Python that its workers need, if not this one. It runs while planning, and may raise Unsupported."""
        return None

    def check(self, cell: Cell, config: PretrainedConfig) -> None:
        """Raise Unsupported for a cell that it cannot run. It runs in a worker, before any weights load."""

    def start(self, cell: Cell, world: World) -> None:
        """Get the library ready. This is no part of `load_s`, so it is the place for a one-off build."""

    def load(self, cell: Cell, world: World) -> PreTrainedModel:
        from harness.worker.loading import load_model

        return load_model(cell, world)

    def prepare(self, model: PreTrainedModel, cell: Cell, world: World) -> Engine:
        raise NotImplementedError


def require_packages(backend: str, *packages: str) -> None:
    for package in packages:
        try:
            metadata.version(package)
        except metadata.PackageNotFoundError:
            raise Unsupported(
                f"backend={backend} needs {package}, which the workers' Python lacks.\nSee: harness doctor"
            ) from None


def backend_class(target: str) -> type[Backend]:
    module, _, name = target.rpartition(".")
    return getattr(import_module(module), name)


def build_backend(settings: Mapping[str, Any]) -> Backend:
    options = dict(settings)
    return backend_class(options.pop("_target_"))(**options)
