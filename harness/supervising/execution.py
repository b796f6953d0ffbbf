"""Running a schedule: one group at a time, with a row for every cell however its worker ends."""

import json
import secrets
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.errors import Aborted
from harness.planning import references
from harness.planning.plan import Planned
from harness.planning.preview import cell_names
from harness.planning.schedule import Group
from harness.redaction import redact
from harness.supervising.crew import WorkerFailure
from harness.supervising.progress import Display, Log
from harness.supervising.ranks import Ranks
from harness.supervising.rows import Row, measured_columns, planned_row, stored_form
from harness.table import TableWriter
from harness.worker.job import Job, Step

_STAGES = ("measure", "profile", "score", "capture")  # every cell of a group is timed before any is scored


@dataclass
class _Task:
    """A row in the making."""

    plan: Planned
    row: Row
    stages: list[str] = field(default_factory=list)  # those still to do


class Execution:
    def __init__(self, ranks: Ranks, display: Display, table: Path, command: str, import_paths: list[str]) -> None:
        self.run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self._ranks = ranks
        self._display = display
        self._table = table
        self._command = command
        self._import_paths = import_paths
        self._writer = TableWriter(table, self.run_id)
        self._jobs = self._folders = 0
        self._step_began = datetime.now(UTC)

    def run(self, plans: list[Planned], groups: list[Group]) -> None:
        self._names = cell_names(plans)
        self._ranks.settle()
        self._display.begin(sum(len(group.plans) for group in groups))
        for group in groups:
            tasks = [self._task(plan, group.round) for plan in group.plans]
            try:
                self._run_group(tasks)
            except KeyboardInterrupt:
                self._keep_timed(tasks, "the run was interrupted")
                raise
            except Aborted as error:
                if not self._writer.failed:
                    untimed = [task for task in tasks if "measure" in task.stages]
                    if untimed and not self._ranks.lost:  # a lost rank has its row already
                        self._fail(untimed[0], WorkerFailure("lost", str(error).splitlines()[0]))
                    self._keep_timed(tasks, "the run was ended")
                raise

    def _task(self, plan: Planned, number: int) -> _Task:
        cell = plan.cell
        wanted = (True, cell.profile and number == 1, plan.reference, cell.capture.activations and number == 1)
        row = planned_row(plan) | {"run_id": self.run_id, "round": number, "command": self._command}
        return _Task(plan, row, [stage for stage, on in zip(_STAGES, wanted, strict=True) if on])

    def _run_group(self, tasks: list[_Task]) -> None:
        self._step_began = datetime.now(UTC)
        for task in tasks:
            if task.plan.refusal:
                self._fail(task, WorkerFailure("unsupported", task.plan.refusal))
        reference_failure = self._fill_reference([task for task in tasks if "score" in task.stages])
        while todo := [(task, stage) for stage in _STAGES for task in tasks if stage in task.stages]:
            # A capture changes how torch computes, so it never shares a worker.
            todo = [pair for pair in todo if pair[1] != "capture"] or todo[:1]
            if reference_failure and todo[0][1] == "score":
                self._fail(todo[0][0], reference_failure)
                continue
            failure = self._run_job([pair for pair in todo if not (reference_failure and pair[1] == "score")])
            if self._ranks.lost:
                raise Aborted(
                    f"The sweep cannot go on: {failure or 'a rank was lost'}.\nStart it again with resume=true."
                )

    def _fill_reference(self, tasks: list[_Task]) -> WorkerFailure | None:
        """Cells of a group share their weights and passages, and so their reference."""
        if not tasks or references.is_cached(references.reference_path(tasks[0].plan)):
            return None
        self._display.subject = self._names[id(tasks[0].plan)]
        name = self._next_log()
        try:
            with closing(Log(self._display, self._table / name)) as log:
                self._ranks.local.ask(references.reference_job(tasks[0].plan), log)
        except WorkerFailure as failure:
            return WorkerFailure(failure.kind, f"the reference failed (see {name}): {failure}")
        references.evict()
        return None

    def _run_job(self, todo: list[tuple[_Task, str]]) -> WorkerFailure | None:
        """One worker on each rank. After a failure, the steps that it did not reach are still in their tasks."""
        plan, name, done = todo[0][0].plan, self._next_log(), 0
        steps = [self._step(task, stage) for task, stage in todo]
        job = Job(steps, plan.python, plan.sources, self._import_paths, plan.cell.timeout_s)

        def on_step(index: int, results: list[Any]) -> None:
            nonlocal done
            done, self._step_began = index + 1, datetime.now(UTC)
            self._finish(*todo[index], steps[index], results)
            if done < len(todo):
                self._display.subject = self._names[id(todo[done][0].plan)]

        self._display.subject, self._step_began = self._names[id(plan)], datetime.now(UTC)
        for task, stage in todo:
            if stage == "measure":
                task.row["log"] = name
        with closing(Log(self._display, self._table / name)) as log:
            log.write(f"{self._display.subject}\n")
            try:
                self._display.phase("starting")
                self._ranks.crew(plan.cell.ranks or 1).run(job, log, on_step)
            except WorkerFailure as failure:
                log.write(f"{failure}\n")
                todo[done][0].row["log"] = name
                self._fail(todo[done][0], failure)
                return failure
        return None

    def _step(self, task: _Task, stage: str) -> Step:
        plan, first = task.plan, task.plan.calls.batches[0]
        arguments: dict[str, Any]
        if stage == "measure":
            arguments = {"batches": plan.calls.batches}
        elif stage == "score":
            arguments = {"passages": plan.passages, "path": str(references.reference_path(plan))}
        else:
            self._folders += 1
            folder = self._table / f"_{stage}s" / f"{self.run_id}-{self._folders}-{plan.cell_id}"
            arguments = {"batch": first, "folder": str(folder)}
        if stage == "capture":
            arguments["batch"] = replace(first, new_tokens=len(plan.continuation), sampling={}, stop_ids=[])
            known = {key: task.row[key] for key in ("config", "revision", "environment")}
            prompts = plan.calls.texts and plan.calls.texts[: len(first.ids)]
            arguments |= {"tokens": plan.continuation, "metadata": redact(known | {"prompts": prompts})}
        return Step(stage, plan.lean, arguments)

    def _finish(self, task: _Task, stage: str, step: Step, results: list[Any]) -> None:
        row, limit = task.row, task.plan.cell.fidelity.max_kl
        if stage == "measure":
            row |= measured_columns(task.plan, results)
        elif stage == "score":
            row |= results[0]
            if limit is not None and not row["kl"] <= limit:
                error = f"kl is {row['kl']:.3g}, above fidelity.max_kl={limit:g}"
                row |= {"status": "failed", "error_kind": "fidelity", "error": error}
        else:
            row[stage] = str(Path(step.arguments["folder"]).relative_to(self._table))
        if stage == "profile":
            (self._table / row["profile"] / "summary.json").write_text(json.dumps(results[0]))
        if stage == "capture":
            row["warnings"] += dict.fromkeys(warning for warnings in results for warning in warnings)
        task.stages.remove(stage)
        self._write_if_finished(task)

    def _fail(self, task: _Task, failure: WorkerFailure) -> None:
        """The task's next stage failed. Timings that it has already are kept."""
        stage, row = task.stages.pop(0), task.row
        self._display.say(redact(f"{self._names[id(task.plan)]}: {' '.join(str(failure).split())}"))
        if stage == "measure":
            task.stages.clear()
            status = "unsupported" if failure.kind == "unsupported" else "failed"
            row |= {"status": status, "error_kind": failure.kind, "error": str(failure), "started_at": self._step_began}
        elif stage == "score" and task.plan.cell.fidelity.max_kl is None and failure.kind != "lost":
            row["warnings"].append(f"not scored: {failure}")
        else:
            # The user asked for this, so the command must not end as if it had been done.
            row |= {"status": "failed", "error_kind": failure.kind, "error": f"the {stage} step failed: {failure}"}
        self._write_if_finished(task)

    def _keep_timed(self, tasks: list[_Task], reason: str) -> None:
        for task in tasks:
            while task.stages and "measure" not in task.stages:
                self._fail(task, WorkerFailure("interrupted", reason))

    def _write_if_finished(self, task: _Task) -> None:
        if not task.stages:
            self._writer.append(stored_form(task.row))
            task.row = {}
            self._display.advance()

    def _next_log(self) -> str:
        self._jobs += 1
        return f"_logs/{self.run_id}-{self._jobs:04}.log"
