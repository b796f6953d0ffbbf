"""Prefill and the decode step, over transformers' own cache or over the paged one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.backends.base import Request
from harness.backends.fused.cache import CacheFormat, PagedCache
from harness.backends.fused.forward import Forward
from harness.backends.fused.instructions import Kernels, Rows


class Steps(Protocol):
    """Both return logits, [batch, vocabulary], that the next call may overwrite."""

    def prefill(self, request: Request) -> Tensor: ...

    def decode(self, tokens: Tensor) -> Tensor: ...


def cache_keyword(model: PreTrainedModel) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class StockSteps:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._keyword = model, cache_keyword(model)
        self._cache: Any = None

    def prefill(self, request: Request) -> Tensor:
        self._cache, self._mask = None, request.attention_mask
        self._padded = not self._mask.all()
        return self._run(request.input_ids, (self._mask.cumsum(1) - 1).clamp(min=0))

    def decode(self, tokens: Tensor) -> Tensor:
        positions = self._mask.sum(1, keepdim=True)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None], positions)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Given a mask, transformers waits for the device at every step to see whether it hides anything.
        inputs = {"attention_mask": self._mask if self._padded else None, self._keyword: self._cache}
        output = self._model(tokens, position_ids=positions, use_cache=True, logits_to_keep=1, **inputs)
        self._cache = output[self._keyword]
        return output.logits[:, -1]


class Room(NamedTuple):
    sequences: int = 0
    longest: int = 0
    pages: int = 0
    rows: int = 0


class PagedSteps:
    """Its buffers only ever grow, so a shape that has run once runs again with nothing to build or record."""

    def __init__(
        self, model: PreTrainedModel, kernels: Kernels, form: CacheFormat, forward: type[Forward], cuda_graph: bool
    ) -> None:
        self._new_forward = partial(forward, model, kernels)
        self._form, self._most_rows, self._cuda_graph = form, kernels.most_rows, cuda_graph
        self._device = model.get_input_embeddings().weight.device
        self._room = Room()
        self._cache: PagedCache
        self._forward: Forward
        self._decoders: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}  # by batch size

    def prefill(self, request: Request) -> Tensor:
        real = request.attention_mask.cpu().numpy().astype(bool)
        batch, width = real.shape
        lengths = real.sum(1)
        columns = min(width, max(1, self._most_rows // batch))
        self._reserve((lengths + request.new_tokens - 1).tolist(), batch * columns)
        tokens, positions = request.input_ids.cpu().numpy(), real.cumsum(1) - 1
        passes = []
        for start in range(0, width, columns):
            part = np.s_[:, start : start + columns]
            if (counts := real[part].sum(1)).any():
                starts = np.append(0, counts.cumsum())
                rows = Rows(self._send(positions[part][real[part]]), self._send(starts), int(counts.max()))
                passes.append((self._send(tokens[part][real[part]]), rows))
        self._positions[:batch] = self._send(lengths)
        for part_tokens, rows in passes:
            hidden = self._forward.layers(part_tokens, rows)
        # Padding is on the left, so the last pass holds every sequence's last token.
        return self._forward.head(hidden.index_select(0, rows.starts[1:] - 1))

    def decode(self, tokens: Tensor) -> Tensor:
        inputs, step = self._decoders[tokens.shape[0]]
        inputs.copy_(tokens)
        return step()

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device)

    def _reserve(self, lengths: list[int], rows: int) -> None:
        needed = Room(len(lengths), max(lengths), sum(map(self._form.pages_for, lengths)), rows)
        room = Room(*map(max, self._room, needed))
        batches = {*self._decoders, len(lengths)}
        if room != self._room:
            self._grow(room)
        for batch in batches - set(self._decoders):
            self._decoders[batch] = self._build_decoder(batch)
        self._cache.assign(lengths)

    def _grow(self, room: Room) -> None:
        if self._room.pages:  # free the old buffers first
            self._room = Room()
            self._decoders.clear()
            del self._cache, self._forward
        cache = PagedCache(self._form, room.pages, room.sequences, room.longest, self._device)
        self._forward = self._new_forward(cache, room.rows)
        self._positions = torch.zeros(room.sequences, dtype=torch.int32, device=self._device)
        self._cache, self._room = cache, room

    def _build_decoder(self, batch: int) -> tuple[Tensor, Callable[[], Tensor]]:
        tokens = torch.zeros(batch, dtype=torch.long, device=self._device)
        rows = Rows(self._positions[:batch].zero_(), self._send(np.arange(batch + 1)), longest=1)
        forward = self._forward

        def step() -> Tensor:
            logits = forward.head(forward.layers(tokens, rows))
            rows.positions.add_(1)
            return logits

        return tokens, _record(step) if self._cuda_graph else step


def _record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The step as one CUDA graph."""
    step()  # compiles its kernels, which cannot happen while recording
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step()

    def replay(_keep_alive: Callable[[], Tensor] = step) -> Tensor:  # the graph holds its tensors' addresses only
        graph.replay()
        return logits

    return replay
