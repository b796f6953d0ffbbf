"""Telling pools apart in few words: the settings that vary, and those that all share."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain
from typing import Any

import yaml

from harness.analysis.pooling import Pool, parse_settings
from harness.backends.base import build_backend
from harness.config import WORK_KEYS, Cell, describe, flatten

_DEFAULTS = {key: value for key, value, _ in describe(Cell())}
# What a row says really ran, and the config key that asked for it. A failed row may have only the key.
_FACTS = {
    "model": "model.name",
    "weights": "model.weights",
    "backend": "backend.name",
    "quant": "backend.quant",
    "dtype": "dtype",
    "device": "device",
    "ranks": "ranks",
    "threads": "threads",
    "batch_size": "workload.batch_size",
    "prompt_tokens": "workload.prompt_tokens",
    "new_tokens": "workload.new_tokens",
    "label": "label",
    "python": "python",
}
_ASKED_BY = {*_FACTS.values(), "backend._target_"}
_KNOWN_ONLY_WHEN_RUN = ("quant", "compute_dtype", "parallel", "device_name", "threads")
_IMPLIED_BY_NAME = ("backend.", "model.shape.")


@cache
def is_work_key(key: str) -> bool:
    return key.partition(".")[0] in WORK_KEYS


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in (str, int, bool):  # nearly all are, and this is ten times faster
        return str(value).lower() if type(value) is bool else str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def shorten_setting(text: str, width: int = 44) -> str:
    """Paths and hub ids differ at their ends, so the middle goes."""
    return text if len(text) <= width else f"{text[:18]}…{text[19 - width :]}"


def phrase(settings: Mapping[str, str], width: int = 60) -> str:
    """Settings as a user would type them."""
    return " ".join(f"{key}={shorten_setting(value, width)}" for key, value in settings.items() if value)


def natural_order(text: str) -> tuple[float, str]:
    first = text.partition(" ")[0]
    return (float(first), text) if first.isdecimal() else (float("inf") if text else -1, text)


def differences(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The keys on which flat mappings disagree, each with its distinct values."""
    keys = dict.fromkeys(chain.from_iterable(settings)) if any(other != settings[0] for other in settings) else {}
    values = {key: list(dict.fromkeys(as_text(mapping.get(key)) or "none" for mapping in settings)) for key in keys}
    return {key: found for key, found in values.items() if len(found) > 1}


class Names:
    """How a set of pools is labelled. No two pools that have numbers get the same name."""

    def __init__(self, pools: Sequence[Pool], also: Iterable[str] = ()) -> None:
        also = [key for key in also if key not in _ASKED_BY]
        self.settings = {pool: _settings(pool) | {key: as_text(pool.value(key)) for key in also} for pool in pools}
        self.varying = self._find_varying()
        self._cells = self._varying_settings()
        self.environments: dict[str, str] = {}  # what sets each apart, and its number, if names need them
        self._tell_twins_apart()

    def cells(self, pool: Pool) -> Mapping[str, str]:
        return self._cells[pool]

    def name(self, pool: Pool) -> str:
        return phrase(self.cells(pool)) or phrase({"backend": self.settings[pool]["backend"]})

    def order(self, pool: Pool) -> list[tuple[float, str]]:
        """A sort key by settings, since rounds run in a shuffled order."""
        return [natural_order(cell) for cell in self.cells(pool).values()]

    def shared(self) -> str:
        """What all have in common, without the settings that are at their defaults."""
        pool = next((pool for pool in self.settings if pool.ok), next(iter(self.settings)))
        changed = _changed_options(self.settings[pool])
        shown = {
            key: value
            for key, value in self.settings[pool].items()
            if key not in self.varying
            and (key in changed or (not key.startswith(_IMPLIED_BY_NAME) and value != as_text(_DEFAULTS.get(key))))
        }
        if shown.get("weights") == "pretrained":
            del shown["weights"]
        return phrase(shown)

    def _find_varying(self) -> list[str]:
        everything = list(self.settings.values())
        measured = [settings for pool, settings in self.settings.items() if pool.ok]
        changed = set().union(*map(_changed_options, everything))
        varying = []
        for key in dict.fromkeys(chain.from_iterable(everything)):
            # A backend's options differ from another backend's by nature. That says nothing new.
            owner = key.partition(".")[0] if key.startswith(_IMPLIED_BY_NAME) and key not in changed else ""
            known = measured if key in _KNOWN_ONLY_WHEN_RUN else everything
            seen = {(settings.get(owner), settings.get(key, "")) for settings in known}
            if len(seen) > len(dict(seen)):
                varying.append(key)
        return varying

    def _tell_twins_apart(self) -> None:
        measured = [pool for pool in self.settings if pool.ok]
        groups = self._alike(measured)
        for column in ("revision", "environment", "cell_id"):
            twins = [group for group in groups if len({pool.latest[column] for pool in group}) > 1]
            if not twins:
                continue
            self.varying.append(column)
            keys = sorted({key for group in twins for key in differences([pool.environment for pool in group])})
            for pool in measured:
                text = (pool.latest[column] or "")[:12]
                if column == "environment":
                    described = phrase({key: as_text(pool.environment.get(key)) or "none" for key in keys}, width=200)
                    text = self.environments.setdefault(described, str(len(self.environments) + 1))
                self.settings[pool][column] = text
            self._cells = self._varying_settings()
            groups = self._alike(measured)

    def _varying_settings(self) -> dict[Pool, dict[str, str]]:
        return {pool: {key: own.get(key, "") for key in self.varying} for pool, own in self.settings.items()}

    def _alike(self, pools: Iterable[Pool]) -> list[list[Pool]]:
        groups = defaultdict(list)
        for pool in pools:
            groups[tuple(self._cells[pool].values())].append(pool)
        return list(groups.values())


@cache
def _preset(name: str) -> dict[str, str]:
    """The options of one of our backend presets. A user's own is unknown, and the table's code is never imported."""
    for file in (files("harness.conf") / "backend").iterdir():
        if file.name == f"{name}.yaml":
            options = asdict(build_backend(yaml.safe_load(file.read_bytes())))
            return {key: as_text(value) for key, value in flatten(options, "backend.").items()}
    return {}


def _changed_options(settings: Mapping[str, str]) -> set[str]:
    """Those that the backend's name does not imply, so that `hf` with `backend.compile=true` never reads as `hf`."""
    return {key for key, value in _preset(settings["backend"]).items() if settings.get(key, value) != value}


def _settings(pool: Pool) -> dict[str, str]:
    row, config = pool.latest, pool.config
    settings = {}
    for name, key in _FACTS.items():
        settings[name] = as_text(config.get(key) if row.get(name) is None else row[name])
        if name == "quant" and not settings[name] and _preset(settings["backend"]).get(key):
            settings[name] = "none"  # or `hf-int8` with `backend.quant=null` would read as quantised
        elif name == "dtype":
            settings["compute_dtype"] = "" if row["compute_dtype"] == row["dtype"] else as_text(row["compute_dtype"])
        elif name == "device":
            settings["device_name"] = as_text(row["device_name"])
        elif name == "ranks":
            settings["parallel"] = "" if row["parallel"] == "none" else as_text(row["parallel"])
    return settings | _other_work_settings(row["config"])


@lru_cache(maxsize=2**15)
def _other_work_settings(config: str | None) -> dict[str, str]:
    pairs = parse_settings(config).items()
    return {key: as_text(value) for key, value in pairs if is_work_key(key) and key not in _ASKED_BY}
