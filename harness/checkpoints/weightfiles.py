"""Choosing and checking a checkpoint's files, without importing torch."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from harness.errors import BadInput

# In order of preference. Hub repositories often hold the same weights in several forms.
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]
_SHARD = re.compile(r"(?P<stem>.+)-\d+-of-(?P<count>\d+)")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    return content


def find_weights(folder: Path) -> list[Path]:
    """The files of one form. As in transformers, a stray model_head.safetensors does not hide pytorch_model.bin."""
    forms = [found for pattern in WEIGHT_FILES if (found := sorted(folder.glob(pattern)))]
    return max(forms, key=has_standard_name, default=[])


def has_standard_name(found: list[Path]) -> bool:
    """Whether transformers would find these files, by the single file's name or by their index."""
    return bool(found) and (_single_file(found) in found or _index(found).exists())


def loaded_safetensors(folder: Path) -> list[Path]:
    """The safetensors files that transformers loads from a folder, without stale ones beside them."""
    found = find_weights(folder)
    return [file for file in choose_files(found)[0] if file.suffix == ".safetensors"] if found else []


def choose_files(found: list[Path]) -> tuple[list[Path], set[str]]:
    """The files to read, and the tensors that their index promises. Like transformers, prefer the single file."""
    folder, single, index = found[0].parent, _single_file(found), _index(found)
    if single in found:
        return [single], set()
    if index.exists():
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise BadInput(f"{index} has no weight_map.")
        names = sorted(set(map(str, weight_map.values())))
        if absent := sorted({*names} - {file.name for file in folder.iterdir() if file.is_file()}):
            raise BadInput(f"The shard {absent[0]} is missing from {folder}.\nDownload or copy it again.")
        return [folder / name for name in names], set(weight_map)
    sets = {(match["stem"], int(match["count"])) if (match := _SHARD.fullmatch(f.stem)) else (f.stem, 1) for f in found}
    if len(sets) > 1:
        raise BadInput(f"{folder} holds several sets of weights, and no index.\nKeep one set, and move the others.")
    if (expected := sets.pop()[1]) != len(found):
        raise BadInput(f"A shard is missing: {folder} has {len(found)} of {expected}.\nDownload or copy it again.")
    return found, set()


def check_whole(found: list[Path]) -> None:
    """Refuse weights that transformers could not load: a shard or their index is missing, or a file is cut short."""
    files, _ = choose_files(found)
    if not has_standard_name(found):
        raise BadInput(
            f"{files[0].parent} has no {_single_file(found).name}, nor an index of shards.\n"
            "Copy the checkpoint again, or rewrite it with `harness convert`."
        )
    for file in files:
        if file.suffix == ".safetensors":
            with open_safetensors(file, "np"):
                pass


def open_safetensors(path: Path, framework: str) -> safe_open:
    try:
        return safe_open(os.fspath(path), framework)
    except SafetensorError as error:
        raise BadInput(
            f"{path} is truncated, or is not a safetensors file ({error}).\nCopy or make it again."
        ) from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or error}.") from None


def _single_file(found: list[Path]) -> Path:
    return found[0].with_name("model.safetensors" if found[0].suffix == ".safetensors" else "pytorch_model.bin")


def _index(found: list[Path]) -> Path:
    return Path(f"{_single_file(found)}.index.json")
