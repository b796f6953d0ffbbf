"""One untimed pass under torch.profiler: a trace for each rank, and where prefill and decode spend their time."""

import gzip
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, record_function

from harness.backends.base import Engine, Request
from harness.worker.bandwidth import measure_bandwidth
from harness.worker.world import World

TOP_OPERATORS = 10
MOST_DECODE_STEPS = 16  # an eager step is thousands of events, and later steps repeat them
FIRST_TOKEN = "harness::first_token"


def profile(engine: Engine, request: Request, world: World, folder: Path) -> dict[str, Any]:
    """Write `folder/rank{N}.json.gz`, and return each phase's top operators and the machine's bandwidth.

    Operators are kernels on a GPU. `ms` and `calls` are totals: of the prefill, and of `decode_steps` steps.
    """
    on_gpu = world.device.type == "cuda"
    steps = 0

    def mark() -> None:
        nonlocal steps
        steps += 1
        if steps == 1:
            world.synchronize()  # so that every prefill kernel starts before the boundary
            with record_function(FIRST_TOKEN):
                pass

    world.barrier()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.no_grad(), torch.profiler.profile(activities=activities) as profiler:
        engine.generate(replace(request, new_tokens=min(request.new_tokens, 1 + MOST_DECODE_STEPS)), mark)
        world.synchronize()
    _write_trace(profiler, folder / f"rank{world.rank}.json.gz")

    events = profiler.events() or []
    boundary = min(event.time_range.start for event in events if event.name == FIRST_TOKEN)
    operators = _kernels(events) if on_gpu else _host_operators(events)
    world.barrier()  # ranks measure together, so each sees the share of the bandwidth that it decodes with
    return {
        "prefill": _top((name, us) for name, start, us in operators if start < boundary),
        "decode": _top((name, us) for name, start, us in operators if start >= boundary and steps > 1),
        "decode_steps": steps - 1,
        "machine_gb_s": measure_bandwidth(world.device),
    }


def _host_operators(events: Iterable[Any]) -> list[tuple[str, float, float]]:
    """Name, start and microseconds of each operator, less the operators that it called."""
    return [(e.name, e.time_range.start, e.self_cpu_time_total) for e in events if e.name != FIRST_TOKEN]


def _kernels(events: Iterable[Any]) -> list[tuple[str, float, float]]:
    """Name, start and microseconds of each kernel. One that starts early to wait for another is not charged twice."""
    kernels, busy_until = [], 0.0
    on_device = (e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation)
    for event in sorted(on_device, key=lambda event: event.time_range.end):
        start, end = event.time_range.start, event.time_range.end
        kernels.append((event.name, start, end - max(start, busy_until)))
        busy_until = end
    return kernels


def _top(timings: Iterable[tuple[str, float]]) -> list[dict[str, Any]]:
    by_name = defaultdict(list)
    for name, microseconds in timings:
        by_name[name].append(microseconds)
    ranked = sorted(by_name.items(), key=lambda item: -sum(item[1]))[:TOP_OPERATORS]
    return [{"name": name, "ms": sum(times) / 1e3, "calls": len(times)} for name, times in ranked]


def _write_trace(profiler: torch.profiler.profile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    plain = path.with_suffix("")
    profiler.export_chrome_trace(str(plain))
    with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=3) as target:
        shutil.copyfileobj(source, target)
    plain.unlink()
