"""How fast this machine reads its memory, which bounds how fast it can decode."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

CPU_BYTES, GPU_BYTES = 2**29, 2**32  # several times the last-level cache
SECONDS_PER_READER = 0.2


def measure_bandwidth(device: torch.device) -> float:
    """Read bandwidth in GB/s with the current threads: the best pass of several ways of reading one large buffer."""
    values = _filled_buffer(device)
    first, second = values.chunk(2)
    # Which of these comes closest to the memory's limit depends on the processor and on torch's build.
    readers: list[Callable[[], torch.Tensor]] = [
        values.sum,
        partial(torch.dot, first, second),
        partial(torch.mv, values.view(-1, 4096), values[:4096]),
    ]
    return values.nbytes / min(_best_seconds(reader) for reader in readers) / 1e9


def _filled_buffer(device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        mebibytes = min(GPU_BYTES, torch.cuda.mem_get_info(device)[0] // 2) >> 20
        return torch.ones(mebibytes << 18, dtype=torch.float32, device=device)
    # NumPy asks for huge pages, which fill faster and keep page walks out of the measurement.
    return torch.from_numpy(np.empty(CPU_BYTES // 4, np.float32)).fill_(1)


def _best_seconds(reader: Callable[[], torch.Tensor]) -> float:
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < SECONDS_PER_READER:
        start = time.perf_counter()
        reader().view(-1)[0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return min(seconds)
