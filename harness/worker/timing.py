"""Timing generate calls."""

import time
from collections.abc import Callable
from typing import Any

import torch

from harness.backends.base import Engine, Request
from harness.samples import Sample
from harness.worker.job import Batch
from harness.worker.world import World

Clock = Callable[[], float]


def make_request(batch: Batch, device: torch.device) -> Request:
    width = max(map(len, batch.ids))
    ids = torch.tensor([[batch.pad_id] * (width - len(row)) + row for row in batch.ids], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch.ids], device=device)
    return Request(ids, mask, batch.new_tokens, batch.sampling, tuple(batch.stop_ids))


def cut_at_stops(tokens: torch.Tensor, request: Request) -> list[list[int]]:
    """Each sequence up to and including its first stop id. What follows is padding."""
    sequences = []
    for row in tokens.tolist():
        stop = next((index for index, token in enumerate(row) if token in request.stop_ids), None)
        if stop is None and len(row) != request.new_tokens:
            raise RuntimeError(f"the backend generated {len(row)} tokens where {request.new_tokens} were asked for")
        sequences.append(row if stop is None else row[: stop + 1])
    return sequences


def timed(
    engine: Engine, request: Request, world: World, seed: int, clock: Clock = time.perf_counter
) -> tuple[Sample, list[list[int]]]:
    """One sample, and the tokens that it generated."""
    torch.manual_seed(seed)  # every call does the same work, and ranks that sample cannot part ways
    marks = _EventMarks(world, request.new_tokens) if world.device.type == "cuda" else _ClockMarks(clock)
    world.synchronize()
    world.barrier()
    marks.mark()
    start = clock()
    tokens = engine.generate(request, marks.mark)
    world.synchronize()
    latency = clock() - start

    sequences = cut_at_stops(tokens, request)
    steps, times = max(map(len, sequences)), marks.since_first()
    if len(times) < steps or len(sequences) != len(request.input_ids):
        raise RuntimeError(f"the backend marked {len(times)} of {steps} steps, and returned {len(sequences)} sequences")
    sample = Sample(
        latency_s=latency,
        token_times_s=times[:steps],
        sequences=len(sequences),
        prompt_tokens=int(request.attention_mask.sum()),
        new_tokens=sum(map(len, sequences)),
    )
    return sample, sequences


def warm_up_requests(requests: list[Request], calls: int, compiled: bool) -> list[Request]:
    """A compiled backend meets every kind of call at least once, so that it never compiles inside a sample."""
    if not compiled:
        return requests[:1] * calls
    kinds = {
        (
            request.input_ids.shape,
            request.new_tokens,
            str(request.sampling),
            tuple(request.attention_mask.sum(1).tolist()),  # a paged cache is sized by the real lengths
        ): request
        for request in reversed(requests)
    }
    return [*kinds.values(), *requests[:1] * (calls - 1)]


class _ClockMarks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._times: list[float] = []

    def mark(self) -> None:
        self._times.append(self._clock())

    def since_first(self) -> list[float]:
        return [moment - self._times[0] for moment in self._times[1:]]


class _EventMarks:
    """The GPU stamps each mark when it gets there, so the host never waits for a token."""

    def __init__(self, world: World, steps: int) -> None:
        self._stream = torch.cuda.current_stream(world.device)
        self._events: list[Any] = []
        # An event is created by its first use, which is better done outside the sample.
        self._spare = [self._stream.record_event(torch.cuda.Event(enable_timing=True)) for _ in range(steps + 1)]

    def mark(self) -> None:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._events.append(event)

    def since_first(self) -> list[float]:
        return [self._events[0].elapsed_time(event) / 1e3 for event in self._events[1:]]
