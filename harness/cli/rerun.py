"""`harness rerun TABLE CELL_ID`: measure a stored cell again."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

from harness.errors import BadInput, suggest
from harness.redaction import remember_secrets

if TYPE_CHECKING:
    from harness.supervising.sweep import Sweep


def main(argv: list[str]) -> int:
    remember_secrets(argv)
    parser = argparse.ArgumentParser("harness rerun", description="Measure a cell again, from its stored config.")
    parser.add_argument("table")
    parser.add_argument("cell_id", help="an id that `harness show` prints, or a start of it that only one has")
    parser.add_argument("overrides", nargs="*", default=[], help="keys to set anew, such as output= or label=")
    parser.add_argument("--config-dir", action="append", default=[], help="the folder of your own backend")
    arguments = parser.parse_intermixed_args(argv)
    from harness.cli.outcome import present
    from harness.supervising.sweep import conduct

    return conduct(lambda: _stored_sweep(arguments, argv), present)


def _stored_sweep(arguments: argparse.Namespace, argv: list[str]) -> Sweep:
    from harness.config import WORK_KEYS
    from harness.planning.compose import Composer
    from harness.supervising.sweep import Sweep

    row = _latest_row(arguments.table, arguments.cell_id)
    stored = json.loads(row["config"]) | {"output": arguments.table, "resume": False, "part": None}
    typed = {word.partition("=")[0].lstrip("+") for word in arguments.overrides}
    _refuse_stored_code(stored, typed)
    composer = Composer(arguments.config_dir)
    cell = composer.with_values(stored, arguments.overrides)
    changes_work = any(
        key.partition(".")[0] in WORK_KEYS for key in typed - {"model.trust_remote_code", "backend._target_"}
    )
    same_weights = not typed & {"model.name", "model.revision", "model.weights"}
    return Sweep(
        [cell],
        ["harness", "rerun", *argv],
        composer.import_paths,
        expected_id=None if changes_work else row["cell_id"],
        revision=row["revision"] if same_weights else None,
    )


def _latest_row(table: str, cell_id: str) -> dict[str, Any]:
    import pyarrow.compute as pc

    from harness.table import read_table

    rows = read_table(table, ["cell_id", "started_at", "config", "revision"]).sort_by("started_at")
    found = rows.filter(pc.starts_with(rows["cell_id"], cell_id))
    if len(matching := found["cell_id"].unique()) != 1:
        known = (matching or rows["cell_id"].unique()).to_pylist()
        raise BadInput(f"{table} has {len(matching)} cells that start with {cell_id}.\n{suggest(cell_id, known[:20])}")
    return found.slice(len(found) - 1).to_pylist()[0]


def _refuse_stored_code(stored: dict[str, Any], typed: set[str]) -> None:
    """The table may be someone else's, so whatever would run their code must be typed again."""
    target = stored["backend"]["_target_"]
    runs_code = {
        "python": stored["python"],
        "model.trust_remote_code": stored["model"]["trust_remote_code"] and "true",
        "backend._target_": not target.startswith("harness.backends.") and target,
    }
    for key, value in runs_code.items():
        if value and key not in typed:
            raise BadInput(
                f"The stored config has {key}={value}, which runs code.\nIf you trust it, add that override."
            )
