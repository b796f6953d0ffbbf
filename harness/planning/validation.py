"""Mistakes that show in a config alone, and the one spelling of each setting."""

import os
import re
import shutil
from pathlib import Path

from harness.backends.base import build_backend
from harness.config import DTYPE_ALIASES, DTYPE_BYTES, Cell
from harness.errors import BadInput, require_choice
from harness.texts.prompts import check_parameters, settle_options

MAX_BATCH_TOKENS = 2**24
MAX_RANKS = 1024
SCORING_CHARACTERS = 20_000  # of the user's text; the passages need only a few hundred tokens
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_SIZE = re.compile(r"\d+(\.\d+)?[KMG]i?B", re.IGNORECASE)


def normalize(cell: Cell, runner_ranks: int | None) -> None:
    """Check a cell, and settle in place whatever needs no look at the machine or the model."""
    cell.dtype = DTYPE_ALIASES.get(cell.dtype.lower(), cell.dtype.lower())
    if re.search(r"int|nf4|(fp|float)[48]", cell.dtype):
        raise BadInput(
            f"dtype={cell.dtype} is a weight format.\nChoose a backend for it, such as hf-int8 or fused-int4."
        )
    require_choice("dtype", cell.dtype, ["auto", *DTYPE_BYTES])
    cell.device = cell.device.lower()
    require_choice("device", cell.device, ["auto", "cpu", "cuda"])
    if runner_ranks and cell.ranks not in (None, runner_ranks):
        raise BadInput(f"ranks={cell.ranks} contradicts the runner, which started {runner_ranks}.\nLeave ranks out.")
    cell.ranks = (runner_ranks or 1) if cell.ranks is None else cell.ranks
    _check_counts(cell)
    model, fidelity = cell.model, cell.fidelity
    for path in (
        cell.output,
        cell.python,
        cell.workload.file,
        model.name,
        model.tokenizer,
        fidelity.file,
        fidelity.reference,
    ):
        if path and os.path.expanduser(path).startswith("~"):  # noqa: PTH111 (Path's raises)
            raise BadInput(f"{path} is in the home of a user who does not exist.")
    build_backend(cell.backend).validate()
    _normalize_workload(cell)
    _normalize_model(cell)
    _normalize_fidelity(cell)
    _check_placement(cell)
    if cell.python is not None and not shutil.which(Path(cell.python).expanduser()):
        raise BadInput(f"python={cell.python} is not a program.\nName an interpreter, such as env/bin/python.")


def parse_part(part: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", part)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BadInput(f"part={part} is not of the form i/n.\nCount from 1: part=1/3, part=2/3 and part=3/3.")
    return int(found[1]), int(found[2])


def check_output(output: str) -> None:
    """Refuse a table that could not be written, without creating anything."""
    folder = Path(output).expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not output.strip() or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"output={output} cannot be written.\nName a folder that you may write to.")
    if existing == folder:
        strangers = (p for p in folder.iterdir() if not p.name.startswith((".", "_")) and not p.match("rows-*.parquet"))
        if stranger := next(strangers, None):
            raise BadInput(
                f"output={output} holds {stranger.name}, so pandas could not read it as a table.\n"
                f"Name a new folder, such as {Path(output) / 'table'}, or an existing table."
            )


def _check_counts(cell: Cell) -> None:
    workload, measure = cell.workload, cell.measure
    limits = {
        "ranks": (cell.ranks, 1, MAX_RANKS),
        "threads": (cell.threads, 1, 4096),
        "workload.batch_size": (workload.batch_size, 1, 2**16),
        "workload.prompt_tokens": (workload.prompt_tokens, 1, MAX_BATCH_TOKENS),
        "workload.new_tokens": (workload.new_tokens, 1, MAX_BATCH_TOKENS),
        "measure.warmup": (measure.warmup, 0, 10**5),
        "measure.repeats": (measure.repeats, 1, 10**5),
        "measure.rounds": (measure.rounds, 1, 1000),
        "capture.steps": (cell.capture.steps, 1, 10**5),
        "seed": (cell.seed, 0, 2**32 - 1),
        "timeout_s": (cell.timeout_s, 1, 10**6),
        "fidelity.max_kl": (cell.fidelity.max_kl, 0, 10**6),
    }
    for key, (value, least, most) in limits.items():
        if value is not None and not least <= value <= most:
            raise BadInput(f"{key}={value} is out of range.\nIt must be at least {least} and at most {most:,}.")
    if workload.batch_size * (workload.prompt_tokens + workload.new_tokens) > MAX_BATCH_TOKENS:
        raise BadInput(f"One batch would hold more than {MAX_BATCH_TOKENS:,} tokens, which is the limit.\nShrink it.")


