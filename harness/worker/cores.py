"""Which cores a rank gets."""

import os
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.worker.job import Seat


class Core(NamedTuple):
    socket: int
    cpu: int  # its first hardware thread


def usable_cores() -> list[Core]:
    """The physical cores that this process may use, and no more than its container's CPU quota pays for."""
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
    count = len(cores)
    with suppress(OSError, ValueError):  # no cgroup, or its quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = max(1, int(quota) // int(period))
    return sorted(cores.values())[:count]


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


def bind(seat: Seat, threads: int | None) -> tuple[int, list[int] | None]:
    """Bind this process, before it starts any thread. Returns its thread count, and its cores if it was bound."""
    cores = usable_cores()
    ranks, index = (1, 0) if seat.bound else (seat.local_size, seat.local_rank)
    threads = threads or max(1, len(cores) // ranks)
    shares = divide(cores, ranks, threads)
    if shares is None or sys.platform != "linux":
        return threads, None
    os.sched_setaffinity(0, shares[index])
    return threads, shares[index]
