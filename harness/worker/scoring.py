"""Fidelity: how far a backend's logits are from the reference's, on fixed passages."""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from harness.backends.base import Engine
from harness.passages import SCORED_POSITIONS
from harness.worker.job import Batch
from harness.worker.timing import make_request
from harness.worker.world import World

_SEQUENCES_AT_ONCE = 8  # bounds the float64 copies, whatever the batch


def save_reference(model: nn.Module, passages: list[list[int]], device: torch.device, path: Path) -> None:
    """Store the logits that predict each passage's last tokens, from one plain forward pass with no cache."""
    logits = [
        model(torch.tensor([passage[:-1]], device=device), use_cache=False).logits[0, -SCORED_POSITIONS:].cpu()
        for passage in passages
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    save_file({"logits": torch.stack(logits)}, draft)
    draft.replace(path)


def score(
    engine: Engine, passages: list[list[int]], batch_size: int, reference: Path | None, world: World
) -> dict[str, float]:
    """The fidelity columns. Every rank must take part, but only one needs the reference."""
    tally = _Tally(load_file(reference)["logits"], torch.tensor(passages)) if reference else None
    for first in range(0, len(passages), batch_size):
        world.phase("scoring")
        chosen = [(first + offset) % len(passages) for offset in range(batch_size)]
        batch = Batch([passages[index][:-SCORED_POSITIONS] for index in chosen], SCORED_POSITIONS)
        tokens = torch.tensor([passages[index][-SCORED_POSITIONS:] for index in chosen], device=world.device)
        if tally:
            tally.begin(torch.tensor(chosen))
        engine.force(make_request(batch, world.device), tokens, tally.add if tally else lambda logits: None)
        if tally and tally.position != SCORED_POSITIONS:
            raise RuntimeError(f"the backend gave logits for {tally.position} of {SCORED_POSITIONS} positions")
    return tally.columns() if tally else {}


class _Tally:
    """Running sums for each passage, so that one that fills more of the batch does not weigh more."""

    def __init__(self, reference: Tensor, passages: Tensor) -> None:
        self._reference = reference
        self._targets = passages[:, -SCORED_POSITIONS:]
        self._sums = torch.zeros(len(passages), 5, dtype=torch.float64)  # count, KL, agreement, and the two losses
        self._worst = 0.0

    def begin(self, chosen: Tensor) -> None:
        self._chosen, self.position = chosen, 0

    def add(self, logits: Tensor) -> None:
        if logits.shape[-1] != self._reference.shape[-1]:
            raise RuntimeError(f"the vocabulary is {logits.shape[-1]}, and the reference's {self._reference.shape[-1]}")
        for chosen, part in zip(self._chosen.split(_SEQUENCES_AT_ONCE), logits.split(_SEQUENCES_AT_ONCE), strict=True):
            actual = part.double().log_softmax(-1)
            expected = self._reference[chosen, self.position].to(actual).log_softmax(-1)
            target = self._targets[chosen, self.position, None].to(actual.device)
            terms = torch.where(expected > -torch.inf, expected.exp() * (expected - actual), 0.0)
            kl = terms.sum(-1).where(~expected.isnan().any(-1), torch.inf).nan_to_num(torch.inf, torch.inf).clamp(min=0)
            agrees = (actual.argmax(-1) == expected.argmax(-1)).double()
            losses = [
                -side.gather(1, target)[:, 0].nan_to_num(-torch.inf, neginf=-torch.inf) for side in (actual, expected)
            ]
            self._sums.index_add_(0, chosen, torch.stack([torch.ones_like(kl), kl, agrees, *losses], 1).cpu())
            self._worst = max(self._worst, float(kl.max()))
        self.position += 1

    def columns(self) -> dict[str, float]:
        kl, agreement, loss, reference_loss = (self._sums[:, 1:] / self._sums[:, :1]).mean(0)
        return {
            "kl": float(kl),
            "kl_max": self._worst,
            "top1_agreement": float(agreement),
            "perplexity": float(loss.exp()),
            "reference_perplexity": float(reference_loss.exp()),
        }