def _normalize_workload(cell: Cell) -> None:
    workload = cell.workload
    if "max_new_tokens" in workload.generate:
        raise BadInput("workload.generate.max_new_tokens is not a sampling option.\nSet workload.new_tokens.")
    workload.generate = check_parameters(workload.generate, "workload.generate")
    settle_options(workload.generate, {}, "workload.generate")
    if workload.prompt is not None and workload.file is not None:
        raise BadInput("workload.prompt and workload.file are both set.\nKeep one.")
    if workload.field and not workload.file:
        raise BadInput("workload.field names a column of workload.file, which is not set.")
    if workload.chat and not has_own_prompts(cell):
        raise BadInput("workload.chat applies to your own prompts.\nAdd workload.prompt or workload.file.")


def has_own_prompts(cell: Cell) -> bool:
    return cell.workload.prompt is not None or cell.workload.file is not None


def _normalize_model(cell: Cell) -> None:
    model = cell.model
    require_choice("model.weights", model.weights, ["pretrained", "random"])
    if not model.name.strip():
        raise BadInput("model.name is empty.\nName a hub id or a folder.")
    if model.weights == "pretrained" or model.revision or model.shape.get("_name_or_path", model.name) != model.name:
        model.shape = {}
    elif model.shape:
        needs_text = has_own_prompts(cell) or cell.fidelity.text or cell.fidelity.file
        model.tokenizer = (model.tokenizer or model.name) if needs_text else None


def _normalize_fidelity(cell: Cell) -> None:
    fidelity = cell.fidelity
    asked = [key for key in ("max_kl", "reference", "text", "file") if getattr(fidelity, key) is not None]
    if fidelity.enabled is None:
        fidelity.enabled = cell.model.weights == "pretrained" or bool(asked)
    if asked and not fidelity.enabled:
        raise BadInput(f"fidelity.{asked[0]} has no effect with fidelity.enabled=false.\nDrop one of them.")
    if fidelity.file is not None:
        if fidelity.text is not None:
            raise BadInput("fidelity.text and fidelity.file are both set.\nKeep one.")
        try:
            with Path(fidelity.file).expanduser().open(encoding="utf-8-sig") as file:
                # The text is stored, so that a rerun scores on the same and a changed file is a changed config.
                fidelity.text, fidelity.file = file.read(SCORING_CHARACTERS).strip(), None
        except (OSError, UnicodeError) as error:
            raise BadInput(f"fidelity.file={fidelity.file} cannot be read as UTF-8 text: {error}") from error
    if fidelity.text is not None and not fidelity.text.strip():
        raise BadInput("The text to score on is empty.\nGive a few paragraphs, or leave it out.")


def _check_placement(cell: Cell) -> None:
    placement = cell.placement
    if placement.device_map is not None and not isinstance(placement.device_map, dict):
        require_choice("placement.device_map", placement.device_map, _DEVICE_MAPS)
    placement.max_memory = {str(device): size for device, size in placement.max_memory.items()}
    for device, size in placement.max_memory.items():
        if not (type(size) is int and size >= 0) and not _SIZE.fullmatch(str(size)):
            raise BadInput(f"placement.max_memory gives {device} {size}, which is no size.\nWrite 10GiB or 500MB.")
    if isinstance(placement.device_map, dict) and placement.max_memory:
        raise BadInput("placement.max_memory has no effect on an explicit device map.\nKeep one.")
    if placement.no_split and not (placement.device_map or placement.max_memory):
        raise BadInput("placement.no_split has no effect on one device.\nAdd placement.device_map=auto.")
