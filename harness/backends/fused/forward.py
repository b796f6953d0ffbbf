"""A forward pass over the paged cache: through the model's own modules, or through its layers compiled."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from harness.backends.fused.cache import PagedCache
from harness.backends.fused.family import read_gate, read_norm, read_rotary, read_window
from harness.backends.fused.instructions import Attend, Instruction, Kernels, Project, Rows

PAGED_ATTENTION = "harness_paged"


class Forward(Protocol):
    def __init__(self, model: PreTrainedModel, kernels: Kernels, cache: PagedCache, most_rows: int) -> None: ...

    def layers(self, tokens: Tensor, rows: Rows) -> Tensor:
        """The hidden state of each row."""

    def head(self, hidden: Tensor) -> Tensor:
        """The logits for some rows of the last `layers` call. The next call may overwrite them."""


class ModuleForward:
    """transformers' own forward, with our attention function plugged in."""

    def __init__(self, model: PreTrainedModel, kernels: Kernels, cache: PagedCache, most_rows: int) -> None:
        self._model, self._kernels, self._cache = model, kernels, cache
        AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
        model.config._attn_implementation = PAGED_ATTENTION

    def layers(self, tokens: Tensor, rows: Rows) -> Tensor:
        paging = (self._kernels, self._cache, rows)
        output = self._model.model(tokens[None], position_ids=rows.positions[None], use_cache=False, paging=paging)
        return output.last_hidden_state[0]

    def head(self, hidden: Tensor) -> Tensor:
        return self._model.lm_head(hidden[:, None])[:, 0]


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, paging: Any, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    kernels, cache, rows = paging
    heads = torch.cat([states[0].transpose(0, 1) for states in (query, key, value)], 1)
    source = heads.flatten(1).to(kernels.activation_dtype(query.dtype))
    target = source.new_empty(len(rows), query.shape[1] * query.shape[3])
    kernels.build([Attend(source, target, cache, module.layer_idx, scaling, read_window(module))])(len(rows), rows)
    return target.to(query.dtype)[None], None


class CompiledForward:
    """Each layer as five instructions, which work in place on a few shared buffers."""

    def __init__(self, model: PreTrainedModel, kernels: Kernels, cache: PagedCache, most_rows: int) -> None:
        self._embed = model.get_input_embeddings()
        decoder, device = model.model, cache.pool.device
        dtype, epsilon = kernels.activation_dtype(self._embed.weight.dtype), model.config.rms_norm_eps

        def buffer(width: int, rows: int = most_rows) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=device)

        first = decoder.layers[0]
        hidden, qkv = buffer(model.config.hidden_size), buffer(first.self_attn.qkv_proj.outputs)
        attended, gated = buffer(first.self_attn.o_proj.inputs), buffer(first.mlp.down_proj.inputs)
        rotary = read_rotary(model, cache.capacity, device)
        instructions: list[Instruction] = []
        for index, layer in enumerate(decoder.layers):
            attention, mlp, gate = layer.self_attn, layer.mlp, read_gate(layer.mlp.act_fn)
            q_norm, k_norm = (read_norm(getattr(attention, name, None), epsilon) for name in ("q_norm", "k_norm"))
            before = read_norm(layer.input_layernorm, epsilon)
            after = read_norm(layer.post_attention_layernorm, epsilon)
            instructions += [
                Project("qkv_proj", attention.qkv_proj, hidden, qkv, before),
                Attend(qkv, attended, cache, index, attention.scaling, read_window(attention), rotary, q_norm, k_norm),
                Project("o_proj", attention.o_proj, attended, hidden, accumulate=True),
                Project("gate_up_proj", mlp.gate_up_proj, hidden, gated, after, gate),
                Project("down_proj", mlp.down_proj, gated, hidden, accumulate=True),
            ]
        self._hidden, self._logits = hidden, buffer(model.lm_head.outputs, len(cache.table))
        self._layers = kernels.build(instructions)
        head = Project("lm_head", model.lm_head, hidden, self._logits, read_norm(decoder.norm, epsilon))
        self._head = kernels.build([head])

    def layers(self, tokens: Tensor, rows: Rows) -> Tensor:
        hidden = self._hidden[: len(rows)].copy_(self._embed(tokens))
        self._layers(len(rows), rows)
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        count = hidden.shape[0]
        if hidden.data_ptr() != self._hidden.data_ptr():
            self._hidden[:count] = hidden
        self._head(count, None)
        return self._logits[:count]
