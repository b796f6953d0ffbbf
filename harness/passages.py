"""Cutting token ids into built-in prompts and scoring passages."""

import random
from collections.abc import Sequence
from itertools import chain, cycle, islice

from harness.errors import BadInput

PASSAGES = 4
SCORED_POSITIONS = 32  # of each passage, the prefill's included
CONTEXT_TOKENS = 48  # before them, so that decoding crosses a 64-token page


def cut_prompts(ids: list[int], starts: Sequence[int], prefix: list[int], count: int, length: int) -> list[list[int]]:
    """`count` different prompts of exactly `length` tokens. They begin at `starts` while those last."""
    prompts: dict[tuple[int, ...], None] = {}
    for start in chain(starts, range(len(ids))):
        prompts[tuple(islice(chain(prefix, ids[start:], cycle(ids)), length))] = None
        if len(prompts) == count:
            break
    return [list(prompt) for prompt in islice(cycle(prompts), count)]


def cut_passages(ids: list[int], prefix: list[int], window: int | None) -> list[list[int]]:
    """Passages spread evenly over a text, no two of which score the same position."""
    length = min(CONTEXT_TOKENS + SCORED_POSITIONS, window or 2**31) - len(prefix)
    if length <= SCORED_POSITIONS:
        raise BadInput(f"This model's {window} positions are too few to score.\nAdd fidelity.enabled=false.")
    needed = length + (PASSAGES - 1) * SCORED_POSITIONS
    if len(ids) < needed:
        raise BadInput(f"The text to score on has {len(ids)} tokens.\nGive one of at least {needed}.")
    stride = (len(ids) - length) // (PASSAGES - 1)
    return [prefix + ids[index * stride :][:length] for index in range(PASSAGES)]


def seeded_ids(vocabulary: int, seed: int, purpose: str, count: int = 4096) -> list[int]:
    """Stands in for text where random weights come with no tokenizer."""
    return random.Random(f"{seed} {purpose}").choices(range(vocabulary), k=count)
