"""Casting, writing and verifying tensors, a piece at a time, while each piece is still in the processor's cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Event

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from harness.checkpoints.tensorfile import TensorReader, TensorWriter
from harness.errors import Aborted, BadInput

_PIECE_BYTES = 2**23
_THREADS = 2  # a file takes one write at a time, so one thread writes while the other casts or verifies


def dtype_after(tensor: Tensor, cast: torch.dtype | None) -> torch.dtype:
    return cast if cast and tensor.is_floating_point() else tensor.dtype


def copy_tensors(files: dict[Path, dict[str, Tensor]], cast: torch.dtype | None) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("converting", total=sum(t.nbytes for part in files.values() for t in part.values()))
        for path, tensors in files.items():
            _copy_file(path, tensors, cast, partial(progress.advance, task))


def _copy_file(
    path: Path, tensors: dict[str, Tensor], cast: torch.dtype | None, advance: Callable[[int], None]
) -> None:
    stopped = Event()

    def copy(name: str) -> None:
        if stopped.is_set():
            return
        flat, start = tensors[name].reshape(-1), 0
        intact = reader.shape(name) == tensors[name].shape
        for piece in flat.split(_PIECE_BYTES // flat.itemsize):
            if stopped.is_set():
                return
            values = _cast(name, piece, cast)
            # A write would allocate these pages under the file's lock, which is most of its time on a virtual machine.
            reader.page_in(name, start, values.nbytes)
            writer.fill(name, values, start)
            intact &= reader.holds(name, values, start)
            start += len(piece)
            advance(piece.nbytes)
        if not intact:
            raise Aborted(f"{name} did not read back as it was written, so nothing was kept.\nCheck the disk.")

    # The widest first, so that every tensor is aligned for those who map the file.
    names = sorted(tensors, key=lambda name: -dtype_after(tensors[name], cast).itemsize)
    with TensorWriter(path) as writer:
        for name in names:
            writer.declare(name, dtype_after(tensors[name], cast), tensors[name].shape)
        writer.write_header({})
        with closing(TensorReader(writer.draft)) as reader, ThreadPoolExecutor(_THREADS) as threads:
            try:
                for copied in as_completed([threads.submit(copy, name) for name in names]):
                    copied.result()
            finally:
                stopped.set()  # or an error or Ctrl-C would wait for tensors of many GB
        writer.publish()


def _cast(name: str, tensor: Tensor, cast: torch.dtype | None) -> Tensor:
    result = tensor.to(dtype_after(tensor, cast))
    # Old checkpoints keep masked_bias as a stand-in for minus infinity.
    if result is tensor or not result.numel() or name.endswith(".masked_bias"):
        return result
    if (
        not all(extreme.isfinite() for extreme in result.aminmax())
        and (lost := tensor[result.isinf() & tensor.isfinite()]).numel()
    ):
        raise BadInput(
            f"{name} holds {lost.abs().max().item():.4g}, which overflows {str(cast).removeprefix('torch.')}.\n"
            "Choose a dtype with more range, such as bfloat16 or float32."
        )
    return result
