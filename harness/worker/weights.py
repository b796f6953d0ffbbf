"""Weights that are made rather than read: seeded random ones, and an FP8 checkpoint's real values."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PretrainedConfig, PreTrainedModel

from harness.checkpoints.weightfiles import loaded_safetensors
from harness.errors import BadInput

_SCALE_SUFFIXES = ("_scale_inv", "_scale")


def random_weights(skeleton: PreTrainedModel, seed: int, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """A bfloat16 checkpoint's worth of values, so that every dtype, backend and rank runs the same model."""
    spread = getattr(skeleton.config, "initializer_range", None) or 0.02
    generator = torch.Generator(device)
    for name, parameter in skeleton.named_parameters():
        values = torch.empty(parameter.shape, dtype=torch.float32, device=device)
        if parameter.ndim > 1 or name.endswith("bias"):
            values.normal_(0, spread, generator=generator.manual_seed(zlib.crc32(f"{seed} {name}".encode())))
        else:
            values.fill_(1)  # a norm's gain
        yield name, values.bfloat16()


def stored_quantization(config: PretrainedConfig) -> str | None:
    """How a checkpoint was quantised: fp8, another method's name, or None."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    return "fp8" if method in ("fp8", "fbgemm_fp8") or settings.get("format") == "float-quantized" else method


def dequantized_weights(
    folder: Path, config: PretrainedConfig, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """An FP8 checkpoint's tensors times their scales, which are per tensor, per row or per block."""
    files = [safe_open(path, "pt") for path in loaded_safetensors(folder)]
    homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
    block = config.quantization_config.get("weight_block_size")
    exact = torch.promote_types(dtype, torch.float32)
    for name, file in homes.items():
        if name.endswith(_SCALE_SUFFIXES):
            continue
        values = file.get_tensor(name)
        if values.is_floating_point() and values.itemsize == 1:
            key = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in homes), None)
            if key is None:
                raise BadInput(f"The FP8 tensor {name} has no {name}_scale or {name}_scale_inv beside it.")
            scale = homes[key].get_tensor(key).to(exact)
            if scale.ndim < 2:
                scale = scale.reshape(-1, 1)
            elif scale.shape[1] > 1 or block:
                rows, columns = block or [-(-whole // n) for whole, n in zip(values.shape, scale.shape, strict=True)]
                scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
                scale = scale[: values.shape[0], : values.shape[1]]
            values = (values.to(exact) * scale).to(dtype)
        yield name, values


def stage(weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Write weights as a checkpoint, one at a time, so that transformers can map, place or quantise them."""
    folder.mkdir()
    files = {}
    for number, (name, values) in enumerate(weights):
        files[name] = f"model-{number}.safetensors"
        save_file({name: values.cpu().contiguous()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
