import pytest
import torch
from transformers import AutoModelForCausalLM


@pytest.fixture
def load(tiny):
    """`load(family, dtype)` is a fresh copy of a tiny model."""

    def read(family="llama", dtype="float32", **changes):
        return AutoModelForCausalLM.from_pretrained(tiny(family, **changes), dtype=getattr(torch, dtype))

    return read
