"""The engine of every backend that keeps transformers' own `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from harness.backends.base import Facts, Request


class TransformersEngine:
    def __init__(self, model: PreTrainedModel, facts: Facts, **generation: Any) -> None:
        self.model = model
        self.facts = facts
        self._generation = generation
        # Otherwise the checkpoint's end tokens, sampling and penalties would fill in whatever we leave unset.
        model.generation_config = GenerationConfig()

    def generate(self, request: Request, mark: Callable[[], None]) -> Tensor:
        never = torch.zeros(len(request.input_ids), dtype=torch.bool, device=request.input_ids.device)

        def after_token(*_: Any, **__: Any) -> Tensor:
            mark()
            return never

        return self._run(request, stopping_criteria=StoppingCriteriaList([after_token]))

    def force(self, request: Request, tokens: Tensor, observe: Callable[[Tensor], None]) -> None:
        columns = iter(tokens.split(1, dim=1))

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            observe(logits)
            return torch.zeros_like(logits).scatter_(1, next(columns).to(logits.device), 1.0)

        self._run(request, logits_processor=LogitsProcessorList([choose]))

    def _run(self, request: Request, **hooks: Any) -> Tensor:
        config = GenerationConfig(
            max_new_tokens=request.new_tokens,
            use_cache=True,
            eos_token_id=list(request.stop_ids) or None,
            pad_token_id=request.stop_ids[0] if request.stop_ids else None,
            **self._generation,
            **request.sampling,
        )
        sequences = self.model.generate(
            request.input_ids, attention_mask=request.attention_mask, generation_config=config, **hooks
        )
        return sequences[:, request.input_ids.shape[1] :]
