"""A checkpoint's tensors, mapped from its files. No model is built, and no code in a pickle runs."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints.tensorfile import DTYPE_CODES, require_disk
from harness.checkpoints.weightfiles import choose_files, open_safetensors
from harness.errors import BadInput

_HEAD = "lm_head.weight"
# Their configs often leave tie_word_embeddings out. Asking transformers for a default would take seconds.
TIED_BY_DEFAULT = (
    *("bart", "bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text"),
    *("gpt2", "gpt_bigcode", "gpt_neo", "mpt", "opt", "starcoder2", "t5"),
)


def read_checkpoint(found: list[Path], config: dict[str, Any], scratch: Path) -> dict[str, Tensor]:
    """The tensors that transformers would load from these weight files, by name."""
    files, promised = choose_files(found)
    tensors: dict[str, Tensor] = {}
    for file in files:
        part = _read_safetensors(file) if file.suffix == ".safetensors" else _read_pickle(file, scratch)
        for name, tensor in part.items():
            if name in tensors:
                raise BadInput(f"{name} is in {file.name} and in another shard.\nRemove the shards that are stale.")
            if tensor.dtype not in DTYPE_CODES or tensor.layout != torch.strided or tensor.is_meta:
                kind = "has no data" if tensor.is_meta else f"is {tensor.dtype}, {tensor.layout}"
                raise BadInput(f"{name} in {file.name} {kind}, which cannot be converted.")
            tensors[name] = tensor.detach()
    if absent := sorted(promised - tensors.keys()):
        raise BadInput(f"The index lists {absent[0]}, but no shard holds it.\nDownload or copy the checkpoint again.")
    if not tensors:
        raise BadInput(f"{files[0]} holds no tensors.")
    # transformers ties the head again as it loads. Any other shared tensor is kept under each of its names.
    head = tensors.get(_HEAD)
    if head is not None and _ties_head(config):
        others = (tensor for name, tensor in tensors.items() if name != _HEAD)
        if any(_location(tensor) == _location(head) for tensor in others):
            del tensors[_HEAD]
    return tensors


def _ties_head(config: dict[str, Any]) -> bool:
    """A head that is kept in doubt only costs space. One that is dropped and not tied again loads as random values."""
    return "auto_map" not in config and config.get("tie_word_embeddings", config.get("model_type") in TIED_BY_DEFAULT)


def _location(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with open_safetensors(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except RuntimeError as error:
        _refuse_if_unmappable(path, error)
        raise


def _read_pickle(path: Path, scratch: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:  # given a path, is_zipfile would hide why it cannot be opened
        is_zip = zipfile.is_zipfile(file)
    content = _load_pickle(path, mapped=is_zip)
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds a {type(content).__name__}, not a state dict.")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise BadInput(
                f"{path} is not a plain state dict: {name} is no tensor.\nSave the model's state_dict() alone."
            )
    if is_zip:
        return content
    # The format from before PyTorch 1.6 cannot be mapped. Mapping a copy keeps one shard in memory, not all.
    require_disk(scratch, path.stat().st_size, f"A working copy of {path.name}", "Free some space.")
    torch.save(content, scratch / path.name)
    return _load_pickle(scratch / path.name, mapped=True)


def _load_pickle(path: Path, mapped: bool) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # damaged bytes can raise nearly anything in an unpickler
        _refuse_if_unmappable(path, error)
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named:
            raise BadInput(
                f"{path} holds code as well as tensors ({named[1]}), and none of it was run.\n"
                "Get the weights as a plain state dict from someone whom you trust."
            ) from None
        raise BadInput(f"{path} is truncated, or is not a PyTorch checkpoint.\nDownload or copy it again.") from None


def _refuse_if_unmappable(path: Path, error: Exception) -> None:
    if "unable to mmap" in str(error):
        raise BadInput(
            f"{path} ({path.stat().st_size / 1e9:,.0f} GB) cannot be mapped, as it is larger than memory plus swap.\n"
            "Add swap, which will stay unused, or convert it on a larger machine."
        ) from None
