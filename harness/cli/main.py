"""The `harness` command: finds the subcommand, and turns errors into messages and exit codes."""

import base64
import gc
import json
import os
import sys
from difflib import get_close_matches
from importlib import import_module

from harness.errors import Aborted, BadInput
from harness.redaction import redact
from harness.terminal import plain

# Each is a module of this package with `main(argv: list[str]) -> int`. Anything else is a run.
COMMANDS = {
    "show": "Print tables.",
    "compare": "Say whether one table, or one setting, is faster than another.",
    "report": "Write tables as one HTML page.",
    "rerun": "Measure a stored cell again.",
    "diff": "Find the first module at which two captures diverge.",
    "convert": "Rewrite a checkpoint as safetensors.",
    "setup": "Build a backend's own environment.",
    "doctor": "Say which backends and devices work here.",
}
PACKED = "--packed="  # launchers/deepspeed sends the arguments this way, so that no remote shell can read them


def main(argv: list[str] | None = None) -> int:
    # DeepSpeed's runner adds --local_rank, which the environment also holds.
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not word.startswith("--local_rank=")]
    if len(words) == 1 and words[0].startswith(PACKED):
        words = json.loads(base64.urlsafe_b64decode(words[0].removeprefix(PACKED)))
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    if argv is None and command in ("show", "compare", "report"):
        gc.disable()  # the process is ours and keeps all that it reads, so collecting would only slow a large table
    try:
        if command == "run" and words and words[0].isalpha() and (near := get_close_matches(words[0], COMMANDS, n=1)):
            raise BadInput(f"{words[0]} is not a command.\nDid you mean {near[0]}?")
        return import_module(f"harness.cli.{command}").main(words)
    except (BadInput, Aborted) as error:
        print("error: " + plain(redact(str(error))).replace("\n", "\n       "), file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
