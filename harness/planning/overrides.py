"""Reading overrides with Hydra's grammar."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, QuotedString
from hydra.errors import HydraException

from harness.errors import BadInput

MAX_CELLS = 10_000
# Users' own words. They are never interpolated, and need no quoting beyond the shell's.
TEXT_KEYS = ("workload.prompt", "label", "fidelity.text")
# Names and paths, which may hold characters that Hydra's grammar wants quoted.
_NAME_KEYS = (
    *("model", "model.name", "model.revision", "model.tokenizer", "output", "python"),
    *("workload.file", "workload.field", "fidelity.file", "fidelity.reference"),
)

_PREFIX = re.compile(r"\+{0,2}|~")


@dataclass(frozen=True)
class Axis:
    """One override: a key, and each value that it takes."""

    prefix: str  # Hydra's +, ++ or ~
    key: str
    values: list[Any]


def parse_override(word: str, multirun: bool, options_of: Callable[[str], list[str]]) -> Axis:
    head, has_value, text = word.partition("=")
    key = head.lstrip("+~")
    prefix = head.removesuffix(key)
    if not key or not _PREFIX.fullmatch(prefix) or not (has_value or prefix == "~"):
        raise BadInput(f"{word} is not an override.\nWrite key=value, as in backend=hf. See: harness --help")
    if key in TEXT_KEYS and has_value and not _is_hydra_text(text, multirun):
        return Axis(prefix, key, [text])
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException as error:
        if key in (*TEXT_KEYS, *_NAME_KEYS):
            return Axis(prefix, key, [text])
        reason = str(error).strip().splitlines()[0]
        raise BadInput(f"The value of {key} cannot be read: {reason}\nQuote it, as in \"{key}='a b'\".") from error
    if not override.is_sweep_override():
        return Axis(prefix, key, _as_typed(key, [override.value()], [text]))
    if not multirun:
        raise BadInput(f"{key} has several values.\nAdd -m to sweep over them, or quote the value to keep it whole.")
    if not override.is_discrete_sweep():
        raise BadInput(f"{word} has no list of values.\nUse a list, range() or glob().")
    found = override.value()
    try:
        swept = found.filter(options_of(key)) if isinstance(found, Glob) else override.sweep_iterator()
        values = [_unquoted(value) for value in islice(swept, MAX_CELLS + 1)]
    except ValueError as error:
        raise BadInput(f"{word} cannot be expanded: {error}.") from error
    if not values:
        raise BadInput(f"{word} expands to nothing.\nThere are: {', '.join(options_of(key)) or 'no such presets'}.")
    return Axis(prefix, key, values if "(" in text else _as_typed(key, values, text.split(",")))


def _as_typed(key: str, values: list[Any], texts: list[str]) -> list[Any]:
    """Hydra reads 2.10 and 2027_01 as numbers, which would change a revision, a label or a path."""
    if key not in (*TEXT_KEYS, *_NAME_KEYS) or len(texts) != len(values):
        return values
    return [
        text.strip() if isinstance(value, int | float) else value for value, text in zip(values, texts, strict=True)
    ]


def _is_hydra_text(text: str, multirun: bool) -> bool:
    """Whether a text key's value is meant as quoted text, a list of it, null, or a sweep over single words."""
    return text == "null" or text.startswith(("'", '"', "[")) or (multirun and bool(re.fullmatch(r"\S+,\S+", text)))


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
