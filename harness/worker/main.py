"""A worker's life: take its cores and device, meet the other ranks, and carry out the job's steps."""

import os
import re
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from harness.channel import Channel, Message
from harness.checkpoints.sources import content_id, fetch_weights, locate
from harness.config import Cell, from_dict
from harness.errors import BadInput, Unsupported
from harness.worker import actions
from harness.worker.cores import bind
from harness.worker.job import Job, Seat, Source, Step, scratch_folder, with_folders
from harness.worker.world import World

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|bad_alloc", re.IGNORECASE)


def work(order: Message, events: Channel) -> int:
    """Returns the exit code."""
    job = Job(**order["job"])
    steps = [from_dict(Step, step) for step in order["job"]["steps"]]
    seat = Seat(**order["seat"])
    sys.path.extend(job.import_paths)
    transformers.logging.disable_progress_bar()
    try:
        session = _start(steps[0], seat, order, events)
        folders = _find_sources([Source(**source) for source in order["job"]["sources"]], steps[0].cell, session.world)
        for index, step in enumerate(steps):
            with torch.no_grad():
                result = getattr(actions, step.action)(session, with_folders(step.cell, folders), **step.arguments)
            events.send("done", index=index, result=result)
            session.world.barrier()  # so that a later failure is never blamed on this step
    except Exception as error:
        traceback.print_exc()
        events.send("error", **_classify(error))
        return 1
    return 0


def _start(first: Step, seat: Seat, order: Message, events: Channel) -> actions.Session:
    cell = first.cell
    os.environ["DS_ACCELERATOR"] = "cuda" if cell.device == "cuda" else "cpu"  # DeepSpeed reads it on import
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    if first.action == "capture":
        from harness.capture.recording import make_reproducible

        make_reproducible(cell.seed)
    binding = bind(seat, cell.threads)
    os.environ["OMP_NUM_THREADS"] = str(binding.threads)  # for libraries that bring their own OpenMP
    torch.set_num_threads(binding.threads)
    torch.manual_seed(cell.seed)
    on_gpu = cell.device == "cuda" and first.action != "inspect"  # inspecting needs no device, and there may be none
    device = torch.device("cuda", seat.local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    scratch = scratch_folder(order["token"])
    scratch.mkdir(mode=0o700, exist_ok=True)
    if seat.size > 1:
        _meet(seat, scratch, order, device)
    world = World(device, scratch, seat.rank, seat.size, seat.local_rank, seat.local_size, _Reporter(events).phase)
    return actions.Session(world, binding)


def _meet(seat: Seat, scratch: Path, order: Message, device: torch.device) -> None:
    values = (seat.rank, seat.size, seat.local_rank, seat.local_size, seat.local_size, seat.lead_host, order["port"])
    os.environ.update(zip(_RANK_VARIABLES, map(str, values), strict=True))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", seat.interface)
    timeout = timedelta(days=30)  # supervisors notice a hang, and can say whose it is
    store: dist.Store
    if seat.local_size == seat.size:
        # torch's usual store would listen on every interface.
        store = dist.FileStore(str(scratch / "rendezvous"), seat.size)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", seat.interface)
    else:
        store = dist.TCPStore(seat.lead_host, order["port"], seat.size, seat.rank == 0, timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.size, timeout=timeout)


def _find_sources(sources: list[Source], cell: Cell, world: World) -> dict[str, str]:
    if world.local_size == world.size or world.rank == 0:
        return {source.name: source.folder for source in sources}
    world.phase("download")
    folders = {}
    for source in sources:
        folder = locate(source.name, source.revision) if source.from_hub else locate(source.folder)
        if source.name == cell.model.name and cell.model.weights == "pretrained":
            fetch_weights(source.name if source.from_hub else source.folder, folder)
            if not source.from_hub and content_id(folder) != source.revision:
                raise BadInput(f"{folder} differs from rank 0's copy.\nGive every machine the same files.")
        folders[source.name] = str(folder)
    return folders


class _Reporter:
    """Tells the supervisor of each new phase, and of progress within one at most once a second."""

    def __init__(self, events: Channel) -> None:
        self._events = events
        self._last = ("", 0.0)

    def phase(self, name: str) -> None:
        now = time.monotonic()
        if name != self._last[0] or now - self._last[1] >= 1:
            self._events.send("phase", name=name)
            self._last = (name, now)


def _classify(error: Exception) -> dict[str, str]:
    if isinstance(error, BadInput):
        return {"kind": "unsupported" if isinstance(error, Unsupported) else "input", "text": str(error)}
    text = f"{type(error).__name__}: {error}".strip()[:1000]
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return {"kind": "oom", "text": text}
    return {"kind": "disk" if "No space left" in text else "error", "text": text}
