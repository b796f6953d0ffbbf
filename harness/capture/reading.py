"""Opening a capture. It holds only tensors and JSON, and no name in it is ever imported."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.capture.layout import VERSION, VERSION_KEY, Call, ModuleFacts, file_name
from harness.checkpoints.tensorfile import TensorReader
from harness.config import DTYPE_BYTES
from harness.errors import BadInput

CHUNK_VALUES = 2**20


class RankFile:
    """One rank's part of a capture. Tensors are read as rows of their last dimension."""

    def __init__(self, path: Path) -> None:
        self.tensors = TensorReader(path)
        stored = self.tensors.metadata
        if VERSION_KEY not in stored:
            raise BadInput(f"{path} is a safetensors file, but not a capture.\nMake one with capture=activations.")
        if stored[VERSION_KEY] not in map(str, range(1, VERSION + 1)):
            raise BadInput(f"{path} is in capture format {stored[VERSION_KEY]}, newer than ours.\nUpgrade harness.")
        try:
            self._parse({key: json.loads(text) for key, text in stored.items() if key != "format"})
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise BadInput(f"{path} has damaged metadata ({error!r:.100}).\nMake the capture again.") from None

    def _parse(self, metadata: dict[str, Any]) -> None:
        self.rank, self.ranks, self.sharded = int(metadata["rank"]), int(metadata["ranks"]), bool(metadata["sharded"])
        self.quant = metadata["quant"] and str(metadata["quant"])
        self.missing = [str(warning) for warning in metadata["missing"]]
        self.input_ids, self.attention_mask, self.tokens = (
            torch.tensor(metadata[key], dtype=torch.int64) for key in ("input_ids", "attention_mask", "tokens")
        )
        dtypes = [name for name in metadata["dtypes"] if name in DTYPE_BYTES]
        self.dtype: str = max(dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps)
        self.roundoff = torch.finfo(getattr(torch, self.dtype)).eps / 2
        self.weights: dict[str, str] = dict(metadata["weights"])
        self.modules = {
            name: ModuleFacts(str(facts["kind"]), bool(facts["opaque"]), facts["epsilon"] and float(facts["epsilon"]))
            for name, facts in metadata["modules"].items()
        }
        self.calls = [
            Call(int(c["step"]), str(c["module"]), int(c["call"]), c["parent"], list(c["inputs"]), list(c["outputs"]))
            for c in metadata["calls"]
        ]
        keys = [*self.weights.values(), *(call.key(path) for call in self.calls for path in call.inputs + call.outputs)]
        if not all(key in self.tensors for key in keys):
            raise ValueError("it lists a tensor that is not there")
        if not all(call.parent is None or call.parent in range(index) for index, call in enumerate(self.calls)):
            raise ValueError("its calls are out of order")
        if self.tokens.dim() != 2 or self.input_ids.dim() != 2 or self.input_ids.shape != self.attention_mask.shape:
            raise ValueError("its tokens have the wrong shape")

    def size(self, key: str) -> tuple[int, int]:
        """The number of rows, and their width."""
        *leading, width = self.tensors.shape(key) or (1,)
        return math.prod(leading), width

    def chunks(self, key: str) -> Iterator[Tensor]:
        count, width = self.size(key)
        step = max(CHUNK_VALUES // max(width, 1), 1) * width
        for start in range(0, count * width, step or 1):
            yield self.tensors.read(key, start, start + step).view(-1, width).double()

    def rows(self, key: str, indices: Tensor) -> Tensor:
        count, width = self.size(key)
        if count * width <= CHUNK_VALUES:
            return self.tensors.read(key).view(count, width)[indices].double()
        return torch.stack(
            [self.tensors.read(key, row * width, (row + 1) * width) for row in indices.tolist()]
        ).double()

    def real_rows(self, key: str, step: int) -> Tensor | None:
        """Which rows belong to tokens and not to padding, whose values differ between backends and mean nothing."""
        real = self.attention_mask.bool()
        if step or real.all():
            return None
        leading, (batch, length) = self.tensors.shape(key)[:-1], real.shape
        if leading[:2] == (batch, length):
            return real.view(batch, length, *[1] * (len(leading) - 2)).expand(leading).flatten()
        if len(leading) == 3 and (leading[0], leading[2]) == (batch, length):  # heads come before positions
            return real[:, None].expand(leading).flatten()
        return real.flatten() if leading in ((batch * length,), (1, batch * length)) else None


def open_capture(path: Path) -> list[RankFile]:
    """Every rank's file of a capture's folder, or the one file that is named."""
    if path.is_file() and path.suffix != ".partial":
        return [RankFile(path)]
    if not path.exists():
        raise BadInput(f"There is no capture at {path}.\nName a folder that a run with capture=activations printed.")
    if path.is_file() or any(path.glob("*.partial")):
        raise BadInput(f"{path} is incomplete: its run was stopped, or is still going.\nMake the capture again.")
    if not (path / file_name(0)).exists():
        raise BadInput(f"{path} is not a capture: it has no {file_name(0)}.\nName one folder in a table's _captures.")
    files = [RankFile(path / file_name(0))]
    for rank in range(1, files[0].ranks):
        if not (path / file_name(rank)).exists():
            raise BadInput(
                f"{path} is incomplete: it lacks {file_name(rank)} of {files[0].ranks} ranks.\n"
                "If the ranks ran on several machines, copy each one's files here."
            )
        files.append(RankFile(path / file_name(rank)))
    return files
