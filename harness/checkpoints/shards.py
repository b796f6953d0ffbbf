"""Deciding which tensor goes into which file."""

import heapq
import re
from collections.abc import Mapping

from harness.errors import BadInput

_SIZE = re.compile(r"(?P<count>\d+(\.\d+)?) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B?")


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    power = " KMGT".index(match["prefix"] or " ") if match else 0
    size = int(float(match["count"]) * (1024 if match["binary"] else 1000) ** power) if match else 0
    if size < 1000:
        raise BadInput(f"--max-shard-size {text} is not a size of 1KB or more.\nWrite it as 5GB, 500MB or 2GiB.")
    return size


def balanced(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Exactly `count` shards. Each tensor, largest first, joins the lightest, so no two differ by more than one."""
    if count > len(sizes):
        raise BadInput(f"--shards {count} is more than the {len(sizes)} tensors.\nAsk for at most {len(sizes)}.")
    lightest = [(0, index) for index in range(count)]
    homes = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, homes[name] = lightest[0]
        heapq.heapreplace(lightest, (load + max(sizes[name], 1), homes[name]))
    shards: list[list[str]] = [[] for _ in range(count)]
    for name in sizes:
        shards[homes[name]].append(name)
    return shards


def capped(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Shards of at most `limit` bytes, in order. A larger tensor gets one to itself."""
    shards: list[list[str]] = []
    load = 0
    for name, size in sizes.items():
        if not shards or load + size > limit:
            shards.append([])
            load = 0
        shards[-1].append(name)
        load += size
    return shards


def file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
