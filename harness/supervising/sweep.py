"""A whole run, from overrides to rows. The command and `harness.run` both come through here."""

from __future__ import annotations

import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Cell
from harness.errors import Aborted, BadInput, Unsupported
from harness.planning import schedule
from harness.planning.plan import Planned, Planner, choose_python, reading_python
from harness.planning.preview import preview, replica_notes
from harness.planning.validation import check_output, normalize
from harness.redaction import redact
from harness.supervising.crew import WorkerFailure
from harness.supervising.launch import Launch, find_launch, follow, terminated_as_error
from harness.supervising.progress import Display, Log
from harness.supervising.ranks import Ranks, runner_refusal
from harness.worker.job import Job

if TYPE_CHECKING:
    import pandas as pd

_WHOLE_SWEEP = ("output", "resume", "dry_run", "part")


@dataclass
class Sweep:
    cells: list[Cell]
    command: list[str]
    import_paths: list[str]
    expected_id: str | None = None  # this and the next: of a cell that is run again
    revision: str | None = None


@dataclass
class Outcome:
    rows: pd.DataFrame  # of the table or, in a dry run, of the plan
    table: Path | None  # None in a dry run

    @property
    def exit_code(self) -> int:
        if self.table is None or self.rows.empty:
            return 0
        if (self.rows["status"] == "failed").any():
            return 2 if len(self.rows) == 1 and self.rows["error_kind"].iloc[0] == "input" else 1
        return 0 if (self.rows["status"] == "ok").any() else 2


def conduct(describe_sweep: Callable[[], Sweep], present: Callable[[Outcome], None]) -> int:
    """Lead a sweep or, on another rank of a runner, follow its lead. Returns the exit code."""
    launch = find_launch()
    if launch and launch.seat.rank > 0:
        return follow(launch)
    code = 1
    with terminated_as_error(0):
        ranks = Ranks(launch)  # first, so that the other ranks hear even of a mistake in the config
        try:
            outcome = lead(describe_sweep(), ranks, launch)
            present(outcome)
            code = outcome.exit_code
        finally:
            ranks.close(code)
    return code


@contextmanager
def lone_worker(pythons: Iterable[str]) -> Iterator[Callable[[str, Job], list[Any]]]:
    """A way to put questions, each with a subject to display, to workers on this machine, outside any sweep."""

    def ask(subject: str, job: Job) -> list[Any]:
        display.subject = subject
        display.phase("checking")
        return _ask(ranks, display, job)

    ranks = Ranks(None)
    try:
        for python in pythons:
            ranks.local.warm(python)
        with closing(Display()) as display:
            yield ask
    finally:
        ranks.close(0)


def lead(sweep: Sweep, ranks: Ranks, launch: Launch | None) -> Outcome:
    """Plan a sweep, and run it on these ranks."""
    first = sweep.cells[0]
    for cell in sweep.cells:
        normalize(cell, launch.seat.size if launch else None)
        for key in _WHOLE_SWEEP:
            if getattr(cell, key) != getattr(first, key):
                raise BadInput(f"{key} applies to the whole sweep, so it cannot be swept.\nGive it one value.")
    check_output(first.output)
    table = Path(first.output).expanduser().absolute()
    cells = schedule.take_part(sweep.cells, first.part)
    pythons = list(dict.fromkeys(choose_python(cell)[0] for cell in cells))
    for python in {*pythons, *map(reading_python, cells)}:
        ranks.local.warm(python)
    if cells and not first.dry_run:
        ranks.prepare(cells[0].ranks or 1, pythons[0])

    with closing(Display()) as display:
        display.phase("planning")
        # Imported here, while the servers do their own imports, and never during a sample.
        import pandas as pd
        import pyarrow.compute as pc

        from harness.supervising.execution import Execution
        from harness.table import read_table

        if not cells:
            display.say(f"part={first.part} has no cells, since the sweep has only {len(sweep.cells)}")
            return Outcome(pd.DataFrame(), table)
        plans = _plan(sweep, cells, ranks, display, launch)
        earlier = schedule.already_measured(plans, table) if first.resume else {}
        groups = schedule.schedule(plans, set(earlier))
        for note in replica_notes(plans) + [f"resuming: {len(earlier)} rows are measured already"] * bool(earlier):
            display.say(note)
        if first.dry_run:
            return Outcome(pd.DataFrame(preview(plans, groups)), None)
        _create(table)
        execution = Execution(ranks, display, table, shlex.join(sweep.command), sweep.import_paths)
        execution.run(plans, groups)

    kept = set(earlier.values())
    rows = read_table(table, where=pc.field("run_id").isin([execution.run_id, *{key[0] for key in kept}])).to_pandas()
    keys = zip(rows["run_id"], rows["cell_id"], rows["round"], strict=True)
    rows = rows[[key[0] == execution.run_id or key in kept for key in keys]]
    return Outcome(rows.sort_values("started_at", kind="stable", ignore_index=True), table)


def _plan(sweep: Sweep, cells: list[Cell], ranks: Ranks, display: Display, launch: Launch | None) -> list[Planned]:
    local_ranks = launch.seat.local_size if launch else None
    planner = Planner(lambda job: _ask(ranks, display, job), sweep.import_paths, local_ranks)
    if sweep.revision:
        planner.files.pin(cells[0].model, sweep.revision)
    plans = planner.plan(cells)
    for plan in plans:
        if plan.cell.ranks != 1 and not launch:
            plan.refusal = plan.refusal or runner_refusal()
    if len(sweep.cells) == 1 and plans[0].refusal:
        raise Unsupported(plans[0].refusal)
    for plan in plans:
        for needed in filter(None, (plan, plan.reference)):
            download = not plan.refusal and not plan.cell.dry_run
            if download and not needed.cell.model.shape and needed.sources[0].from_hub:
                display.phase(redact(f"download {needed.cell.model.name}"))
            planner.files.fetch(needed.cell.model, download)
    if sweep.expected_id not in (None, plans[0].cell_id) or sweep.revision not in (None, plans[0].revision):
        raise BadInput(
            "This cell cannot be run again as it was: its checkpoint, or a file that it reads, has changed.\n"
            "Restore the files, or start a new run."
        )
    return plans


def _ask(ranks: Ranks, display: Display, job: Job) -> list[Any]:
    try:
        return ranks.local.ask(job, Log(display, None))
    except WorkerFailure as failure:
        if failure.kind in ("lost", "timeout", "oom", "disk"):
            raise Aborted(f"Planning failed: {failure}") from failure
        if failure.kind in ("input", "unsupported"):
            raise BadInput(str(failure)) from failure
        where = "" if job.python == sys.executable else f" under python={job.python}"
        cause = str(failure).removeprefix("rank 0: ")
        advice = "\nInstall it in that environment." if cause.startswith("ModuleNotFoundError") else ""
        raise BadInput(f"The checks failed{where}: {cause}{advice}") from failure


def _create(table: Path) -> None:
    try:
        table.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=table, prefix=".").close()
    except OSError as error:
        raise BadInput(f"output={table} cannot be written: {error.strerror}.\nName another folder.") from error
