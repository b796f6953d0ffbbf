"""Running a program on several threads, with no Python between its steps.

Each thread takes its own share of a step's tasks, in order, and then whatever the others have not started. A step ends
when its tasks are done, not when every thread has arrived, so a thread that loses its core holds up one task at most.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import carray

from harness.backends.fused.cpu.attention import attend_tokens, count_attention, store_tokens
from harness.backends.fused.cpu.intrinsics import atomic_add, atomic_load, kernel, untyped, wait
from harness.backends.fused.cpu.products import count_products, multiply_block, prepare_row
from harness.backends.fused.cpu.records import JOB, LINE, MULTIPLY, PREPARE, STEP, STORE
from harness.config import digest
from harness.folders import cache_folder

SPINS_BEFORE_YIELDING = 4096
_ARRIVED = JOB.fields["arrived"][1]  # type: ignore[index]


@kernel
def _run_share(step: Any, job: Any, counter: int, first: int, end: int, scratch: int) -> int:
    """Run the unclaimed tasks from first to end, and return how many that was."""
    done = 0
    while first + atomic_load(counter) < end:  # a load leaves the counter in its owner's cache
        task = first + atomic_add(counter, 1)
        if task >= end:
            break
        if step.operation == PREPARE:
            prepare_row(step, task, scratch)
        elif step.operation == MULTIPLY:
            multiply_block(step, job, task, scratch)
        elif step.operation == STORE:
            store_tokens(step, job, task, scratch)
        else:
            if job.longest == 1:
                store_tokens(step, job, task, scratch)
            attend_tokens(step, job, task, scratch)
        done += 1
    return done


def _work(address: int) -> None:
    job = carray(untyped(address), 1, JOB)[0]
    steps, threads = carray(untyped(job.steps), job.step_count, STEP), job.threads
    thread = atomic_add(address + _ARRIVED, 1)
    scratch = job.scratch + thread * job.scratch_bytes
    for index in range(job.step_count):
        step, counters = steps[index], job.counters + index * (threads + 1) * LINE
        if step.operation == PREPARE:
            tasks = job.rows
        elif step.operation == MULTIPLY:
            tasks = count_products(step, job)
        elif step.operation == STORE and job.longest == 1:
            continue  # no other task reads a sequence's only new token, so the task that attends stores it
        else:
            tasks = count_attention(step, job)
        finished, turn = counters + threads * LINE, 0
        while turn == 0 or atomic_load(finished) < tasks:
            if turn < threads:
                owner = (thread + turn) % threads
                first, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
                done = _run_share(step, job, counters + owner * LINE, first, end, scratch) if first < end else 0
                if done:
                    atomic_add(finished, done)
            else:
                wait(turn > SPINS_BEFORE_YIELDING)
            turn += 1


@cache
def _compiled() -> Any:
    # Numba notices a change in this file only, so the folder is named after all of them.
    sources = digest([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder("numba") / sources)
    try:
        return numba.cfunc("void(int64)", cache=True, error_model="numpy")(_work)
    finally:
        numba.config.CACHE_DIR = users_folder


def launcher() -> Callable[[int, int], None]:
    """A function that runs the job at an address on a number of threads."""
    work = _compiled()
    # torch's own threads: a second pool would compete with them while they spin after each of torch's operators.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        return launch_on_python_threads
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return lambda job, threads: parallel(work.address, job, threads, 0)


def launch_on_python_threads(job: int, threads: int) -> None:
    """For builds of torch without GNU OpenMP."""
    list(_pool(threads).map(_compiled().ctypes, [job] * threads))


_pool = cache(ThreadPoolExecutor)
