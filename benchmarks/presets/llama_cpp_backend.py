"""llama.cpp as a backend, so that one sweep times and scores it beside ours.

pip install gguf llama-cpp-python --no-binary llama-cpp-python     # a native build: prebuilt ones are slower
harness -m --config-dir benchmarks/presets backend=llama-cpp-q4_0,fused-int4
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import ClassVar

from harness.backends.base import Backend, Facts
from harness.errors import Unsupported

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_OTHER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}


@dataclass(frozen=True)
class LlamaCpp(Backend):
    devices: ClassVar[tuple[str, ...]] = ("cpu",)

    @property
    def compiled(self):
        return True  # its context is sized for the cell

    def check(self, cell, config):
        plain = config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"
        if not plain or cell.workload.batch_size != 1 or cell.workload.generate or cell.workload.stop_at_eos:
            raise Unsupported("This peer runs plain Llama models, greedily, on one sequence of a fixed length.")

    def prepare(self, model, cell, world):
        import llama_cpp
        import torch

        whole, small = world.scratch / "float32.gguf", world.scratch / "quantised.gguf"
        _write_gguf(model, whole)
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{self.quant}")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(small), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantise the model")
        whole.unlink()
        loaded = llama_cpp.llama_model_load_from_file(bytes(small), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = max(256, cell.workload.prompt_tokens + cell.workload.new_tokens)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        size = llama_cpp.llama_model_size(loaded)
        unread = (
            0 if model.config.tie_word_embeddings else size * model.lm_head.weight.numel() // model.num_parameters()
        )
        facts = Facts("int8", size, size - unread, cache_itemsize=2, quant=self.quant, quantized_fraction=1.0)
        facts.details = {
            "llama-cpp-python": llama_cpp.__version__,
            "build": llama_cpp.llama_print_system_info().decode(),
        }
        return Engine(llama_cpp, llama_cpp.llama_init_from_model(loaded, options), model.to("meta"), facts)


class Engine:
    def __init__(self, library, context, model, facts):
        self._library, self._context, self.model, self.facts = library, context, model, facts

    def generate(self, request, mark):
        import torch

        tokens = []
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        for _ in range(request.new_tokens):
            tokens.append(int(self._logits(tokens[-1:] or request.input_ids[0].tolist()).argmax()))
            mark()
        return torch.tensor([tokens])

    def force(self, request, tokens, observe):
        import torch

        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        for ids in [request.input_ids[0].tolist(), *tokens[0, :-1, None].tolist()]:
            observe(torch.tensor(self._logits(ids))[None])

    def _logits(self, ids):
        import numpy as np

        library, array = self._library, (self._library.llama_token * len(ids))(*ids)
        if library.llama_decode(self._context, library.llama_batch_get_one(array, len(ids))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(library.llama_get_logits_ith(self._context, -1), [self.model.config.vocab_size])


def _write_gguf(model, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        module = name.removesuffix(".weight")
        if module.endswith(("q_proj", "k_proj")):
            # transformers rotates a head's two halves, and llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if module in _OTHER_NAMES:
            theirs = _OTHER_NAMES[module]
        else:
            _, _, layer, part = module.split(".", 3)
            theirs = f"blk.{layer}.{_LAYER_NAMES[part]}"
        writer.add_tensor(f"{theirs}.weight", weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
