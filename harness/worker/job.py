"""What a worker is asked to do, as plain data. Supervisors import this, so it must not import torch."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.config import Cell


@dataclass
class Batch:
    """The inputs of one generate call."""

    ids: list[list[int]]
    new_tokens: int
    sampling: dict[str, Any] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)
    pad_id: int = 0


@dataclass
class Source:
    """Where a checkpoint or tokenizer is on rank 0's machine, and what another machine needs to find the same."""

    name: str
    folder: str
    from_hub: bool
    revision: str | None = None  # the hub's commit, or a hash of a folder's content


@dataclass
class Step:
    """A call of one function in `harness.worker.actions`. The steps of a job share one loaded model."""

    action: str
    cell: Cell
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Seat:
    """A supervisor's place among the ranks."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    bound: bool = False  # the runner has already given this rank its own cores
    interface: str = "lo"  # the network interface that reaches the other ranks
    lead_host: str = "127.0.0.1"


@dataclass
class Job:
    steps: list[Step]
    python: str
    sources: list[Source] = field(default_factory=list)
    import_paths: list[str] = field(default_factory=list)  # config folders, which may hold a user's backend
    timeout_s: float = 1800.0


def scratch_folder(token: str) -> Path:
    return Path(tempfile.gettempdir()) / f"harness-{token}"


def remove_leftovers(token: str) -> None:
    """Remove what a job's workers keep on this machine: offloaded weights, the rendezvous, shared memory."""
    shutil.rmtree(scratch_folder(token), ignore_errors=True)
    for buffer in Path("/dev/shm").glob(f"*harness-{token}_*"):
        buffer.unlink(missing_ok=True)


def with_folders(cell: Cell, folders: dict[str, str]) -> Cell:
    """The cell with hub ids replaced by their folders, so that loading never touches the network."""
    model = cell.model
    if model.name in folders and not model.shape:
        model = replace(model, name=folders[model.name], revision=None)
    if model.tokenizer in folders:
        model = replace(model, tokenizer=folders[model.tokenizer])
    return replace(cell, model=model)
