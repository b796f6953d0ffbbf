"""Which cores a rank gets."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.worker.job import Seat


class Core(NamedTuple):
    socket: int
    cpu: int  # its first hardware thread


class Binding(NamedTuple):
    threads: int
    cores: list[int] | None  # None: we left the placing of threads to the system, or to OpenMP
    oversubscribed: bool


def physical_cores() -> list[Core]:
    """Those that this process may use."""
    if sys.platform != "linux":
        return [Core(0, cpu) for cpu in range(psutil.cpu_count(logical=False) or 1)]
    cores: dict[str, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            siblings = (topology / "thread_siblings_list").read_text()
            cores.setdefault(siblings, Core(int((topology / "physical_package_id").read_text()), cpu))
        except OSError:  # some sandboxes hide the topology
            cores[str(cpu)] = Core(0, cpu)
    return sorted(cores.values())


def cpu_quota() -> int:
    """How many cores' worth of time this container may take."""
    with suppress(OSError, ValueError):  # no cgroup, or its quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, int(quota) // int(period))
    return sys.maxsize


def openmp_binding(variables: Mapping[str, str]) -> str | None:
    """The variable by which the user has OpenMP bind threads, if any. It chooses cores as torch is imported."""
    names = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
    return next((name for name in names if variables.get(name, "").lower() not in ("", "false")), None)


def divide(cores: list[Core], ranks: int, threads: int) -> list[list[int]] | None:
    """Disjoint cores for each rank, within one socket each if that can be done. None if there are too few."""
    if ranks * threads > len(cores):
        return None
    sockets = [[core.cpu for core in group] for _, group in groupby(cores, lambda core: core.socket)]
    for pools in (sockets, [[core.cpu for core in cores]]):
        shares = [pool[at : at + threads] for pool in pools for at in range(0, len(pool) - threads + 1, threads)]
        if len(shares) >= ranks:
            break
    return shares[:ranks]


def bind(seat: Seat, threads: int | None) -> Binding:
    """Bind this process, before it starts any thread."""
    cores = physical_cores()
    usable = min(len(cores), cpu_quota())
    ranks, index = (1, 0) if seat.bound else (seat.local_size, seat.local_rank)
    threads = threads or max(1, usable // ranks)
    shares = divide(cores, ranks, threads)
    # Under a quota the cores are other containers' too, and all would choose the first ones.
    if shares is None or usable < len(cores) or openmp_binding(os.environ) or sys.platform != "linux":
        return Binding(threads, None, ranks * threads > usable)
    os.sched_setaffinity(0, shares[index])
    return Binding(threads, shares[index], False)
