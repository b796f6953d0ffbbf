"""The hooks that record each module's inputs and outputs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.capture.layout import LOGITS, Call
from harness.checkpoints.tensorfile import DTYPE_CODES, TensorWriter
from harness.worker.world import World


class Recorder:
    """Writes each tensor as it passes, before a later operation can change it in place."""

    def __init__(self, writer: TensorWriter, world: World) -> None:
        self.calls: list[Call] = []
        self._writer, self._world = writer, world
        self._step = 0
        self._counts: Counter[str] = Counter()
        self._running: list[int] = []

    def watching(self, modules: Mapping[str, nn.Module]) -> ExitStack:
        hooks = ExitStack()
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
        return hooks

    def end_step(self, logits: Tensor) -> None:
        self._enter(LOGITS, None, (), {})
        self._leave(LOGITS, None, (), logits)
        self._step += 1
        self._counts.clear()
        self._world.phase("capture")

    def _enter(self, name: str, module: nn.Module | None, args: tuple, kwargs: dict[str, Any]) -> None:
        if _is_tracing():
            return
        call = Call(self._step, name, self._counts[name], self._running[-1] if self._running else None)
        self._counts[name] += 1
        self._running.append(len(self.calls))
        self.calls.append(call)
        call.inputs = self._write(call, "input", dict(enumerate(args)) | kwargs)

    def _leave(self, name: str, module: nn.Module | None, args: tuple, output: Any) -> None:
        if not _is_tracing() and self._running and self.calls[self._running[-1]].module == name:
            call = self.calls[self._running.pop()]
            call.outputs = self._write(call, "output", output)

    def _write(self, call: Call, root: str, value: Any) -> list[str]:
        tensors = dict(tensors_in(value, root))
        for path, tensor in tensors.items():
            self._writer.add(call.key(path), tensor)
        return list(tensors)


def _is_tracing() -> bool:
    """Whether tensors have no values yet, because a graph is being built."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.dtype in DTYPE_CODES and not value.is_meta and value.layout == torch.strided:
            yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}/{key}")
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in({item.name: getattr(value, item.name) for item in fields(value)}, path)
