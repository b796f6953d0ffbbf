"""Choosing the files of one split of a dataset, in a folder or on the hub."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from harness.errors import BadInput

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^:]+))?")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$|/\d+$")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "state.json", "requirements.txt", "license.txt", "readme.txt"}


def dataset_files(source: str, suffixes: Collection[str], max_bytes: int) -> list[Path]:
    """The files of `folder[:split]` or `org/name[@revision][:split]`, downloaded if need be."""
    name, _, split = source.partition(":")
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        return [folder / file for file in _choose_split(name, names, split, suffixes)]
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or folder.suffix.lower() in suffixes:
        raise BadInput(f"{source} does not exist.\nName a prompt file, or a hub dataset as org/name:split.")
    return _download(hub_id["name"], hub_id["revision"], split, suffixes, max_bytes)


def _download(name: str, revision: str | None, split: str, suffixes: Collection[str], max_bytes: int) -> list[Path]:
    from huggingface_hub import dataset_info, hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError
    from huggingface_hub.utils import httpx

    try:
        info = dataset_info(name, revision=revision, files_metadata=True, timeout=30)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        chosen = _choose_split(name, sizes, split, suffixes)
        require_small(name, sum(sizes[file] for file in chosen), max_bytes)
        return [Path(hf_hub_download(name, file, repo_type="dataset", revision=info.sha)) for file in chosen]
    except (HfHubHTTPError, HFValidationError, httpx.HTTPError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"{name} is not a file here, and could not be fetched as a hub dataset: {cause}\n"
            "Check the name and the network. For a private or gated dataset, run `hf auth login`."
        ) from None


def require_small(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BadInput(f"{name} holds {size / 1e6:,.0f} MB, and the limit is {max_bytes / 1e6:,.0f} MB.\nUse a sample.")


def _choose_split(name: str, files: Iterable[str], split: str, suffixes: Collection[str]) -> list[str]:
    """The shards of the one split whose path is `split`, or ends with it."""
    splits = defaultdict(list)
    for file in map(PurePosixPath, sorted(files)):
        hidden = any(part.startswith(".") for part in file.parts)
        if file.suffix.lower() in suffixes and file.name.lower() not in _NOT_DATA and not hidden:
            splits[_SHARD_NUMBER.sub("", str(file.with_suffix("")))].append(str(file))
    if not splits:
        raise BadInput(f"{name} has no {', '.join(suffixes)} files.\nExport its prompts to one of these.")
    matching = [split] if split in splits else [key for key in splits if not split or key.endswith(f"/{split}")]
    if len(matching) != 1:
        problem = "has several splits" if matching else f"has no split {split}"
        choices = ", ".join(f"{name}:{key}" for key in (matching or list(splits))[:12])
        raise BadInput(f"{name} {problem}.\nName one of: {choices}.")
    chosen = splits[matching[0]]
    if len({PurePosixPath(file).suffix for file in chosen}) > 1:
        raise BadInput(f"{name} holds {matching[0]} in several formats.\nName one file: {', '.join(chosen[:12])}.")
    return chosen
