"""Spreading one model over several devices and the disk, through Accelerate."""

from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from harness.config import Cell
from harness.errors import BadInput, suggest
from harness.worker.world import World


def is_placed(cell: Cell) -> bool:
    return bool(cell.placement.device_map or cell.placement.max_memory)


def check_placement(cell: Cell, skeleton: PreTrainedModel) -> None:
    _no_split_classes(cell, skeleton)
    device_map = cell.placement.device_map if isinstance(cell.placement.device_map, dict) else {}
    modules = {name for name, _ in skeleton.named_modules()}
    for name in device_map:
        if name not in modules:
            raise BadInput(f"placement.device_map names {name}, which is no module here.\n{suggest(name, modules)}")
    for name, _ in skeleton.named_parameters():
        if device_map and not any(not key or f"{name}.".startswith(f"{key}.") for key in device_map):
            raise BadInput(f"placement.device_map gives {name} no device.\nAdd its module to the map.")
    gpus = torch.cuda.device_count() if cell.device == "cuda" else 0
    for device in map(_device, cell.placement.named_devices):
        if device not in ("cpu", "disk", *range(gpus)):
            raise BadInput(
                f"placement names the device {device}, but device={cell.device} has {gpus} GPUs here.\n"
                "Use cpu, disk or a GPU's number."
            )


def placement_options(cell: Cell, world: World, skeleton: PreTrainedModel) -> dict[str, Any]:
    """The `from_pretrained` options for a cell's placement."""
    # from_pretrained has no option for these, and reads them off the class.
    whole = {*(skeleton._no_split_modules or ()), *_no_split_classes(cell, skeleton)}
    type(skeleton)._no_split_modules = sorted(whole)
    device_map = cell.placement.device_map or "auto"
    options = {"device_map": device_map, "offload_folder": str(world.scratch / "offload")}
    if isinstance(device_map, dict):
        return options | {"device_map": {name: _device(device) for name, device in device_map.items()}}
    budget = {_device(device): size for device, size in cell.placement.max_memory.items()}
    if world.device.type == "cpu":  # left to itself, Accelerate would use any GPU
        budget.setdefault("cpu", psutil.virtual_memory().available)
    return options | {"max_memory": budget or None}


def _no_split_classes(cell: Cell, skeleton: PreTrainedModel) -> list[str]:
    # Case is ignored because MPT's own code says MPTBlock where transformers says MptBlock.
    classes = {type(module).__name__.lower(): type(module).__name__ for module in skeleton.modules()}
    for name in cell.placement.no_split:
        if name.lower() not in classes:
            raise BadInput(
                f"placement.no_split names {name}, no class in this model.\n{suggest(name, classes.values())}"
            )
    return [classes[name.lower()] for name in cell.placement.no_split]


def _device(name: int | str) -> int | str:
    number = str(name).removeprefix("cuda:")
    return int(number) if number.isdigit() else name
