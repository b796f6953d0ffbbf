"""`harness [OVERRIDE...]` and `harness.run`: run one cell, or a sweep."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, NoReturn

from harness.errors import BadInput
from harness.redaction import remember_secrets

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd

    from harness.supervising.sweep import Sweep


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}\nSettings are written key=value. See: harness --help")


def parse(words: list[str]) -> argparse.Namespace:
    remember_secrets(words)
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # --cfg always resolves
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    parser.add_argument("-cn", "--config-name", default="config")
    arguments = parser.parse_intermixed_args(words)
    if arguments.multirun and "multirun" in arguments.overrides:
        arguments.overrides.remove("multirun")
    return arguments


def build_sweep(arguments: argparse.Namespace, words: list[str], may_sweep: bool = False) -> Sweep:
    from harness.planning.compose import Composer
    from harness.supervising.sweep import Sweep

    composer = Composer(arguments.config_dir, arguments.config_name)
    cells = composer.expand(arguments.overrides, arguments.multirun or may_sweep)
    if any(cell.capture.modules != "*" for cell in cells) and not any(cell.capture.activations for cell in cells):
        raise BadInput("capture.modules has no effect while nothing is captured.\nAdd capture=activations.")
    return Sweep(cells, ["harness", *words], composer.import_paths)


def run(*overrides: str, config_dir: str | Path | None = None) -> pd.DataFrame:
    """Run one cell or a sweep, as the command does, and return its rows.

    A cell that fails is a row with that status. With `dry_run=true` the result is the plan. Under a runner, every
    rank must call this, and only rank 0 gets rows.
    """
    from harness.supervising.sweep import Outcome, conduct

    words = [*(["--config-dir", str(config_dir)] if config_dir else []), *overrides]
    outcomes: list[Outcome] = []
    conduct(lambda: build_sweep(parse(words), words, may_sweep=True), outcomes.append)
    import pandas as pd

    return outcomes[0].rows if outcomes else pd.DataFrame()


def main(argv: list[str]) -> int:
    arguments = parse(argv)
    if arguments.help or arguments.version:
        from harness.cli.help import help_text, version_text

        print(help_text() if arguments.help else version_text())
        return 0
    if arguments.cfg:
        _print_configs(build_sweep(arguments, argv))
        return 0
    from harness.cli.outcome import present
    from harness.supervising.sweep import conduct

    return conduct(lambda: build_sweep(arguments, argv), present)


def _print_configs(sweep: Sweep) -> None:
    from dataclasses import asdict

    import yaml

    from harness.planning.validation import normalize
    from harness.redaction import redact

    for cell in sweep.cells:
        normalize(cell, None)
    print(yaml.safe_dump_all([redact(asdict(cell)) for cell in sweep.cells], sort_keys=False), end="")
