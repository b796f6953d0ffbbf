"""Every config key, declared, typed and described once. Hydra's schema and `--help` come from here."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_type_hints

DTYPE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_ALIASES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# What `workload.generate` and a request's `parameters` may set. Beams and the like would change what a token is.
SAMPLING_OPTIONS = {
    "do_sample": bool,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "typical_p": float,
    "repetition_penalty": float,
    "no_repeat_ngram_size": int,
}

T = TypeVar("T")
_hints: Any = cache(get_type_hints)


def setting(default: Any, about: str) -> Any:
    """A dataclass field with its description. A type as the default is called for each instance."""
    if isinstance(default, type):
        return field(default_factory=default, metadata={"about": about})
    return field(default=default, metadata={"about": about})


@dataclass
class Model:
    name: str = setting("", "Hub id or folder. A new name drops everything else that the preset said.")
    revision: str | None = setting(None, "Branch, tag or commit on the hub.")
    tokenizer: str | None = setting(None, "Hub id or folder of the tokenizer, if it is not the model's own.")
    weights: str = setting("pretrained", "pretrained, or random to build the shape from the config alone.")
    config: dict[str, Any] = setting(dict, "Overrides of the model's config, as in +model.config.max_seq_len=4096.")
    trust_remote_code: bool = setting(False, "Run the checkpoint's own Python code.")
    shape: dict[str, Any] = setting(dict, "A preset's copy of config.json, so that random weights need no network.")


@dataclass
class Workload:
    batch_size: int = setting(1, "Sequences in one generate call.")
    prompt_tokens: int = setting(32, "Exact length of each built-in prompt.")
    new_tokens: int = setting(32, "Exact number of tokens generated for each sequence.")
    prompt: Any = setting(None, "Your own text, or a list of texts, in place of the built-in prompts.")
    file: str | None = setting(None, "Prompts from a .txt, .jsonl, .json, .csv or .parquet file, or a hub dataset.")
    field: str | None = setting(None, "The column or key of workload.file that holds the prompt.")
    chat: bool = setting(False, "Apply the model's chat template to your prompts.")
    stop_at_eos: bool = setting(False, "Let sequences end early.")
    generate: dict[str, Any] = setting(dict, f"Sampling options; greedy without them. {', '.join(SAMPLING_OPTIONS)}.")


@dataclass
class Measure:
    warmup: int = setting(2, "Untimed generate calls before the samples.")
    repeats: int = setting(5, "Timed passes over the prompts.")
    rounds: int = setting(1, "Repeats of the whole sweep, each in fresh workers and a new seeded order.")


@dataclass
class Fidelity:
    enabled: bool | None = setting(None, "Score each row against the reference. On for pretrained weights.")
    max_kl: float | None = setting(None, "Fail the cell above this mean KL divergence, in nats.")
    reference: str | None = setting(None, "Hub id or folder of another checkpoint to score against.")
    text: str | None = setting(None, "Score on this text in place of the built-in passages.")
    file: str | None = setting(None, "Score on the text in this file.")


@dataclass
class Capture:
    activations: bool = setting(False, "Record each module's inputs and outputs in an untimed pass.")
    weights: bool = setting(False, "Record weights and buffers too.")
    modules: Any = setting("*", "A glob, or a list of globs, of the module names to record.")
    steps: int = setting(2, "Forward passes to record: the prefill, then decode steps.")


@dataclass
class Placement:
    device_map: Any = setting(None, "auto, balanced, balanced_low_0, sequential, or a map of module to device.")
    max_memory: dict[Any, Any] = setting(dict, "Weight budget by device, as in {0:10GiB,cpu:30GiB}. The rest: disk.")
    no_split: list[str] = setting(list, "Module classes that must stay on one device.")

    @property
    def named_devices(self) -> list[Any]:
        """Accelerate uses these and no others. If there are none, it chooses."""
        return list(self.device_map.values() if isinstance(self.device_map, dict) else self.max_memory)


@dataclass
class Cell:
    """One resolved config. A worker's copy has no `auto` left in `dtype` or `device`, and its `ranks` is set."""

    backend: dict[str, Any] = setting(dict, "Group: how the model is run.")
    model: Model = setting(Model, "Group of presets. model=org/name is short for model.name.")
    dtype: str = setting("auto", "float64, float32, bfloat16 or float16. auto is bfloat16 where it is native.")
    device: str = setting("auto", "cpu or cuda. auto is cuda where the backend and the machine have it.")
    ranks: int | None = setting(None, "Processes: tensor parallel or replicas, by backend. 1, or the runner's count.")
    threads: int | None = setting(None, "Per rank. By default, usable physical cores ÷ local ranks.")
    python: str | None = setting(None, "The workers' interpreter.")
    workload: Workload = setting(Workload, "Group: what is generated.")
    measure: Measure = setting(Measure, "How often it is timed.")
    fidelity: Fidelity = setting(Fidelity, "How its output is scored.")
    profile: bool = setting(False, "Add one untimed torch.profiler pass.")
    capture: Capture = setting(Capture, "Group: which tensors are recorded.")
    placement: Placement = setting(Placement, "Accelerate's placement and offload.")
    output: str = setting("results/runs", "The table. A run adds rows, and never changes or removes one.")
    resume: bool = setting(False, "Skip rows already measured with this config, weights and environment.")
    dry_run: bool = setting(False, "Print the plan, with the memory that it needs, and run nothing.")
    part: str | None = setting(None, "Run part i/n of the sweep, counting from 1.")
    label: str | None = setting(None, "A free tag, stored with each row.")
    seed: int = setting(0, "Seeds sampling, random weights and the order of rounds.")
    timeout_s: float = setting(1800.0, "The longest that a cell may go without progress.")


# The top-level keys that decide the work, and so the cell's id.
WORK_KEYS = ("backend", "model", "dtype", "device", "ranks", "threads", "workload", "placement", "seed")


def from_dict(kind: type[T], values: Mapping[str, Any]) -> T:
    """Rebuild nested dataclasses from the plain form that `asdict` gave."""
    hints = _hints(kind)
    nested = {key: from_dict(hints[key], value) for key, value in values.items() if is_dataclass(hints[key])}
    return kind(**{**values, **nested})


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def describe(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted key, value and description of each setting of a dataclass instance."""
    for item in fields(section):
        value = getattr(section, item.name)
        if is_dataclass(value):
            yield from describe(value, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, value, item.metadata.get("about", "")


def field_values(instance: Any) -> dict[str, Any]:
    """One level of a dataclass, for JSON's `default`. `asdict` would first copy every token id below it."""
    return {item.name: getattr(instance, item.name) for item in fields(instance)}


def digest(*values: Any) -> str:
    """A short, stable hash of plain values and dataclasses."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=field_values).encode()).hexdigest()[:12]
