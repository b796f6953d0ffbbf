"""What a worker can be asked to do. Each public function is one `Step.action`, and returns plain data."""

import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from harness.backends.base import Engine, Request, build_backend
from harness.config import Cell, digest
from harness.errors import BadInput, Unsupported
from harness.samples import Sample
from harness.worker import scoring
from harness.worker.configs import load_tokenizer
from harness.worker.cores import Binding
from harness.worker.environment import describe_environment
from harness.worker.inspection import Inspector, describe_devices
from harness.worker.job import Batch
from harness.worker.loading import load_model
from harness.worker.meters import Meters, release_memory, settle_allocator
from harness.worker.timing import make_request, timed, warm_up_requests
from harness.worker.world import World


@dataclass
class Session:
    """What one worker's steps share."""

    world: World
    binding: Binding
    load_s: float = 0.0
    inspectors: dict[str, Inspector] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # by batch size: nothing else differs
    _engine: Engine | None = None

    def engine(self, cell: Cell) -> Engine:
        if self._engine is None:
            backend = build_backend(cell.backend)
            backend.start(cell, self.world)
            self.world.phase("load")
            settle_allocator()
            start = time.perf_counter()
            self._engine = backend.prepare(backend.load(cell, self.world), cell, self.world)
            self.world.synchronize()
            self.load_s = time.perf_counter() - start
        return self._engine


def devices(session: Session, cell: Cell) -> dict[str, Any]:
    return describe_devices()


def bandwidth(session: Session, cell: Cell) -> float:
    from harness.worker.bandwidth import measure_bandwidth

    return measure_bandwidth(session.world.device)


def load(session: Session, cell: Cell) -> None:
    Inspector(cell).check_backend(cell)
    session.engine(cell)


def inspect(session: Session, cell: Cell, question: str, **arguments: Any) -> dict[str, Any]:
    """One of the Inspector's answers. A refusal is an answer too, since other cells may be fine."""
    inspector = session.inspectors.setdefault(digest(cell.model), Inspector(cell))
    try:
        return {"answer": getattr(inspector, question)(cell, **arguments)}
    except Unsupported as error:
        return {"unsupported": str(error)}
    except BadInput as error:
        return {"bad_input": str(error)}
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:  # transformers' ways to reject a file
        return {"bad_input": f"The model cannot be read: {type(error).__name__}: {' '.join(str(error).split()):.300}"}


def reference(session: Session, cell: Cell, passages: list[list[int]], path: str) -> None:
    session.world.phase("reference")
    scoring.save_reference(load_model(cell, session.world), passages, session.world.device, Path(path))


def measure(session: Session, cell: Cell, batches: list[dict[str, Any]]) -> dict[str, Any]:
    world, started_at = session.world, datetime.now(UTC).isoformat()
    engine = session.engine(cell)
    requests = [make_request(Batch(**batch), world.device) for batch in batches]
    release_memory(world)
    start = time.perf_counter()
    for request in warm_up_requests(requests, cell.measure.warmup, build_backend(cell.backend).compiled):
        world.phase("warm-up")
        timed(engine, request, world, cell.seed)
    warmup_s = time.perf_counter() - start

    for _ in range(3):
        graphs, meters, start = counters["stats"]["unique_graphs"], Meters(world), time.perf_counter()
        passes, output_ids = _time_passes(engine, requests, cell, world, meters)
        usage = meters.read()
        if not world.any(counters["stats"]["unique_graphs"] != graphs):
            break
        warmup_s += time.perf_counter() - start  # something compiled, so those calls were only more warm-up
    else:
        raise RuntimeError("the model compiles again in every pass, so no sample is free of compilation")

    device_map = getattr(engine.model, "hf_device_map", None)
    return {
        "started_at": started_at,
        "passes": passes,
        "output_ids": output_ids if world.rank == 0 else None,
        "outputs": _decode(cell, output_ids) if world.rank == 0 else None,
        "output_digest": digest(output_ids),
        "load_s": session.load_s,
        "warmup_s": warmup_s,
        "threads": torch.get_num_threads(),
        "cores": session.binding.cores,
        "oversubscribed": session.binding.oversubscribed,
        "placement": {name: str(device) for name, device in device_map.items()} if device_map else None,
        "facts": asdict(engine.facts),
        "environment": describe_environment(world.device),
        **usage,
    }


def score(session: Session, cell: Cell, passages: list[list[int]], path: str) -> dict[str, float]:
    size = cell.workload.batch_size
    if size not in session.scores:
        stored = Path(path) if session.world.rank == 0 else None
        session.scores[size] = scoring.score(session.engine(cell), passages, size, stored, session.world)
    return session.scores[size]


def profile(session: Session, cell: Cell, batch: dict[str, Any], folder: str) -> dict[str, Any]:
    from harness.worker import profiling

    engine, request = session.engine(cell), make_request(Batch(**batch), session.world.device)
    session.world.phase("profile")
    timed(engine, request, session.world, cell.seed)  # this worker may last have run another shape, or none
    Path(folder).mkdir(parents=True, exist_ok=True)
    return profiling.profile(engine, request, session.world, Path(folder))


def capture(
    session: Session, cell: Cell, batch: dict[str, Any], tokens: list[int], folder: str, metadata: dict[str, Any]
) -> list[str]:
    from harness.capture.recording import record

    world = session.world
    engine, request = session.engine(cell), make_request(Batch(**batch), world.device)
    world.phase("capture")
    forced = torch.tensor([tokens] * len(request.input_ids), device=world.device)
    return record(engine, request, forced, cell, world, Path(folder), metadata)


def _time_passes(
    engine: Engine, requests: list[Request], cell: Cell, world: World, meters: Meters
) -> tuple[list[list[Sample]], list[list[int]]]:
    passes: list[list[Sample]] = []
    for _ in range(cell.measure.repeats):
        passes.append([])
        output_ids = []
        for request in requests:
            world.phase("timing")
            sample, sequences = timed(engine, request, world, cell.seed)
            passes[-1].append(sample)
            output_ids += sequences
            meters.poll()
    return passes, output_ids


def _decode(cell: Cell, output_ids: list[list[int]]) -> list[str] | None:
    # A tokenizer can take 100 MB, so keeping it would count in later cells' peak memory and not in the first's.
    tokenizer = load_tokenizer(cell.model)
    return None if tokenizer is None else tokenizer.batch_decode(output_ids, skip_special_tokens=True)
