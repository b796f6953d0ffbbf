"""What a model that bitsandbytes has quantised really holds."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from transformers import PreTrainedModel

from harness.backends.base import Facts
from harness.backends.facts import converted_share, linear_sizes, tensor_bytes
from harness.config import Cell
from harness.errors import Unsupported
from harness.worker.loading import skeleton


def add_quantization(facts: Facts, model: PreTrainedModel, cell: Cell) -> None:
    layers: list[Any] = [module for module in model.modules() if isinstance(module, Linear4bit | Linear8bitLt)]
    if not layers:
        raise Unsupported("bitsandbytes quantised no layer of this model as placed.\nRaise placement.max_memory.")
    facts.quant = "int8" if isinstance(layers[0], Linear8bitLt) else layers[0].weight.quant_type
    if (asked := cell.backend.get("quant")) not in (None, facts.quant):
        raise Unsupported(f"This checkpoint is already {facts.quant}, so it cannot be {asked}.\nUse backend=hf.")
    facts.quantized_fraction = converted_share(linear_sizes(skeleton(cell)), model, set(layers).__contains__)
    if facts.quant == "int8":
        facts.compute_dtype = "int8"
    elif _repacks_for_bfloat16(layers):
        facts.compute_dtype = "bfloat16"
    # The scales are neither parameters nor buffers.
    scales = tensor_bytes(
        layer.weight.SCB if facts.quant == "int8" else layer.weight.quant_state.absmax for layer in layers
    )
    facts.weight_bytes += scales
    facts.step_bytes += scales


def _repacks_for_bfloat16(layers: list[Any]) -> bool:
    """On some CPUs a 4-bit layer's first call shrinks its scales, and it multiplies in bfloat16 from then on."""
    on_cpu = [layer for layer in layers if layer.weight.is_cpu]
    for layer in on_cpu:
        layer(torch.zeros(1, layer.in_features, dtype=layer.compute_dtype))
    return any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in on_cpu)
