"""A text generator on any backend, in this process."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.backends.base import build_backend
from harness.config import Cell
from harness.errors import BadInput, Unsupported
from harness.planning.batching import make_calls
from harness.planning.compose import Composer
from harness.planning.files import Files
from harness.planning.plan import Planned, place
from harness.planning.validation import normalize
from harness.texts.prompts import Prompt, parse_inputs
from harness.worker.inspection import Inspector, describe_devices
from harness.worker.job import with_folders
from harness.worker.timing import cut_at_stops, make_request
from harness.worker.world import World


class Pipeline:
    """Loads once, then answers `{"inputs": ..., "parameters": {...}}` as transformers' text-generation pipeline does.

    Prompts run `workload.batch_size` at a time. `workload.new_tokens` and `workload.generate` are the defaults for
    `parameters`. Sequences stop at an end token.
    """

    def __init__(self, *overrides: str, config_dir: str | Path | None = None) -> None:
        cells = Composer([str(config_dir)] if config_dir else []).expand(overrides, multirun=False)
        self._cell = cell = _resolve(cells)
        self._inspector = Inspector(cell)
        self._geometry = self._inspector.geometry(cell)
        self._inspector.check_backend(cell)
        if self._inspector.tokenizer is None:
            raise BadInput("A Pipeline needs a tokenizer, and this model has none.\nSet model.tokenizer.")
        if cell.threads:
            torch.set_num_threads(cell.threads)
        self._world = World(torch.device("cuda", 0) if cell.device == "cuda" else torch.device("cpu"), _scratch(self))
        backend = build_backend(cell.backend)
        backend.start(cell, self._world)
        with torch.no_grad():
            self._engine = backend.prepare(backend.load(cell, self._world), cell, self._world)
        self._turn = threading.Lock()  # a server may call from several threads, and an engine has one cache

    def __call__(self, request: Mapping[str, Any]) -> list[Any]:
        if not isinstance(request, Mapping) or "inputs" not in request:
            raise BadInput('A request looks like {"inputs": "text", "parameters": {"max_new_tokens": 32}}.')
        inputs, parameters, full_text = request["inputs"], request.get("parameters"), None
        if isinstance(parameters, Mapping):
            parameters = dict(parameters)
            full_text = parameters.pop("return_full_text", None)
        if not isinstance(full_text, bool | None):
            raise BadInput(f"the request: return_full_text is {full_text!r}.\nIt must be true or false.")
        prompts = parse_inputs(inputs, parameters, "the request")
        workload = self._cell.workload
        cell = replace(self._cell, workload=replace(workload, batch_size=min(workload.batch_size, len(prompts))))
        ids = [self._encode(prompt) for prompt in prompts]
        continuations: list[str] = []
        with self._turn, torch.no_grad():
            for batch in make_calls(cell, self._geometry, prompts, ids, None).batches:
                call = make_request(batch, self._world.device)
                new_ids = cut_at_stops(self._engine.generate(call, lambda: None), call)
                continuations += map(self._continuation, batch.ids, new_ids)

        answers = [
            [{"generated_text": text if full_text is False else _whole(prompt, text)}]
            for prompt, text in zip(prompts, continuations, strict=True)
        ]
        return answers[0] if isinstance(inputs, str) or isinstance(inputs[0], Mapping) else answers

    def _encode(self, prompt: Prompt) -> list[int]:
        if prompt.messages and _is_prefill(prompt):
            return self._inspector.encode_prefill(prompt.messages, prompt.where)
        placed = (prompt.where, prompt.messages or prompt.text or "")
        return self._inspector.encode_prompts(self._cell, [placed])["ids"][0]

    def _continuation(self, prompt_ids: list[int], new_ids: list[int]) -> str:
        # Decoded together, because some tokenizers drop the space before a first token.
        prompt, whole = (
            self._inspector.tokenizer.decode(ids, skip_special_tokens=True)
            for ids in (prompt_ids, prompt_ids + new_ids)
        )
        return whole[len(prompt) :]


def _is_prefill(prompt: Prompt) -> bool:
    """transformers' pipeline continues a conversation's last message if it is the assistant's."""
    return prompt.messages is not None and prompt.messages[-1]["role"] == "assistant"


def _whole(prompt: Prompt, continuation: str) -> str | list[dict]:
    if prompt.messages is None:
        return f"{prompt.text}{continuation}"
    if _is_prefill(prompt):
        *earlier, last = prompt.messages
        return [*earlier, {"role": "assistant", "content": last["content"] + continuation}]
    return [*prompt.messages, {"role": "assistant", "content": continuation}]


def _resolve(cells: list[Cell]) -> Cell:
    if len(cells) != 1:
        raise BadInput("A Pipeline runs one config, and this is a sweep.")
    cell = cells[0]
    cell.workload.prompt, cell.workload.file, cell.workload.stop_at_eos = "requests bring the text", None, True
    normalize(cell, None)
    backend = build_backend(cell.backend)
    if cell.ranks != 1 or cell.python or backend.interpreter():
        raise Unsupported("A Pipeline runs in this process: on one rank, and with no other Python, such as IPEX's.")
    plan = Planned(cell, backend)
    place(plan, describe_devices(), None)
    if plan.refusal:
        raise Unsupported(plan.refusal)
    os.environ["DS_ACCELERATOR"] = cell.device  # DeepSpeed reads it on import
    files = Files()
    sources = files.find(cell.model)
    files.fetch(cell.model, download=True)
    return with_folders(cell, {source.name: source.folder for source in sources})


def _scratch(owner: object) -> Path:
    folder = tempfile.mkdtemp(prefix="harness-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
