"""Planning's questions that need torch or transformers. They are answered before any weights load."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from jinja2 import TemplateError
from transformers import PretrainedConfig

from harness import passages
from harness.backends.base import build_backend
from harness.backends.facts import linear_sizes
from harness.config import Cell
from harness.errors import BadInput, Unsupported
from harness.geometry import Geometry
from harness.texts import builtin
from harness.worker.configs import end_tokens, find_window, load_config, load_tokenizer, require_decoder
from harness.worker.cores import cpu_quota, physical_cores
from harness.worker.environment import describe_environment, has_native_bfloat16
from harness.worker.loading import skeleton
from harness.worker.placement import check_placement, is_placed
from harness.worker.weights import stored_quantization

_SENTENCE_START = re.compile(r"(?<=[.?!]) (?=[A-Z])")


def describe_devices() -> dict[str, dict[str, Any]]:
    devices = {"cpu": (1, psutil.virtual_memory().available)}
    if torch.cuda.is_available():
        devices["cuda"] = (torch.cuda.device_count(), torch.cuda.get_device_properties(0).total_memory)
    return {
        name: {
            "count": count,
            "memory_bytes": memory,
            "usable_cores": min(len(physical_cores()), cpu_quota()),
            "bfloat16": has_native_bfloat16(torch.device(name)),
            "environment": describe_environment(torch.device(name)),
        }
        for name, (count, memory) in devices.items()
    }


@dataclass
class Inspector:
    """Answers questions about one model."""

    cell: Cell

    @cached_property
    def config(self) -> PretrainedConfig:
        config = load_config(self.cell.model)
        require_decoder(config)
        return config

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.cell.model)

    @cached_property
    def skeleton(self) -> Any:
        require_decoder(self.config)
        return skeleton(Cell(model=self.cell.model, dtype="float32"))

    def geometry(self, _: Cell) -> Geometry:
        text = self.config.get_text_config()
        heads = getattr(text, "num_attention_heads", 0)
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        sliding = getattr(text, "sliding_window", None) if getattr(text, "use_sliding_window", True) else None
        kv_heads = 1 if getattr(text, "multi_query", False) else getattr(text, "num_key_value_heads", None) or heads
        stop_ids = end_tokens(self.cell.model, self.config, self.tokenizer)
        pad_ids = [getattr(self.tokenizer, "pad_token_id", None), *stop_ids, 0]
        embedding, head = self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()
        vocabulary, tied = embedding.num_embeddings, getattr(head, "weight", None) is embedding.weight
        window_key, window = find_window(self.config) or ("", None)
        return Geometry(
            parameters=sum(parameter.numel() for parameter in self.skeleton.parameters()),
            linear_parameters=sum(linear_sizes(self.skeleton).values()),
            tied_parameters=embedding.weight.numel() if tied else 0,
            vocabulary=vocabulary,
            window=window,
            window_key=window_key,
            cache_width=2 * kv_heads * (getattr(text, "head_dim", None) or text.hidden_size // heads) if heads else 0,
            layer_windows=[sliding if kind == "sliding_attention" else None for kind in kinds],
            plain=bool(heads)
            and set(kinds) <= {"full_attention", "sliding_attention"}
            and not any(getattr(text, key, None) for key in ("num_experts_per_tok", "kv_lora_rank")),
            stop_ids=stop_ids,
            pad_id=next(pad for pad in pad_ids if pad is not None and 0 <= pad < vocabulary),
            quantization=stored_quantization(self.config),
        )

    def check_backend(self, cell: Cell) -> None:
        backend = build_backend(cell.backend)
        stored = stored_quantization(self.config) if cell.model.weights == "pretrained" else None
        if stored and stored not in backend.loads_quantized:
            raise Unsupported(
                f"backend={backend.name} does not load checkpoints quantised with {stored}.\n"
                "Name the unquantised model, and let a backend quantise it."
            )
        if is_placed(cell) or cell.placement.no_split:
            check_placement(cell, self.skeleton)
        self.tokenizer  # noqa: B018 (this interpreter will decode the outputs)
        backend.check(cell, self.config)

    def check_capture(self, cell: Cell, batch_size: int, prompt_length: int, folder: str) -> None:
        from harness.capture.recording import check

        check(self.skeleton, cell, batch_size, prompt_length, Path(folder))

    def builtin_prompts(self, cell: Cell) -> dict[str, Any]:
        count, length = cell.workload.batch_size, cell.workload.prompt_tokens
        if self.tokenizer is None:
            ids = passages.seeded_ids(self._vocabulary, cell.seed, "prompts", max(4096, count + length))
            return {"ids": passages.cut_prompts(ids, range(0, len(ids), length), [], count, length), "texts": None}
        prompts = passages.cut_prompts(*self._builtin_text, self._prefix, count, length)
        return {"ids": prompts, "texts": self.tokenizer.batch_decode(prompts, skip_special_tokens=True)}

    def encode_prompts(self, cell: Cell, prompts: list[tuple[str, str | list[dict]]]) -> dict[str, Any]:
        """Each prompt comes after its place, for errors. A conversation's text is what the template makes of it."""
        if self.tokenizer is None:
            raise BadInput("Your own prompts need a tokenizer, and this model has none.\nSet model.tokenizer.")
        rendered = {
            index: self._render(prompt, where)
            for index, (where, prompt) in enumerate(prompts)
            if cell.workload.chat or not isinstance(prompt, str)
        }
        plain = [prompt for index, (_, prompt) in enumerate(prompts) if index not in rendered]
        encoded = iter(self.tokenizer(plain, return_attention_mask=False)["input_ids"] if plain else [])
        return {
            # A template adds its own special tokens.
            "ids": [self._encode(rendered[i]) if i in rendered else next(encoded) for i in range(len(prompts))],
            "texts": [prompt if isinstance(prompt, str) else rendered[i] for i, (_, prompt) in enumerate(prompts)],
        }

    def encode_prefill(self, messages: list[dict], where: str) -> list[int]:
        """A conversation whose last message the model is to continue."""
        return self._encode(self._render(messages, where, prefill=True))

    def scoring_passages(self, cell: Cell, text: str | None) -> list[list[int]]:
        _, window = find_window(self.config) or ("", None)
        if self.tokenizer is not None:
            return passages.cut_passages(self._encode(text or builtin("scoring")), self._prefix, window)
        if text:
            raise BadInput("Your own scoring text needs a tokenizer, and this model has none.\nSet model.tokenizer.")
        return passages.cut_passages(passages.seeded_ids(self._vocabulary, cell.seed, "scoring"), [], window)

    def continuation(self, cell: Cell, steps: int) -> list[int]:
        """The fixed tokens that a capture feeds after the prompt."""
        if self.tokenizer is None:
            return passages.seeded_ids(self._vocabulary, cell.seed, "capture", steps)
        return passages.cut_prompts(self._encode(builtin("scoring")), [0], [], 1, steps)[0]

    @property
    def _vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @cached_property
    def _builtin_text(self) -> tuple[list[int], list[int]]:
        """Its ids, and where a prompt may start: at a paragraph or, when those run out, at a sentence."""
        ids: list[int] = []
        paragraphs, sentences = [], []
        for paragraph in builtin("prompts").split("\n\n"):
            paragraphs.append(len(ids))
            for index, sentence in enumerate(_SENTENCE_START.split(paragraph + "\n\n")):
                sentences.append(len(ids))
                ids += self._encode(" " * bool(index) + sentence)
        return ids, paragraphs + sentences

    @cached_property
    def _prefix(self) -> list[int]:
        """The start token, for a tokenizer that adds one."""
        start = self.tokenizer.bos_token_id
        return [start] if self.tokenizer("a")["input_ids"][0] == start else []

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, prompt: str | list[dict], where: str, prefill: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise BadInput("This tokenizer has no chat template.\nUse plain prompts, and leave workload.chat off.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not prefill, continue_final_message=prefill
            )
        except TemplateError as error:
            raise BadInput(f"{where}: the model's chat template refuses this: {error}\nChange or remove it.") from None
