"""Recording weights and buffers, with their real values even when they are offloaded."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import nn

from harness.capture.hooks import tensors_in
from harness.capture.layout import ROOT, weight_key
from harness.checkpoints.tensorfile import TensorWriter
from harness.worker.world import World


def write_weights(writer: TensorWriter, model: nn.Module, modules: Mapping[str, nn.Module], world: World) -> dict:
    """Each weight and buffer once. Returns the key under which each name's values are stored."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()  # type: ignore[operator]
    # Taken at the start and held, since loading an offloaded weight replaces the object.
    owned = {
        name: dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        for name, module in modules.items()
    }
    keys: dict[str, str] = {}
    written: dict[int, str] = {}
    for name, module in modules.items():
        for leaf, original in owned[name].items():
            full_name = leaf if name == ROOT else f"{name}.{leaf}"
            # Offloading gives a tied head and embedding a placeholder each.
            tied = module is head and leaf == "weight" and original.is_meta and _same_weight(head, embedding)
            twin = next((owned[n]["weight"] for n, m in modules.items() if m is embedding), None) if tied else None
            identity = id(original if twin is None else twin)
            if identity not in written:
                with align_module_device(module):
                    for _, tensor in tensors_in(getattr(module, leaf), full_name):
                        written[identity] = weight_key(full_name)
                        writer.add(written[identity], tensor)
                world.phase("capture")
            if identity in written:
                keys[full_name] = written[identity]
    return keys


def _same_weight(first: Any, second: Any) -> bool:
    with align_module_device(first), align_module_device(second):
        return torch.equal(first.weight.cpu(), second.weight.cpu())
