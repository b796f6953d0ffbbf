"""Rewriting a checkpoint as safetensors."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints import shards
from harness.checkpoints.copying import copy_tensors, dtype_after
from harness.checkpoints.reading import read_checkpoint
from harness.checkpoints.sources import EXTRA_FILES, SMALL_FILES
from harness.checkpoints.tensorfile import entry_bytes, require_disk
from harness.checkpoints.weightfiles import read_json
from harness.errors import BadInput
from harness.terminal import warn

_FILE_OVERHEAD = 128  # a header's length, metadata and padding


@dataclass
class Converted:
    tensors: int
    file_sizes: list[int]


def convert(
    folder: Path, weights: list[Path], draft: Path, shard_count: int | None, max_bytes: int, dtype: str | None
) -> Converted:
    """Fill `draft` with the checkpoint in `folder`. Its parent is scratch space."""
    config = read_json(folder / "config.json")
    tensors = read_checkpoint(weights, config, scratch=draft.parent)
    cast = getattr(torch, dtype) if dtype else None
    if cast and _is_quantized(config, tensors):
        raise BadInput("This checkpoint is quantised, and a cast would spoil its scales.\nLeave --dtype out.")
    sizes = {name: tensor.numel() * dtype_after(tensor, cast).itemsize for name, tensor in tensors.items()}
    if shard_count:
        groups = shards.balanced(sizes, shard_count)
    else:
        on_disk = {name: size + entry_bytes(name, tensors[name].dim()) for name, size in sizes.items()}
        groups = shards.capped(on_disk, max_bytes - _FILE_OVERHEAD)
        if too_large := [name for name, size in on_disk.items() if size + _FILE_OVERHEAD > max_bytes]:
            warn(f"{len(too_large)} tensors exceed --max-shard-size, such as {too_large[0]}. Each gets its own file.")
    require_disk(draft, sum(sizes.values()), "The converted checkpoint", "Free some space, or name another disk.")
    files = dict(zip(shards.file_names(len(groups)), groups, strict=True))

    _copy_side_files(folder, draft)
    revised = _with_dtype(config, dtype) | {"dtype": dtype, "torch_dtype": dtype} if dtype else dict(config)
    revised.pop("transformers_weights", None)  # it names one of the source's files
    if revised != config:
        _write_json(draft / "config.json", revised)
    if len(files) > 1:
        weight_map = dict(sorted((name, file) for file, names in files.items() for name in names))
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _write_json(draft / "model.safetensors.index.json", index)
    copy_tensors({draft / file: {name: tensors[name] for name in names} for file, names in files.items()}, cast)
    return Converted(len(tensors), [(draft / file).stat().st_size for file in files])


def check_load(folder: Path, trust_remote_code: bool) -> None:
    """Load the result as its own architecture, and insist that no weight is missing."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = read_json(folder / "config.json")
    named = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
    has_code = "auto_map" in config
    is_built_in = isinstance(named, type) and not (has_code and trust_remote_code)
    loader: Any = named if is_built_in else transformers.AutoModelForCausalLM
    try:
        _, report = loader.from_pretrained(
            folder, trust_remote_code=trust_remote_code, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        untrusted = has_code and not trust_remote_code
        advice = "Add --trust-remote-code if you trust its code" if untrusted else "Check config.json"
        raise BadInput(f"transformers cannot load the result: {cause}\n{advice}, or leave --check-load out.") from None
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"transformers finds no {missing[0]} in this checkpoint ({len(missing)} are missing in all).")
    if misshapen := sorted(entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]):
        raise BadInput(f"{misshapen[0]} does not have the shape that config.json gives it.\nCheck config.json.")


def _is_quantized(config: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """A model of several parts may say so in one part's config, and early GPTQ and AWQ checkpoints in none."""
    parts = [config, *(value for value in config.values() if isinstance(value, dict))]
    return any(part.get("quantization_config") for part in parts) or any(
        name.endswith(".qweight") or (tensor.is_floating_point() and tensor.itemsize == 1)
        for name, tensor in tensors.items()
    )


def _copy_side_files(folder: Path, draft: Path) -> None:
    for file in {file for pattern in (*SMALL_FILES, *EXTRA_FILES) for file in folder.glob(pattern)}:
        if not file.is_dir() and not file.name.endswith(".index.json"):  # a broken link fails, and is not just lost
            copy = draft / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers 4 reads torch_dtype, and 5 reads dtype. A model of several parts has one in each part's config."""
    nested = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
