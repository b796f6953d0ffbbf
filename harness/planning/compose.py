"""From overrides to cells, through Hydra."""

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from hydra import version

# What `hydra.compose` runs on, without the global state that would clash with a caller's own Hydra app.
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from harness.backends.base import Backend, backend_class
from harness.config import Cell, Model, describe, digest, from_dict
from harness.errors import BadInput, suggest
from harness.planning.overrides import MAX_CELLS, TEXT_KEYS, Axis, parse_override

GROUPS = ("backend", "model", "workload", "capture", "experiment")
KEYS = [key for key, _, _ in describe(Cell())]
_OPEN_KEYS = ("backend.", "model.config.", "workload.generate.", "placement.max_memory.", "placement.device_map.")
_ELSEWHERE = {
    "model": " Any hub id or folder goes in model.name=.",
    **dict.fromkeys(("backend", "experiment"), " One of your own needs --config-dir."),
}

Choice = tuple[Axis, Any]


class Composer:
    def __init__(self, config_dirs: Sequence[str] = (), config_name: str = "config") -> None:
        self.import_paths = [str(Path(folder).expanduser().absolute()) for folder in config_dirs]
        self._config_name = config_name
        if not isinstance(version.getbase(), version.Version):
            version.setbase("1.3")
        setup_globals()
        ConfigStore.instance().store("harness_schema", Cell)
        search_path = create_config_search_path("pkg://harness.conf")
        for folder in self.import_paths:
            if not Path(folder).is_dir():
                raise BadInput(f"The config folder {folder} does not exist.")
            search_path.prepend("user", f"file://{folder}")
            if folder not in sys.path:
                sys.path.append(folder)
        self._loader = ConfigLoaderImpl(search_path)
        self._composed: dict[str, DictConfig] = {}
        self._options: dict[str, list[str]] = {}
        self._backends: dict[str, dict[str, Any]] = {}

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = self._loader.get_group_options(group)
        return self._options[group]

    def expand(self, overrides: Sequence[str], multirun: bool) -> list[Cell]:
        """Every cell that the overrides describe, in the order that Hydra would run them."""
        try:
            typed = [parse_override(word, multirun, self.options) for word in overrides]
            sweeps = list(self._sweeps({axis.key: axis for axis in typed}))
            if sum(prod(len(axis.values) for axis in axes) for axes in sweeps) > MAX_CELLS:
                raise BadInput(f"This sweep has more than {MAX_CELLS:,} cells, which is the limit.\nNarrow it.")
            return [
                self._cell(list(zip(axes, values, strict=True)))
                for axes in sweeps
                for values in product(*(axis.values for axis in axes))
            ]
        except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
            raise BadInput(_explain(error)) from error

    def with_values(self, stored: dict[str, Any], overrides: Sequence[str]) -> Cell:
        """A stored cell with some keys set anew."""
        cell = copy.deepcopy(stored)
        axes = [parse_override(word, False, self.options) for word in overrides]
        if groups := [axis.key for axis in axes if axis.key in GROUPS or axis.prefix == "~"]:
            raise BadInput(f"{groups[0]} cannot be replaced in a stored cell.\nSet single keys, or start a new run.")
        # Stored text was resolved once already, so OmegaConf sees only the new values.
        fresh = asdict(self._cell([(axis, axis.values[0]) for axis in axes if not axis.key.startswith("backend.")]))
        for axis in axes:
            *parents, leaf = axis.key.split(".")
            target, source = cell, fresh
            for parent in parents:
                target, source = target[parent], source[parent]
            target[leaf] = axis.values[0] if parents == ["backend"] else source[leaf]
        return from_dict(Cell, cell | {"backend": self._backend(cell["backend"])})

    def _sweeps(self, typed: dict[str, Axis]) -> Iterator[list[Axis]]:
        """The axes of each experiment: its `hydra.sweeper.params`, then what was typed, which wins."""
        experiment = typed.get("experiment")
        for name in experiment.values if experiment else [None]:
            axes = typed | ({"experiment": Axis("+", "experiment", [name])} if experiment else {})
            params = self._compose([(axis, axis.values[0]) for axis in axes.values()]).hydra.sweeper.params or {}
            swept = [parse_override(f"{key}={values}", True, self.options) for key, values in params.items()]
            yield [*(axis for axis in swept if axis.key not in axes), *axes.values()]

    def _compose(self, choices: list[Choice]) -> DictConfig:
        """Hydra's config for the chosen groups. Composing is slow, so cells that differ only in values share it."""
        words = []
        for axis, value in choices:
            if axis.prefix == "~" or (self._is_group(axis, value) and value is None):
                raise BadInput(f"{axis.key} cannot be removed.\nGive it a value instead.")
            if axis.key.startswith("hydra"):
                raise BadInput(f"{axis.key} has no effect here.\nUse -m, --config-dir or output= instead.")
            if self._is_group(axis, value):
                if str(value) not in (known := self.options(axis.key)):
                    other = _ELSEWHERE.get(axis.key, "")
                    raise BadInput(
                        f"{axis.key}={value} is not a known {axis.key}.\n{suggest(str(value), known)}{other}"
                    )
                words.append(f"{'' if axis.key in GROUPS[:-1] else '+'}{axis.key}={value}")
        # A cell sets its values in place, so only cells that set the same keys may share.
        key = digest(words, [(axis.key, value if _names_model(axis) else None) for axis, value in choices])
        if key not in self._composed:
            self._composed[key] = self._loader.load_configuration(self._config_name, words, RunMode.RUN, False)
        return self._composed[key]

    def _is_group(self, axis: Axis, value: Any) -> bool:
        if axis.key == "model" and value not in self.options("model"):
            return "/" not in str(value) and not Path(str(value)).is_dir()
        return axis.key in GROUPS or (axis.key not in KEYS and bool(self.options(axis.key)))

    def _cell(self, choices: list[Choice]) -> Cell:
        config = self._compose(choices)
        values = {
            "model.name" if axis.key == "model" else axis.key: value
            for axis, value in choices
            if not self._is_group(axis, value)
        }
        if any(isinstance(value, dict) for value in values.values()):
            config = copy.deepcopy(config)  # a dict is merged, and would stay for the next cell
        if values.get("model.name", config.model.name) != config.model.name:
            config.model = Model(weights=config.model.weights)
        config.backend = {**config.backend, "name": config.hydra.runtime.choices.backend}
        for key, value in values.items():
            if key not in KEYS and not key.startswith(_OPEN_KEYS):
                raise BadInput(f"{key} is not a config key.\n{_nearest_key(key)}")
            if key not in TEXT_KEYS:
                OmegaConf.update(config, key, value, force_add=True)
        plain = {item.name: config[item.name] for item in fields(Cell)}
        plain |= {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            for key, value in plain.items()
            if OmegaConf.is_config(value)
        }
        for key in set(TEXT_KEYS) & set(values):
            section, _, leaf = key.rpartition(".")
            keep = values[key] is None or (key == "workload.prompt" and isinstance(values[key], list))
            (plain[section] if section else plain)[leaf] = values[key] if keep else str(values[key])
        return from_dict(Cell, plain | {"backend": self._backend(plain["backend"])})

    def _backend(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A backend's settings, typed and completed by its class."""
        key = digest(settings)
        if key not in self._backends:
            options = dict(settings)
            target = options.pop("_target_", "")
            try:
                kind = backend_class(target)
            except (ImportError, AttributeError, ValueError) as error:
                raise BadInput(
                    f"backend={options['name']} has the _target_ {target!r}, which cannot be imported: {error}\n"
                    "Name a Backend class in a module of your config folder, and that folder with --config-dir."
                ) from error
            if not (isinstance(kind, type) and issubclass(kind, Backend)):
                raise BadInput(f"{target} is not a subclass of harness.backends.base.Backend.")
            known = [item.name for item in fields(kind)]
            for name in options.keys() - known:
                raise BadInput(f"backend={options['name']} has no option backend.{name}.\n{suggest(name, known)}")
            try:
                typed = OmegaConf.merge(OmegaConf.structured(kind), options)
            except OmegaConfBaseException as error:
                raise BadInput(f"backend.{_explain(error)}") from error
            self._backends[key] = {"_target_": target, **OmegaConf.to_container(typed)}  # type: ignore[dict-item]
        return dict(self._backends[key])


def _names_model(axis: Axis) -> bool:
    return axis.key in ("model", "model.name")


def _nearest_key(key: str) -> str:
    same_leaf = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    advice = suggest(key, [*KEYS, *GROUPS]) if not same_leaf else f"Did you mean {same_leaf[0]}?"
    return advice if advice.startswith("Did") else "See: harness --help"


def _explain(error: BaseException) -> str:
    while isinstance(error.__cause__, OmegaConfBaseException | YAMLError):
        error = error.__cause__
    if isinstance(error, YAMLError):
        return " ".join(str(error).split())
    reason, key = str(error).strip().splitlines()[0], getattr(error, "full_key", None)
    if key and " not in " in reason:
        return f"{key} is not a config key.\n{_nearest_key(key)}"
    return f"{key}: {reason}" if key else reason
