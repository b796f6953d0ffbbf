"""Where the harness keeps what it can rebuild."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder in the user's cache. The caller creates it."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HARNESS_CACHE") or user_cache / "harness").absolute() / name
