"""The untimed pass that records a capture. It runs in a worker of its own."""

import json
import os
import random
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.backends.base import Engine, Request, build_backend
from harness.capture.hooks import Recorder
from harness.capture.layout import LOGITS, ROOT, VERSION, VERSION_KEY, Call, ModuleFacts, file_name
from harness.capture.weights import write_weights
from harness.checkpoints.tensorfile import MAX_HEADER_BYTES, TensorWriter, require_disk
from harness.config import DTYPE_BYTES, Cell
from harness.errors import Aborted, BadInput, suggest
from harness.worker.world import World

_HEADER_BYTES_PER_CALL = 1000  # about twice the usual. Too little costs a copy of the file, and nothing else.


def make_reproducible(seed: int) -> None:
    """Call this before CUDA starts, and never in a process that is timed."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # It would fill a cache's unused slots with NaN, which masking by multiplication lets through.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def check(skeleton: nn.Module, cell: Cell, batch_size: int, prompt_length: int, folder: Path | str) -> None:
    """Refuse a capture that cannot succeed, from a model with no weights."""
    modules = _named_modules(skeleton)
    for glob in _globs(cell):
        if not any(fnmatchcase(name, glob) for name in modules):
            raise BadInput(f"capture.modules={glob} matches no module of this model.\n{_nearest(glob, list(modules))}")
    chosen = _choose(modules, cell)
    remedy = "Narrow it with capture.modules or capture.steps, or use a smaller workload."
    if len(chosen) * cell.capture.steps * _HEADER_BYTES_PER_CALL > MAX_HEADER_BYTES:
        raise BadInput(
            f"{len(chosen):,} modules over {cell.capture.steps:,} steps are too many for one file.\n{remedy}"
        )
    # A lower bound: it leaves out masks and positions, the copies on other ranks, and the head's one position a step.
    head, embedding = skeleton.get_output_embeddings(), skeleton.get_input_embeddings()  # type: ignore[operator]
    hidden = embedding.weight.shape[-1]
    width = sum(_width(module, hidden) for module in chosen.values() if module not in (skeleton, head, embedding))
    values = width * batch_size * (prompt_length + cell.capture.steps - 1)
    if cell.capture.weights and not cell.backend.get("quant"):
        owned = {weight for module in chosen.values() for weight in module.parameters(recurse=False)}
        values += sum(weight.numel() for weight in owned)
    require_disk(Path(folder), values * DTYPE_BYTES[cell.dtype], "At the least, this capture", remedy)


@torch.no_grad()
def record(
    engine: Engine, request: Request, tokens: Tensor, cell: Cell, world: World, folder: Path, metadata: dict[str, Any]
) -> list[str]:
    """Write this rank's file, and return warnings about what it lacks."""
    if cell.backend and build_backend(cell.backend).compiled:
        # Compile before there are hooks, so that the capture is of the graph that was timed.
        engine.force(request, tokens, lambda logits: world.phase("capture"))
    modules = _choose(_named_modules(engine.model), cell)
    context = {
        **metadata,
        "rank": world.rank,
        "ranks": world.size,
        "sharded": world.size > 1 and engine.facts.sharded_fraction > 0,
        "dtypes": [cell.dtype, engine.facts.compute_dtype],
        "quant": engine.facts.quant,
        "input_ids": request.input_ids.tolist(),
        "attention_mask": request.attention_mask.tolist(),
        "tokens": tokens.tolist(),
    }
    room = (len(modules) + 1) * (request.new_tokens + 1) * _HEADER_BYTES_PER_CALL + 2 * len(json.dumps(context))
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with TensorWriter(Path(folder) / file_name(world.rank), min(room, MAX_HEADER_BYTES - 64)) as writer:
            recorder = Recorder(writer, world)
            with recorder.watching(modules):
                engine.force(request, tokens, recorder.end_step)
            ran = {modules[call.module] for call in recorder.calls if call.module != LOGITS}
            warnings = _describe_hidden(modules, recorder.calls, request.new_tokens)
            context |= {
                "calls": [vars(call) for call in recorder.calls],
                "modules": {name: vars(_facts(module, ran)) for name, module in modules.items() if module in ran},
                "weights": write_weights(writer, engine.model, modules, world) if cell.capture.weights else {},
                "missing": warnings,
            }
            writer.finish({VERSION_KEY: str(VERSION)} | {key: json.dumps(value) for key, value in context.items()})
    except OSError as error:
        raise Aborted(f"The capture could not be written to {folder}: {error.strerror or error}.") from error
    return warnings


def _facts(module: nn.Module, ran: set[nn.Module]) -> ModuleFacts:
    opaque = any(inner not in ran and _has_tensors(inner) for inner in module.modules())
    epsilon = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    return ModuleFacts(type(module).__name__, opaque, epsilon if isinstance(epsilon, float) else None)


def _has_tensors(module: nn.Module) -> bool:
    return bool(module._parameters or module._buffers)


def _describe_hidden(modules: Mapping[str, nn.Module], calls: list[Call], steps: int) -> list[str]:
    if not modules:
        return ["capture.modules matches none of the modules that this backend leaves, so only logits were captured"]
    seen = Counter(name for name, _ in {(call.module, call.step) for call in calls})
    # Containers never run, and a dropout may not. A module with weights should, at every step.
    expected = [name for name, module in modules.items() if _has_tensors(module) or seen[name]] or list(modules)
    never = [name for name in expected if not seen[name]]
    sometimes = [name for name in expected if 0 < seen[name] < steps]
    return [
        f"the capture lacks {len(names)} of {len(expected)} modules {when}, such as {names[len(names) > 1]}: "
        "they ran inside a compiled or traced graph, or were not called"
        for names, when in ((never, "at every step"), (sometimes, "at some steps"))
        if names
    ]


def _named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By transformers' names: torch.compile's wrapper gives its name up to the module that it wraps."""
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod") or ROOT: module
        for name, module in model.named_modules()
    }


def _globs(cell: Cell) -> list[str]:
    globs = cell.capture.modules
    return [str(glob) for glob in globs] if isinstance(globs, list | tuple) and globs else [str(globs)]


def _choose(modules: Mapping[str, nn.Module], cell: Cell) -> dict[str, nn.Module]:
    globs = _globs(cell)
    return {name: module for name, module in modules.items() if any(fnmatchcase(name, glob) for glob in globs)}


def _nearest(glob: str, names: list[str]) -> str:
    if any(fnmatchcase(name, f"*{glob}") for name in names):
        return f"Did you mean *{glob}?"
    patterns = {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names}
    return suggest(glob, patterns)


def _width(module: nn.Module, hidden: int) -> int:
    """How many values a module takes and returns for one token, at the least."""
    if isinstance(module, nn.Linear):
        return module.in_features + module.out_features
    return 2 * hidden if next(module.parameters(), None) is not None and not isinstance(module, nn.ModuleList) else 0
