"""The paged KV cache: a pool of fixed-size pages, and a table of which sequence holds which."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class CacheFormat:
    layers: int
    heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype
    scales: Sequence[tuple[float, float]] | None = None  # for FP8: each layer's key scale and value scale

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class PagedCache:
    """`pool[layer]` is [keys and values, page, head, elements]. The kernels choose the order within a page."""

    def __init__(self, form: CacheFormat, pages: int, sequences: int, longest: int, device: torch.device) -> None:
        self.form = form
        self.heads, self.head_dim, self.page_size = form.heads, form.head_dim, form.page_size
        self.scales = form.scales or [(1.0, 1.0)] * form.layers
        self.capacity = form.pages_for(longest) * form.page_size  # the most tokens that one sequence can hold
        elements = form.page_size * -(-form.head_dim // 16) * 16  # kernels read whole vectors
        self.pool = torch.zeros(form.layers, 2, pages, form.heads, elements, dtype=form.dtype, device=device)
        self.table = torch.zeros(sequences, form.pages_for(longest), dtype=torch.int32, device=device)

    def assign(self, lengths: Sequence[int]) -> None:
        """Give each sequence the pages for its final length, in the order in which growing sequences would ask."""
        needed = np.array([self.form.pages_for(length) for length in lengths])
        held = np.arange(self.table.shape[1])[:, None] < needed
        if needed.sum() > self.pool.shape[2] or needed.max() > self.table.shape[1]:
            raise ValueError(f"Sequences of {list(lengths)} tokens do not fit the cache.")  # kernels do not check
        numbers = np.where(held, held.cumsum().reshape(held.shape) - 1, 0).astype(np.int32)
        self.table[: len(lengths)].copy_(torch.from_numpy(numbers.T))
