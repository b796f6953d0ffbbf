"""Safetensors files, one tensor at a time. The library's own writer wants every tensor in memory at once."""

import json
import math
import mmap
import os
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from harness.checkpoints.weightfiles import open_safetensors
from harness.errors import BadInput

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
MAX_HEADER_BYTES = 100_000_000  # the library opens no larger one
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LARGE_BYTES = 2**20
_CHUNK_BYTES = 2**18  # stays in a core's own cache
_LENGTH = struct.Struct("<Q")


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements in row-major order. A contiguous CPU tensor is not copied."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # one element may have any stride


def entry_bytes(name: str, dimensions: int) -> int:
    """At most what one tensor adds to a header."""
    return len(json.dumps(name)) + 90 + 11 * dimensions


class TensorWriter:
    """Streams tensors into a file that takes its name only when it is whole, so that a killed writer leaves none.

    Either `add` each tensor and `finish`, or, where all are known beforehand, `declare` each, `write_header`,
    `fill` them in any order and from any thread, and `publish`. The header comes first in the file but may be known
    last, so room is left for it.
    """

    def __init__(self, path: Path, header_bytes: int = 0) -> None:
        self.path = path
        self.draft = path.with_name(f"{path.name}.partial")
        self._room = _aligned(header_bytes)
        self._entries: dict[str, dict] = {}
        self._size = 0
        self._file = self.draft.open("w+b")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.draft.unlink(missing_ok=True)
        self._file.close()

    def add(self, name: str, tensor: Tensor) -> None:
        self.declare(name, tensor.dtype, tensor.shape)
        self.fill(name, tensor)

    def finish(self, metadata: Mapping[str, str]) -> None:
        self.write_header(metadata)
        self.publish()

    def declare(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
        if name in self._entries:
            raise KeyError(f"{name} is already in {self.path}")
        start, self._size = self._size, self._size + math.prod(shape) * dtype.itemsize
        self._entries[name] = {"dtype": DTYPE_CODES[dtype], "shape": list(shape), "data_offsets": [start, self._size]}

    def fill(self, name: str, values: Tensor, start: int = 0) -> None:
        """Write the elements of the flattened tensor from `start` on."""
        data = raw_bytes(values)
        offset = _LENGTH.size + self._room + self._entries[name]["data_offsets"][0] + start * values.itemsize
        if len(data) >= _LARGE_BYTES:
            # A write is three times faster if it meets no unmapped page in its source, and no block to allocate.
            np.frombuffer(data, np.uint8)[:: mmap.PAGESIZE].max()
            with suppress(AttributeError, OSError):  # not every system has it, and a full disk fails the write anyway
                os.posix_fallocate(self._file.fileno(), offset, len(data))
        self._write(data, offset)

    def write_header(self, metadata: Mapping[str, str]) -> None:
        # transformers refuses a file that has no `format`.
        content = {"__metadata__": {"format": "pt", **metadata}, **self._entries}
        header = json.dumps(content, separators=(",", ":")).encode()
        if len(header) > MAX_HEADER_BYTES:
            raise BadInput(f"{len(self._entries):,} tensors are more than one safetensors file can list.")
        if len(header) > self._room:
            self._make_room(_aligned(len(header)))
        self._write(memoryview(_LENGTH.pack(self._room) + header.ljust(self._room)), 0)
        self._file.truncate(_LENGTH.size + self._room + self._size)

    def publish(self) -> None:
        self._file.close()
        self.draft.replace(self.path)

    def _write(self, data: memoryview, offset: int) -> None:
        while data:  # one call writes at most 2 GB
            written = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written:], offset + written

    def _make_room(self, room: int) -> None:
        self.draft.unlink()  # it stays readable while it is open
        with self._file as old:
            self._file = self.draft.open("w+b")
            old.seek(_LENGTH.size + self._room)
            self._file.seek(_LENGTH.size + room)
            shutil.copyfileobj(old, self._file, 2**24)
        self._file.flush()
        self._room = room


class TensorReader:
    """Reads any run of a tensor's elements, from any thread. Memory does not grow with what has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The library checks every offset. For torch, it would also map the file in a way that memory must cover.
        with open_safetensors(path, "np") as checked:
            self.metadata: dict[str, str] = checked.metadata() or {}
        self._file = path.open("rb")
        (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
        entries = json.loads(self._file.read(length))
        self._start = _LENGTH.size + length
        self._entries = {
            name: entry for name, entry in entries.items() if name != "__metadata__" and entry["dtype"] in _DTYPES
        }

    def close(self) -> None:
        self._file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._entries[name]["dtype"]]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Elements from `start` to `stop` of the flattened tensor."""
        count = math.prod(self.shape(name))
        values = torch.empty(min(count if stop is None else stop, count) - start, dtype=self.dtype(name))
        self._read_into(raw_bytes(values), self._offset(name, start))
        return values

    def holds(self, name: str, values: Tensor, start: int = 0) -> bool:
        """Whether the elements from `start` on are these, bit for bit."""
        data = raw_bytes(values)
        # A bytearray compares with memcmp, and a memoryview byte by byte.
        return values.dtype == self.dtype(name) and all(
            stored == data[first : first + len(stored)] for first, stored in self._chunks(name, start, len(data))
        )

    def page_in(self, name: str, start: int, size: int) -> None:
        """Bring `size` bytes from element `start` on into the system's cache, unless they might cross a network."""
        if os.major(os.fstat(self._file.fileno()).st_dev):  # a network's file system has no block device
            for _ in self._chunks(name, start, size):
                pass

    def _chunks(self, name: str, start: int, size: int) -> Iterator[tuple[int, bytearray]]:
        """Each chunk's place within the `size` bytes, and its content, which the next one overwrites."""
        offset, chunk = self._offset(name, start), bytearray(min(size, _CHUNK_BYTES))
        for first in range(0, size, _CHUNK_BYTES):
            del chunk[size - first :]
            self._read_into(memoryview(chunk), offset + first)
            yield first, chunk

    def _offset(self, name: str, element: int) -> int:
        return self._start + self._entries[name]["data_offsets"][0] + element * self.dtype(name).itemsize

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:  # one call reads at most 2 GB
            if not (count := os.preadv(self._file.fileno(), [buffer], offset)):
                raise BadInput(f"{self.path} was cut short while it was being read.")
            buffer, offset = buffer[count:], offset + count


def require_disk(folder: Path, needed: int, what: str, remedy: str) -> None:
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise BadInput(f"{what} needs {needed / 1e9:,.2f} GB, and {existing} has {free / 1e9:,.2f} GB free.\n{remedy}")


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
