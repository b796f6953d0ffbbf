"""A worker's place among the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    device: torch.device
    scratch: Path  # shared by this machine's ranks, and removed when the worker ends, however it ends
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    phase: Callable[[str], None] = lambda name: None  # names the work on the progress bar, and counts as progress

    def barrier(self) -> None:
        self.any(False)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on some rank. Every rank must call it."""
        if self.size == 1:
            return flag
        count = torch.tensor([float(flag)])
        dist.all_reduce(count)  # a CPU tensor goes through gloo, which sleeps while it waits
        return bool(count)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            # Placement may spread one rank's model over several GPUs.
            for index in range(torch.cuda.device_count()):
                if index == self.device.index or torch.cuda.memory_reserved(index):
                    torch.cuda.synchronize(index)
