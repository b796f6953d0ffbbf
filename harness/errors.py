"""Errors that users see as a message, with no traceback. Each names the cause, then the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(ValueError):
    """A mistake in what the user gave us. The command exits with 2."""


class Unsupported(BadInput):
    """A valid cell that its backend cannot run here. In a sweep it becomes an `unsupported` row."""


class Aborted(RuntimeError):
    """A fault that ends a run early, such as a full disk or a lost rank. The command exits with 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word or, if none is near, lists them."""
    choices = sorted(known)
    spellings = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]}?"
    return f"Choose from: {', '.join(choices[:20])}{', …' if choices[20:] else '.'}"


def require_choice(key: str, value: object, known: Iterable[str]) -> None:
    choices = list(known)
    if value not in choices:
        raise BadInput(f"{key}={value} is not a known value.\n{suggest(str(value), choices)}")
