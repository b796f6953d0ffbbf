"""Backends with planted faults. Tests load them as a user would load their own, through --config-dir."""

import gc
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from harness.backends.bigdl import BigDL
from harness.backends.deepspeed import DeepSpeed
from harness.backends.hf import HF


@dataclass(frozen=True)
class _Fault:
    fault: str = "none"
    on_rank: int = 0
    at_new_tokens: int | None = None  # only in calls of this length
    method: str = "generate"
    notes: str | None = None  # a file that gets a line with each call's pid and request

    def prepare(self, model, cell, world):
        engine = super().prepare(model, cell, world)
        healthy = getattr(engine, self.method)

        def faulty(request, *rest):
            if self.notes:
                with Path(self.notes).open("a") as file:
                    print(world.rank, os.getpid(), request.new_tokens, world.scratch, file=file)
            if world.rank == self.on_rank and self.at_new_tokens in (None, request.new_tokens):
                self._strike()
            return healthy(request, *rest)

        setattr(engine, self.method, faulty)
        return engine

    def _strike(self):
        import torch

        match self.fault:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "abort":
                os.abort()
            case "raise":
                raise RuntimeError("planted")
            case "oom":
                torch.empty(2**50)
            case "hang":
                time.sleep(3600)
            case "leak":
                print("token:", os.environ["HF_TOKEN"])
                raise RuntimeError(f"401 from https://me:{'p' * 9}@host/x?token=abc123 with {os.environ['HF_TOKEN']}")


@dataclass(frozen=True)
class Faulty(_Fault, HF):
    pass


@dataclass(frozen=True)
class FaultyShards(_Fault, DeepSpeed):
    pass


@dataclass(frozen=True)
class BigDLWithout(BigDL):
    workaround: str = "head"

    def shard(self, model, cell, world):
        from harness.backends.sharding import shard

        return shard(model, cell, world, keep_head_whole=self.workaround != "head")

    def prepare(self, model, cell, world):
        if self.workaround != "contiguous":
            return super().prepare(model, cell, world)
        with mock.patch("harness.backends.bigdl._contiguous", lambda layer, inputs: inputs):
            return super().prepare(model, cell, world)


@dataclass(frozen=True)
class _Logits:
    """Saves the raw logits of scoring, so that a test can compare one run with another."""

    save: str = ""

    def prepare(self, model, cell, world):
        import torch

        engine = super().prepare(model, cell, world)
        force, seen = engine.force, []

        def recording(request, tokens, observe):
            steps = []
            force(request, tokens, lambda logits: (steps.append(logits.clone()), observe(logits)))
            seen.append(torch.stack(steps, 1))
            if world.rank == 0:
                torch.save(torch.cat(seen), Path(self.save) / f"ranks{world.size}-batch{len(tokens)}.pt")

        engine.force = recording
        return engine


@dataclass(frozen=True)
class BigDLLogits(_Logits, BigDL):
    pass


@dataclass(frozen=True)
class Census(DeepSpeed):
    """Reports what a worker looks like from inside, in the row's environment."""

    def prepare(self, model, cell, world):
        import sys

        import psutil

        mapped = [parameter.data_ptr() for parameter in model.parameters()]
        files = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "safetensors" in line]
        spans = [[int(end, 16) for end in line[0].split("-")] for line in files]
        engine = super().prepare(model, cell, world)
        gc.collect()
        family = [psutil.Process(), *psutil.Process().parents()[:4]]
        engine.facts.details |= {
            "imported": [name for name in ("hydra", "omegaconf", "pandas", "pyarrow") if name in sys.modules],
            "listening": [c.laddr.ip for p in family for c in p.net_connections("inet") if c.status == "LISTEN"],
            "buffers": {name: str(buffer.dtype) for name, buffer in model.named_buffers()},
            "shared_memory": [path.name for path in Path("/dev/shm").glob(f"*{world.scratch.name}_{world.rank}")],
            "still_mapped": "safetensors\n" in Path("/proc/self/maps").read_text(),
            "file_backed": all(any(low <= at < high for low, high in spans) for at in mapped),
        }
        return engine
