"""Finding a model's files, in a folder or on the hub, without importing torch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from harness.checkpoints.weightfiles import WEIGHT_FILES, find_weights, has_standard_name
from harness.config import digest
from harness.errors import BadInput
from harness.folders import cache_folder
from harness.terminal import warn

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
# A run needs none of these, but a copy of the checkpoint should have them.
EXTRA_FILES = [
    *("*.md", "*.tokenizer", "*.spm", "*.codes", "*.model.v[0-9]*", "LICEN[CS]E*", "NOTICE*", "Notice*"),
    *("additional_chat_templates/*.jinja", "custom_generate/*.py", "custom_generate/*.txt"),
]


def locate(name: str, revision: str | None = None) -> Path:
    """The folder with a model's config and tokenizer. For a hub id it is named after the commit."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise BadInput(f"{name} is a folder, so it has no revision {revision}.\nLeave the revision out.")
        return folder.absolute()
    if folder.exists():
        raise BadInput(f"{name} is a file.\nName a folder with config.json and safetensors or PyTorch .bin weights.")
    if name.startswith((".", "/", "~")):
        raise BadInput(f"The folder {name} does not exist.\nName a model's folder, or a hub id such as org/name.")
    return _download(name, revision, SMALL_FILES)


def fetch_weights(name: str, folder: Path) -> list[Path]:
    """The weight files in the folder that `locate` gave, downloaded first if it is the hub's."""
    for pattern in WEIGHT_FILES:
        if is_from_hub(name):
            _download(name, folder.name, [pattern])
        if has_standard_name(sorted(folder.glob(pattern))):
            break
    if files := find_weights(folder):
        return files
    raise BadInput(
        f"{name} has no weights in a form that we load ({' or '.join(WEIGHT_FILES)}).\n"
        "GGUF, ONNX and adapter files are not supported. A run can time its shape alone, with model.weights=random."
    )


def fetch_extras(name: str, folder: Path) -> None:
    """Add EXTRA_FILES to the folder that `locate` gave, if it is the hub's."""
    if is_from_hub(name):
        try:
            _download(name, folder.name, EXTRA_FILES, ignore=["*/*/*"])
        except BadInput:  # offline, the cache may still hold all that the model needs
            warn(f"The README, licence and other extra files of {name} could not be fetched, so some may be left out.")


def is_from_hub(name: str) -> bool:
    return not Path(name).expanduser().is_dir()


def content_id(path: Path) -> str:
    """A hash of a file's content, or of the files directly in a folder. Unchanged files are not read twice."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        return digest([(file.name, content_id(file)) for file in files])
    stat = path.stat()
    # The change time is here because tools that copy a file can keep its modification time.
    note = cache_folder("hashes") / digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if note.exists() and (known := note.read_text()):
        return known
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    if stat.st_size > 2**26:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def _download(name: str, revision: str | None, patterns: list[str], ignore: Sequence[str] = ("*/*",)) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=[*ignore]))
    except errors.GatedRepoError:
        problem = f"is gated.\nAccept its licence at https://huggingface.co/{name} and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}.\nName one of its branches, tags or commits"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub.\nCheck the name or, if it is private, `hf auth login`"
    except (errors.HfHubHTTPError, OSError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = f"could not be fetched from the hub: {cause}\nCheck the name, your access to it and the network"
    raise BadInput(f"{name} {problem}.")
