"""Built-in English text, and users' prompts."""

from pathlib import Path
from typing import Literal


def builtin(purpose: Literal["prompts", "scoring", "calibration"]) -> str:
    """Three texts with no passage in common, so that no backend is scored on what it was calibrated on."""
    return Path(__file__).with_name(f"{purpose}.txt").read_text(encoding="utf-8").strip()
