"""Reading what really runs off a prepared model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from harness.backends.base import Facts


def read_facts(model: nn.Module, **known: Any) -> Facts:
    """The facts that a model's tensors show. `known` adds to them, and overrides them."""
    embedding = model.get_input_embeddings().weight  # type: ignore[operator]
    tensors = [*model.parameters(), *model.buffers()]
    weight_bytes = tensor_bytes(tensors)
    # A step looks up one row of the embedding. It reads all of it only if the head shares it.
    users = sum(_key(other) == _key(embedding) for _, other in model.named_parameters(remove_duplicate=False))
    shown = {
        "compute_dtype": dtype_name(embedding.dtype),
        "weight_bytes": weight_bytes,
        "step_bytes": weight_bytes - (embedding.nbytes if users == 1 else 0),
        "cache_itemsize": embedding.itemsize,
    }
    return Facts(**(shown | known))


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Their size, counting tied tensors once."""
    return sum({_key(tensor): tensor.nbytes for tensor in tensors}.values())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def linear_sizes(model: nn.Module) -> dict[str, int]:
    """The number of weights in each linear layer, whatever class a library has given it."""
    weights = {
        name: getattr(module, "weight", None)
        for name, module in model.named_modules()
        if "embedding" not in type(module).__name__.lower()
    }
    sizes = {name: weight.numel() for name, weight in weights.items() if getattr(weight, "ndim", 0) == 2}  # type: ignore[union-attr]
    # A mixture's experts are stacked in three dimensions.
    return sizes | {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.ndim == 3}


def converted_share(sizes: dict[str, int], model: nn.Module, converted: Callable[[nn.Module], bool]) -> float:
    """The share of the weights in `sizes` whose layers now pass `converted`."""
    modules = dict(model.named_modules())
    done = sum(size for name, size in sizes.items() if name in modules and converted(modules[name]))
    return done / sum(sizes.values())


def _key(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.is_meta else tensor.data_ptr()  # offloaded tensors have no address
