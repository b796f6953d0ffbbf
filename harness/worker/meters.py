"""What the samples cost besides time: memory and energy, and how busy the machine was. Read outside the samples."""

import ctypes
import gc
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.worker.environment import nvml
from harness.worker.world import World

RAPL = Path("/sys/class/powercap")
MOST_WATTS = 500  # of one CPU package
SHORTEST_ENERGY_S = 1.0  # counters move about ten times a second


def settle_allocator() -> None:
    """Put malloc in the state that a long-running process reaches, whatever this one has done so far.

    glibc maps each large block afresh until it has seen one that large freed, so a first cell would be slower.
    """
    torch.empty(2**25 - 2**14, dtype=torch.uint8)


def release_memory(world: World) -> None:
    """Hand back what loading and earlier cells left in the allocators, so that it does not count for this cell."""
    gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


class Meters:
    """Started when it is made."""

    def __init__(self, world: World, rapl: Path = RAPL) -> None:
        self._world = world
        self._rapl = rapl
        on_gpu = world.device.type == "cuda"
        self._gpus = [i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i)] if on_gpu else []
        self._peak_was_reset = self._reset_peak()
        self._counters = self._energy_counters()
        self._joules = 0.0 if self._counters else None
        self._started = self._polled = time.perf_counter()
        self._own_cpu_s, self._busy_s = time.process_time(), _busy_s()

    def poll(self, every_s: float = 10) -> None:
        """Add up the energy so far. RAPL's counters wrap every few minutes, so call this between samples."""
        elapsed = time.perf_counter() - self._polled
        if self._joules is None or elapsed < every_s:
            return
        counters = self._energy_counters()
        if len(counters) != len(self._counters) or any(elapsed * MOST_WATTS > wrap for _, wrap in counters):
            self._joules = None  # a whole wrap may have gone unseen
            return
        self._joules += sum((new - old) % wrap for (old, wrap), (new, _) in zip(self._counters, counters, strict=True))
        self._counters, self._polled = counters, self._polled + elapsed

    def read(self) -> dict[str, Any]:
        wall_s = time.perf_counter() - self._started
        return {
            "wall_s": wall_s,
            "own_cpu_s": time.process_time() - self._own_cpu_s,
            "busy_s": [end - start for start, end in zip(self._busy_s, _busy_s(), strict=False)],
            "energy_j": self._energy_j() if wall_s >= SHORTEST_ENERGY_S else None,
            "peak_memory_bytes": self._peak_bytes(),
            "gpu_is_shared": self._gpu_is_shared(),
        }

    def _reset_peak(self) -> bool:
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            return True
        return False

    def _peak_bytes(self) -> int | None:
        if self._gpus:
            return sum(map(torch.cuda.max_memory_allocated, self._gpus))
        found = self._peak_was_reset and re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None

    def _energy_counters(self) -> list[tuple[float, float]]:
        """Each counter's joules, and the value at which it wraps. Empty where they cannot be read."""
        try:
            if self._gpus:
                return [(nvml().nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3, 2**64) for gpu in self._handles()]
            zones = sorted(self._rapl.glob("intel-rapl:?"))
            packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
            return [
                (int((zone / "energy_uj").read_text()) / 1e6, int((zone / "max_energy_range_uj").read_text()) / 1e6)
                for zone in packages
            ]
        except Exception:  # usually root's alone, and NVML has its own error classes
            return []

    def _energy_j(self) -> float | None:
        self.poll(every_s=0)
        if not self._joules:
            return None
        if not self._gpus and self._world.local_rank > 0:
            return 0.0  # this machine's first rank reports the CPUs that they all share
        return self._joules

    def _gpu_is_shared(self) -> bool:
        with suppress(Exception):
            return any(len(nvml().nvmlDeviceGetComputeRunningProcesses(gpu)) > 1 for gpu in self._handles())
        return False

    def _handles(self) -> list[Any]:
        # By UUID, because NVML ignores CUDA_VISIBLE_DEVICES.
        return [nvml().nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(i).uuid}") for i in self._gpus]


def _busy_s() -> list[float]:
    """How long each of the machine's CPUs has been busy, or taken by the hypervisor."""
    not_busy = ("idle", "iowait", "guest", "guest_nice")  # guests count as user time too
    every_cpu = [times._asdict() for times in psutil.cpu_times(percpu=True)]
    return [sum(seconds for kind, seconds in times.items() if kind not in not_busy) for times in every_cpu]
