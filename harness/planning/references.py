"""The cache of reference logits, and the job that fills it."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.config import Placement, digest
from harness.folders import cache_folder
from harness.planning.plan import Planned
from harness.worker.job import Job, Step

CACHE_BYTES = 2 * 2**30
_USABLE_SHARE = 0.8  # of a device's memory; activations need the rest


def reference_path(plan: Planned) -> Path:
    reference = plan.reference
    assert reference
    model, versions = reference.cell.model, reference.machine["environment"]["versions"]
    # Each kind of device draws its own random numbers.
    drawn = (reference.cell.seed, reference.cell.device) if model.weights == "random" else None
    weights = (reference.revision, model.shape, model.config, model.trust_remote_code, drawn)
    key = digest(weights, plan.passages, versions["transformers"], versions["torch"], versions["harness"])
    return cache_folder("references") / f"{key}.safetensors"


def is_cached(path: Path) -> bool:
    try:
        os.utime(path)  # so that it is the last to be evicted
    except OSError:
        return path.exists()
    return True


def reference_job(plan: Planned) -> Job:
    reference = plan.reference
    assert reference
    cell, budget = reference.cell, int(_USABLE_SHARE * reference.machine["memory_bytes"])
    if 4 * reference.geometry.parameters > budget:
        cell = replace(cell, placement=Placement("auto", {"cpu": budget} if cell.device == "cpu" else {}))
    step = Step("reference", cell, {"passages": plan.passages, "path": str(reference_path(plan))})
    return Job([step], reference.python, reference.sources, timeout_s=cell.timeout_s)


def evict(limit: int = CACHE_BYTES) -> None:
    """Remove the least recently used references beyond the limit. The newest always stays."""
    with suppress(OSError):  # another run may be evicting too
        files = sorted(cache_folder("references").iterdir(), key=lambda file: -file.stat().st_mtime_ns)
        total = 0
        for index, file in enumerate(files):
            total += file.stat().st_size
            if total > limit and index:
                file.unlink()
