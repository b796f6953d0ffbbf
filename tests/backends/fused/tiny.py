"""Tiny real models of each family, and engines made from them."""

import copy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.backends.base import Request
from harness.backends.fused import Fused
from harness.backends.fused.instructions import kernels_for
from harness.backends.fused.preparing import prepare
from harness.config import Cell, Model
from harness.worker.world import World

VOCABULARY = 203  # no multiple of any tile
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SHAPES = {
    "llama": {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3_ROPE}},
    "gemma": {"model_type": "gemma", "head_dim": 32, "num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 4},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "num_attention_heads": 6, "tie_word_embeddings": True},
    "ragged": {"model_type": "llama", "hidden_size": 40, "intermediate_size": 52, "head_dim": 10, "hidden_act": "gelu"}
    | {"mlp_bias": True, "attention_bias": True},
}
ALL_OFF = dict.fromkeys(["merge", "paged", "compile", "graph"], False)


def tiny_cell(family, dtype="float32", device="cpu", **shape):
    return Cell(model=Model("tiny", weights="random", shape=SIZES | SHAPES[family] | shape), dtype=dtype, device=device)


def tiny_model(cell):
    """Weights large enough, and gains and biases varied enough, that every part of a layer decides the tokens."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(cell.model.shape))
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, cell.dtype)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
        is_gain = "norm" in name and config.model_type != "gemma"
        parameter.copy_(torch.randn(parameter.shape) * spread / (4 if "embed" in name else 1) + is_gain)
    return model.to(cell.device)


def tiny_world(cell):
    return World(torch.device(cell.device), Path("unused"))


def tiny_engine(cell, kernels=None, **options):
    backend, model, world = (
        Fused(**{"page_size": 16, "calibration_tokens": 256, **options}),
        tiny_model(cell),
        tiny_world(cell),
    )
    backend.validate()
    backend.check(cell, model.config)
    return prepare(backend, model, cell, world, kernels or kernels_for(world.device, backend.graph))


def make_request(lengths, new_tokens, device="cpu", **options):
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return Request((ids * mask).to(device), mask.to(device), new_tokens, **options)
