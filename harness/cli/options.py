"""Options that several commands share."""

import os
from argparse import ArgumentParser
from pathlib import Path

from harness.errors import BadInput


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=("table", "md", "csv", "json"), default="table", help="default: table")


def add_tables(parser: ArgumentParser) -> None:
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="a folder of rows (default: results/runs)")
    add_selection(parser)


def add_selection(parser: ArgumentParser) -> None:
    parser.add_argument("--where", metavar="CONDITION", help="keep rows such as \"tpot_ms < 50 and backend == 'hf'\"")
    parser.add_argument("--last", action="store_true", help="keep only the latest run of each table")


def check_target(path: Path, suffixes: tuple[str, ...]) -> None:
    """Insisting on the suffix keeps a slip from overwriting a table's or a capture's own files."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise BadInput(f"{path} cannot be the output.\nName a file that ends in {' or '.join(suffixes)}.")


def write_target(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror or error}.") from None


def share_cores() -> None:
    """Call it before torch is imported. On a busy machine, OpenMP's spinning slows small operations tenfold."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
