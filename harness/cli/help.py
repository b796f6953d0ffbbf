"""`harness --help`, from the config's own descriptions. It imports nothing heavy, not even Hydra."""

import json
import textwrap
from importlib.resources import files

import harness
from harness.cli.main import COMMANDS
from harness.config import Cell, describe

_USAGE = """\
usage: harness [-m] [OVERRIDE ...]
       harness COMMAND [--help]

  harness backend=deepspeed ranks=2 dtype=bfloat16
  harness -m backend=hf,bigdl workload.batch_size=1,8
  harness +experiment=backends

options:
  -m, --multirun      Sweep over lists, range() and glob().
  --cfg job           Print the config, with the backend's own keys, and run nothing.
  --config-dir DIR    Look for presets and your own backends there too.
  --config-name NAME  Start from that file of your config folder.
  --version"""


def version_text() -> str:
    return f"harness {harness.__version__}"


def help_text() -> str:
    groups = {
        folder.name: sorted(file.name.removesuffix(".yaml") for file in folder.iterdir() if file.name.endswith(".yaml"))
        for folder in sorted(files("harness.conf").iterdir(), key=lambda folder: folder.name)
        if folder.is_dir() and not folder.name.startswith("_")
    }
    keys = {
        key if value in (None, "", {}, []) else f"{key}={json.dumps(value).strip(chr(34))}": about
        for key, value, about in describe(Cell())
    }
    return "\n\n".join(
        [
            harness.__doc__ or "",
            _USAGE,
            _section("commands", COMMANDS),
            _section("groups", {name: ", ".join(options) for name, options in groups.items()}),
            _section("keys", keys),
            "exit codes: 0 done; 1 a cell failed, a gate tripped or captures differ; 2 bad input",
        ]
    )


def _section(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries)) + 4
    lines = [
        textwrap.fill(about, 118, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width)
        for name, about in entries.items()
    ]
    return "\n".join([f"{title}:", *lines])
