"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import BadInput


def check_target(target: Path, source: Path) -> None:
    if target.is_relative_to(source.resolve()):
        relation = "is" if target == source.resolve() else "lies within"
        raise BadInput(f"The target {target} {relation} the source, which is never changed.\nName another folder.")
    if source.resolve().is_relative_to(_draft_folder(target)):
        raise BadInput(f"The source lies in {_draft_folder(target)}, which this run would remove.\nMove it first.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"The target {target} exists and is not an empty folder.\nName a new one, or remove it first.")
    if target.is_mount() or target == Path.cwd():
        raise BadInput(f"{target} is in use as a mount point or the working folder.\nName a new folder within it.")


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target, which takes the target's name if the block succeeds."""
    draft = _draft_folder(target)
    draft.mkdir(parents=True, exist_ok=True)
    lock = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise BadInput(f"Another conversion is writing {target}.\nWait for it, or name another folder.") from None
    try:
        content = draft / "content"
        shutil.rmtree(content, ignore_errors=True)  # what a killed run left
        content.mkdir()
        yield content
        if target.exists():
            shutil.copymode(target, content)  # a folder that was made private stays so
        content.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        os.close(lock)


def _draft_folder(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"
