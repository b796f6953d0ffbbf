"""Capturing a model in this process, through the engine that workers use."""

import random
from contextlib import contextmanager
from pathlib import Path

import torch

from harness.backends.base import Facts, Request
from harness.backends.engine import TransformersEngine
from harness.capture.recording import record
from harness.config import Capture, Cell
from harness.worker.world import World

FORCED = [7, 11, 13, 17]
IDS = torch.randint(1, 512, (2, 12), generator=torch.Generator().manual_seed(0))


def capture(model, folder, input_ids=IDS, *, mask=None, rank=0, ranks=1, forced=FORCED, **options) -> Path:
    dtype = str(model.dtype).removeprefix("torch.")
    cell = Cell(dtype=dtype, capture=Capture(activations=True, **options))
    engine = TransformersEngine(model, Facts(dtype, 0, 0, 0, sharded_fraction=float(ranks > 1)))
    request = Request(input_ids, torch.ones_like(input_ids) if mask is None else mask, cell.capture.steps)
    tokens = torch.tensor([forced[: cell.capture.steps]] * len(input_ids))
    world = World(torch.device("cpu"), Path(folder), rank=rank, size=ranks)
    record(engine, request, tokens, cell, world, Path(folder), {"prompts": ["a prompt"]})
    return Path(folder)


def random_linears(model, count: int, seed: int = 0) -> list[str]:
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return random.Random(seed).choices(names, k=count)


@contextmanager
def scaled(model, name: str, factor: float = 1.25):
    """One module's weight, scaled. It is replaced, so that a tied embedding stays whole."""
    module = model.get_submodule(name)
    original = module.weight
    module.weight = torch.nn.Parameter(original * factor, requires_grad=False)
    try:
        yield
    finally:
        module.weight = original
