"""Turning a cell's model into a transformers model, once for every backend.

Parameters are never frozen, because that changes the work. After a batch's prefill the head's input is strided, and
torch multiplies a frozen weight by such an input once for each sequence.
"""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from harness.checkpoints.weightfiles import loaded_safetensors
from harness.config import Cell
from harness.errors import BadInput
from harness.worker.configs import IS_TRANSFORMERS_4, hub_options, load_config
from harness.worker.placement import is_placed, placement_options
from harness.worker.weights import dequantized_weights, random_weights, stage, stored_quantization
from harness.worker.world import World

_DTYPE_KEYWORD = "torch_dtype" if IS_TRANSFORMERS_4 else "dtype"
_STORED_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def skeleton(cell: Cell, **options: Any) -> PreTrainedModel:
    """The model with real buffers, and parameters that have a shape but no memory."""
    config = load_config(cell.model)
    if stored_quantization(config):
        del config.quantization_config
    options |= {_DTYPE_KEYWORD: getattr(torch, cell.dtype), "trust_remote_code": cell.model.trust_remote_code}
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, **options)
    model.tie_weights()
    return model.eval()


def load_model(cell: Cell, world: World, **options: Any) -> PreTrainedModel:
    """The model in the cell's dtype, on its device or devices. `options` go to `from_pretrained`."""
    dtype = getattr(torch, cell.dtype)
    if cell.model.weights == "random" and not is_placed(cell) and "quantization_config" not in options:
        model = skeleton(cell, **options)
        weights = {name: values.to(dtype) for name, values in random_weights(model, cell.seed, world.device)}
        return _adopt(model, weights).to(world.device)
    if is_placed(cell):
        options |= placement_options(cell, world, skeleton(cell))
    elif world.device.type != "cpu" or "quantization_config" in options:
        options["device_map"] = {"": world.device}
    return _read(cell, *_checkpoint(cell, world), dtype, **options)


def load_mapped(cell: Cell, world: World) -> PreTrainedModel:
    """The model with its parameters mapped from their files, as stored. Shard it, then call `own_parameters`.

    Casting first would give every rank a private copy of the whole model.
    """
    folder, config = _checkpoint(cell, world)
    stored = _read(cell, folder, config, _stored_dtype(folder) or getattr(torch, cell.dtype))
    # Buffers that a model computes, such as Gemma's embedding scale, must come from one built in the cell's dtype.
    return _adopt(skeleton(cell), stored.state_dict())


def own_parameters(model: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Copy the parameters off the checkpoint's mapping, once most have been replaced by shards or quantised ones.

    A single norm left there would keep the whole file in the process's memory. Unlike `model.to`, a cast leaves
    buffers alone: rounding RoPE's frequencies spoils long sequences.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype or parameter.dtype, copy=parameter.is_cpu)


def _adopt(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> PreTrainedModel:
    owners = {id(parameter): name for name, parameter in model.named_parameters()}
    aliases = {name: owners[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    adopted: dict[str, torch.Tensor] = {}
    for name, owner in aliases.items():
        # A config may say "tied" of a checkpoint that has two different matrices, and then both count.
        tied = name != owner and (name not in weights or weights[name].data_ptr() == weights[owner].data_ptr())
        adopted[name] = adopted[owner] if tied else torch.nn.Parameter(weights[name], requires_grad=False)
    model.load_state_dict(weights | adopted, strict=False, assign=True)  # each takes the skeleton's requires_grad
    return model


def _checkpoint(cell: Cell, world: World) -> tuple[Path, PretrainedConfig]:
    """A folder that transformers can load as it is, and the config to load it with."""
    config, folder = load_config(cell.model), Path(cell.model.name)
    if cell.model.weights == "random":
        weights = random_weights(skeleton(cell), cell.seed, world.device)
    elif stored_quantization(config) == "fp8":
        weights = dequantized_weights(folder, load_config(cell.model), getattr(torch, cell.dtype))
    else:
        return folder, config
    if stored_quantization(config):
        del config.quantization_config
    staged = world.scratch / "checkpoint"
    if world.local_rank == 0:
        stage(weights, staged)
        config.save_pretrained(staged)
    world.barrier()
    return staged, config


def _read(cell: Cell, folder: Path, config: PretrainedConfig, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    options |= {_DTYPE_KEYWORD: dtype, **hub_options(cell.model)}
    model, report = AutoModelForCausalLM.from_pretrained(
        str(folder), config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    # transformers fills these with random values and carries on.
    mismatched = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    if absent := sorted([*report["missing_keys"], *mismatched]):
        raise BadInput(
            f"The checkpoint has no weights of the right shape for {absent[0]} ({len(absent)} tensors in all).\n"
            "Check the checkpoint and model.config, or time the shape alone with model.weights=random."
        )
    return model.eval()


def _stored_dtype(folder: Path) -> torch.dtype | None:
    """The dtype of a safetensors checkpoint's floating-point tensors, if they all have the same one."""
    found = set()
    for path in loaded_safetensors(folder):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (not a dict)
    floating = [dtype for name, dtype in _STORED_DTYPES.items() if name in found]
    return floating[0] if len(floating) == 1 else None
