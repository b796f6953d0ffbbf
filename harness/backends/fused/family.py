"""Which models the backend runs, and what their modules compute.

The five families share one layer: norm, attention, residual, norm, gated MLP, residual. Where they differ (biases,
norms' gains, query and key norms, the gate, windows, RoPE), we ask the model's own modules.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.activations import ACT2FN

from harness.backends.fused.instructions import GATES, Norm
from harness.errors import Unsupported

FAMILIES = ("llama", "gemma", "mistral", "qwen2", "qwen3")


def require_family(config: PretrainedConfig, remote_code: bool) -> None:
    if config.model_type not in FAMILIES:
        raise Unsupported(
            f"fused runs {', '.join(FAMILIES)} models, and this is a {config.model_type} model.\n"
            "Use backend=hf-compiled."
        )
    if remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        raise Unsupported("fused cannot tell what a checkpoint's own code computes.\nUse backend=hf.")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise Unsupported("fused has causal attention only, and this model's is bidirectional.\nUse backend=hf.")


def require_fixed_rope(config: PretrainedConfig) -> None:
    kind = config.rope_parameters["rope_type"]
    if "dynamic" in kind or kind == "longrope":
        raise Unsupported(
            f"The frequencies of {kind} RoPE change with the sequence's length, and paged decoding fixes them.\n"
            "Use backend=fused-merged or backend=hf."
        )


def head_dim(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def read_gate(activation: Callable[[Tensor], Tensor] | str) -> str:
    """The kernels' name for an activation function."""
    points = torch.linspace(-6, 6, 97)
    values = (ACT2FN[activation] if isinstance(activation, str) else activation)(points.clone())
    for name, function in GATES.items():
        if torch.allclose(values, function(points), atol=1e-5):
            return name
    raise Unsupported(f"fused's compiled layers gate with SiLU or GELU, not {activation}.\nUse backend=fused-paged.")


def read_norm(norm: nn.Module | None, epsilon: float) -> Norm | None:
    if norm is None:
        return None
    # A large constant normalises to exactly 1, which leaves the gain, be it weight or 1 + weight.
    weight: Tensor = norm.weight  # type: ignore[assignment]
    return Norm(norm(torch.full_like(weight, 2.0**20, dtype=torch.float32)).float(), epsilon)


def read_window(attention: nn.Module) -> int | None:
    """Qwen's layers each have their own window. Mistral's share the config's, which Llama and Gemma ignore."""
    config: PretrainedConfig = attention.config
    return getattr(attention, "sliding_window", config.sliding_window if config.model_type == "mistral" else None)


def read_rotary(model: nn.Module, positions: int, device: torch.device) -> Tensor:
    """Cosines and sines, [positions, 2, head_dim]."""
    rotary = model.get_submodule("model.rotary_emb")
    cosines, sines = rotary(torch.zeros(1, device=device), torch.arange(positions, device=device)[None])
    if cosines.shape[-1] != head_dim(rotary.config):
        raise Unsupported("fused's compiled layers rotate whole heads, and this RoPE is partial.\nUse backend=hf.")
    return torch.stack([cosines[0], sines[0]], 1)
