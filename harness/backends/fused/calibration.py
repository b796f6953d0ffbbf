"""One pass over some text, which shows FP8 how large activations get and INT4 which inputs matter."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel

from harness.backends.fused.projections import linear_names
from harness.backends.fused.steps import cache_keyword
from harness.config import Cell
from harness.errors import BadInput
from harness.texts import builtin
from harness.worker.configs import load_tokenizer

PASSAGE_TOKENS = 256
SHARED_WORDS = 12  # a run this long in both texts is a copy, not a turn of phrase
_WORD = re.compile(r"\S{1,20}")  # bounded, because some scripts have no spaces


class Inputs:
    """What one linear layer was given. Each token counts alike: a first token's huge values would drown the rest."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._largest, self._sums, self.energy = torch.zeros(3, size, device=device)  # energy: the sums of squares
        self._weight = torch.zeros((), device=device)

    def add(self, inputs: Tensor) -> None:
        rows = inputs.flatten(0, -2).float()
        weights = 1 / rows.square().mean(1).clamp(min=1e-20)
        self._largest = self._largest.maximum(rows.abs().amax(0))
        self._sums += weights @ rows
        self.energy += weights @ rows.square()
        self._weight += weights.sum()

    @property
    def mean(self) -> Tensor:
        return self._sums / self._weight

    @property
    def reach(self) -> float:
        """A bound on how far any input was from its mean."""
        return (self._largest + self.mean.abs()).max().item()


@dataclass
class Statistics:
    inputs: dict[str, Inputs] = field(default_factory=dict)  # by linear layer
    cache: list[list[float]] = field(default_factory=list)  # by layer: the largest key and the largest value


def read_passages(
    cell: Cell, source: str | None, column: str | None, tokens: int, config: PretrainedConfig
) -> list[Tensor]:
    """About `tokens` token ids, cut into passages. A model with no tokenizer gets seeded ids."""
    tokenizer = load_tokenizer(cell.model)
    if tokenizer is None:
        if source:
            raise BadInput(
                "backend.calibration needs a tokenizer, and these random weights have none.\n"
                "Name one with model.tokenizer=, or leave backend.calibration out."
            )
        ids = torch.randint(config.vocab_size, (tokens,), generator=torch.Generator().manual_seed(cell.seed + 1))
        return list(ids.split(PASSAGE_TOKENS))
    text = _read_text(source, column, characters=16 * tokens)
    _require_unscored(cell, text)
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False).input_ids[0, :tokens]
    # A first token draws the largest activations, so each passage starts as a prompt would.
    opening = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids]
    return [torch.cat([torch.tensor(opening, dtype=torch.long), passage]) for passage in ids.split(PASSAGE_TOKENS)]


def _read_text(source: str | None, column: str | None, characters: int) -> str:
    if source is None:
        return builtin("calibration")
    from harness.texts.files import read_prompts  # it may import pyarrow

    try:
        prompts = read_prompts(source, column)
    except BadInput as error:
        raise BadInput(str(error).replace("workload.field", "backend.calibration_field")) from None
    texts = (
        prompt.text or "\n".join(str(message["content"]) for message in prompt.messages or []) for prompt in prompts
    )
    return "\n".join(texts)[:characters]


def _require_unscored(cell: Cell, text: str) -> None:
    if cell.fidelity.enabled is False:
        return
    ours, theirs = _WORD.findall(text), _WORD.findall(cell.fidelity.text or builtin("scoring"))
    length = min(SHARED_WORDS, len(theirs))
    our_runs, their_runs = (
        {" ".join(words[i : i + length]) for i in range(len(words) - length + 1)} for words in (ours, theirs)
    )
    if shared := our_runs & their_runs:
        raise BadInput(
            f'The calibration text and the scoring text share a passage ("{min(shared)[:50]}…"), '
            "which would flatter the score.\nGive backend.calibration another text."
        )


def calibrate(model: PreTrainedModel, passages: list[Tensor], progress: Callable[[], None]) -> Statistics:
    linears = {name: model.get_submodule(name) for name in linear_names(model)}
    found = Statistics({name: Inputs(linear.in_features, model.device) for name, linear in linears.items()})

    def forward(name: str, linear: nn.Linear, inputs: Tensor) -> Tensor:
        found.inputs[name].add(inputs)
        if inputs.is_cuda:
            return nn.functional.linear(inputs, linear.weight, linear.bias)
        # On many CPUs, torch's 16-bit products are ten times slower.
        bias = None if linear.bias is None else linear.bias.float()
        return nn.functional.linear(inputs.float(), linear.weight.float(), bias).to(inputs.dtype)

    for name, linear in linears.items():
        linear.forward = partial(forward, name, linear)
    extremes = []
    try:
        for passage in passages:
            cache = DynamicCache()
            output = model.model(passage[None].to(model.device), use_cache=True, **{cache_keyword(model): cache})
            found.inputs["lm_head"].add(output.last_hidden_state)
            extremes.append(
                [[layer.keys.abs().max().item(), layer.values.abs().max().item()] for layer in cache.layers]
            )
            progress()
    finally:
        for linear in linears.values():
            del linear.forward
    found.cache = torch.tensor(extremes).amax(0).tolist()
    if not all(inputs.energy.isfinite().all() for inputs in found.inputs.values()):
        raise BadInput(f"The model's activations overflow {model.dtype} on the calibration text.\nUse dtype=bfloat16.")
    return found
