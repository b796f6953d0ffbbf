"""The planner: it checks every cell against the machine and the model before the first one starts."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.backends.base import Backend, build_backend
from harness.checkpoints.sources import content_id
from harness.config import WORK_KEYS, Cell, Model, digest, field_values
from harness.errors import BadInput, Unsupported
from harness.geometry import Geometry
from harness.planning import batching
from harness.planning.batching import Calls
from harness.planning.files import Files
from harness.planning.validation import has_own_prompts
from harness.texts.prompts import Prompt
from harness.worker.cores import openmp_binding
from harness.worker.job import Job, Source, Step

Ask = Callable[[Job], list[Any]]  # runs a job in a worker on this machine, and returns each step's result


@dataclass
class Planned:
    """A cell with `auto` resolved, and all that is needed to run it."""

    cell: Cell
    backend: Backend
    python: str = sys.executable
    refusal: str | None = None  # why its backend cannot run it
    sources: list[Source] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)  # its device, as `describe_devices` gives it
    setup: dict[str, Any] = field(default_factory=dict)  # joins the row's environment; a worker cannot see it
    passages: list[list[int]] = field(default_factory=list)
    continuation: list[int] = field(default_factory=list)
    reference: "Planned | None" = None
    geometry: Geometry = field(init=False)
    calls: Calls = field(init=False)
    cell_id: str = field(init=False)

    @property
    def revision(self) -> str | None:
        return None if self.cell.model.shape else self.sources[0].revision

    @property
    def lean(self) -> Cell:
        """The cell for a worker, which gets its prompts as token ids."""
        return replace(self.cell, workload=replace(self.cell.workload, prompt=None))


def choose_python(cell: Cell) -> tuple[str, str | None]:
    """A cell's interpreter. If it has none, this one and the reason."""
    try:
        own = None if cell.python else build_backend(cell.backend).interpreter()
    except Unsupported as error:
        return sys.executable, str(error)
    return own or reading_python(cell), None


def reading_python(cell: Cell) -> str:
    """The interpreter that reads a cell's config and tokenizer. A backend's own may be too old to."""
    if cell.python is None:
        return sys.executable
    return str(Path(shutil.which(Path(cell.python).expanduser()) or cell.python).absolute())


def place(plan: Planned, devices: dict[str, Any], local_ranks: int | None) -> None:
    """Resolve `auto` against the machine, and refuse what its devices cannot do."""
    cell, backend = plan.cell, plan.backend
    named = cell.placement.named_devices
    without_gpu = bool(named) and all(name in ("cpu", "disk") for name in named)
    if cell.device == "auto":
        present = ["cpu"] if without_gpu else devices
        cell.device = next((name for name in backend.devices if name in present), backend.devices[0])
    elif cell.device == "cuda" and without_gpu:
        raise BadInput("device=cuda, but placement names no GPU.\nAdd a GPU's number to it, or use device=cpu.")
    if cell.device not in backend.devices:
        plan.refusal = f"backend={backend.name} does not run on {cell.device}.\nUse device={backend.devices[0]}."
    elif cell.device not in devices:
        raise BadInput("device=cuda, but torch finds no GPU here.\nUse device=cpu, or see: harness doctor")
    plan.machine = devices.get(cell.device, devices["cpu"])
    if cell.dtype == "auto":
        cell.dtype = "bfloat16" if plan.machine["bfloat16"] else "float32"
    local_ranks, placed = local_ranks or cell.ranks or 1, cell.placement.device_map or cell.placement.max_memory
    if cell.device == "cuda" and local_ranks > (gpus := plan.machine["count"]):
        plan.refusal = plan.refusal or f"{local_ranks} ranks need a GPU each, and there are {gpus}.\nUse fewer."
    variables = plan.machine["environment"]["variables"]
    if local_ranks > 1 and (name := openmp_binding(variables)):
        raise BadInput(f"{name} would put every rank on the same cores.\nUnset it: the harness binds ranks itself.")
    plan.setup = {"usable_cores": plan.machine["usable_cores"], "local_ranks": local_ranks, "python": cell.python}
    if placed and (cell.ranks != 1 or not backend.placeable):
        plan.refusal = "placement spreads one process's transformers model.\nUse it with backend=hf and ranks=1."


class Planner:
    def __init__(self, ask: Ask, import_paths: list[str], local_ranks: int | None) -> None:
        self._ask = ask
        self._import_paths = import_paths
        self._local_ranks = local_ranks  # under an outer runner, which may have put some ranks elsewhere
        self._prompts: dict[str, list[Prompt]] = {}
        self.files = Files()

    def plan(self, cells: list[Cell]) -> list[Planned]:
        plans = [self._outline(cell) for cell in cells]
        pythons = dict.fromkeys(python for plan in plans for python in (reading_python(plan.cell), plan.python))
        devices = {python: self._ask(Job([Step("devices", Cell())], python))[0] for python in pythons}
        for plan in plans:
            place(plan, devices[plan.python], self._local_ranks)
            if plan.reference:
                plan.reference.cell.device = device = plan.cell.device
                plan.reference.machine = devices[plan.reference.python].get(device, plan.machine)
        references = [plan.reference for plan in plans if plan.reference]
        for plan, geometry in self._inspect(plans + references, "geometry", lambda cell: cell.model):
            plan.geometry = Geometry(**geometry)
        self._add_calls(plans)
        self._add_scoring([plan for plan in plans if plan.reference])
        self._add_captures([plan for plan in plans if plan.cell.capture.activations])
        self._inspect([plan for plan in plans if not plan.refusal], "check_backend", lambda cell: cell)
        for plan in plans:
            work = {key: getattr(plan.cell, key) for key in WORK_KEYS}
            inputs = [content_id(Path(path)) for path in plan.backend.inputs() if Path(path).exists()]
            plan.cell_id = digest(work, plan.calls.digest, inputs)
        # Different spellings, such as dtype=auto,float32, can be one cell.
        return list({digest(plan.cell): plan for plan in plans}.values())

    def _outline(self, cell: Cell) -> Planned:
        """What needs no worker, so that its mistakes show while the first one is still importing."""
        python, refusal = choose_python(cell)
        plan = Planned(cell, build_backend(cell.backend), python, refusal, self.files.find(cell.model))
        if has_own_prompts(cell) and _prompts_key(cell) not in self._prompts:
            self._prompts[_prompts_key(cell)] = batching.own_prompts(cell)
        if cell.fidelity.enabled:
            model = cell.model
            if cell.fidelity.reference:
                tokenizer = None if model.shape and not model.tokenizer else model.tokenizer or model.name
                model = Model(cell.fidelity.reference, tokenizer=tokenizer, trust_remote_code=model.trust_remote_code)
            plain = Cell(model=model, dtype="float32", ranks=1, seed=cell.seed, timeout_s=cell.timeout_s)
            # Not the backend's own Python, whose mistakes it would share, unless that must draw the same weights.
            plain.python = python if model.weights == "random" else reading_python(cell)
            plan.reference = Planned(plain, Backend(), plain.python, sources=self.files.find(model))
        return plan

    def _add_calls(self, plans: list[Planned]) -> None:
        own = [plan for plan in plans if has_own_prompts(plan.cell)]
        built_in = [plan for plan in plans if not has_own_prompts(plan.cell)]
        for plan in built_in:
            batching.check_builtin_length(plan.cell, plan.geometry)
        encoded = self._inspect(
            built_in, "builtin_prompts", lambda cell: (cell.workload.batch_size, cell.workload.prompt_tokens, cell.seed)
        ) + self._inspect(
            own,
            "encode_prompts",
            lambda cell: (_prompts_key(cell), cell.workload.chat),
            lambda plan: {"prompts": [(p.where, p.messages or p.text) for p in self._prompts[_prompts_key(plan.cell)]]},
        )
        made: dict[str, Calls] = {}
        for plan, found in encoded:
            if (key := digest(id(found), plan.cell.workload)) not in made:
                prompts = self._prompts.get(_prompts_key(plan.cell)) or [Prompt()] * len(found["ids"])
                made[key] = batching.make_calls(plan.cell, plan.geometry, prompts, **found)
            plan.calls = made[key]

    def _add_scoring(self, plans: list[Planned]) -> None:
        for plan, passages in self._inspect(
            plans,
            "scoring_passages",
            lambda cell: (cell.fidelity.text, cell.seed),
            lambda plan: {"text": plan.cell.fidelity.text},
        ):
            assert plan.reference
            if plan.reference.geometry.vocabulary != plan.geometry.vocabulary:
                raise BadInput(f"fidelity.reference={plan.reference.cell.model.name} has another vocabulary size.")
            batching.check_vocabulary(passages, plan.geometry)
            plan.passages = passages

    def _add_captures(self, plans: list[Planned]) -> None:
        for plan, tokens in self._inspect(
            plans, "continuation", lambda cell: cell, lambda plan: {"steps": plan.cell.capture.steps}
        ):
            length = max(map(len, plan.calls.batches[0].ids)) + len(tokens)
            batching.check_window(f"The prompt plus capture.steps={len(tokens)}", length, plan.geometry)
            plan.continuation = tokens
        self._inspect(
            plans,
            "check_capture",
            lambda cell: cell,
            lambda plan: {
                "batch_size": len(plan.calls.batches[0].ids),
                "prompt_length": max(map(len, plan.calls.batches[0].ids)),
                "folder": str(Path(plan.cell.output).expanduser().absolute()),
            },
        )

    def _inspect(
        self,
        plans: list[Planned],
        question: str,
        depends_on: Callable[[Cell], Any],
        arguments: Callable[[Planned], dict[str, Any]] = lambda plan: {},
    ) -> list[tuple[Planned, Any]]:
        """Ask an Inspector about each plan, once for each distinct model and value of `depends_on`."""
        # One worker for each device, because DeepSpeed cannot change its own once it is imported.
        # And one for each revision, because a job maps a name to one folder.
        workers: dict[tuple[str, str, str | None], dict[str, list[Planned]]] = {}
        for plan in plans:
            python = plan.python if question == "check_backend" else reading_python(plan.cell)
            alike = workers.setdefault((python, plan.cell.device, plan.cell.model.revision), {})
            alike.setdefault(digest(plan.cell.model, depends_on(plan.cell)), []).append(plan)
        answers = []
        for (python, _, _), alike in workers.items():
            firsts = [group[0] for group in alike.values()]
            steps = [Step("inspect", plan.lean, {"question": question, **arguments(plan)}) for plan in firsts]
            sources = {source.name: source for plan in firsts for source in plan.sources}
            replies = self._ask(Job(steps, python, list(sources.values()), self._import_paths))
            for group, reply in zip(alike.values(), replies, strict=True):
                for plan in group:
                    if "bad_input" in reply and python == reading_python(plan.cell):
                        raise BadInput(reply["bad_input"])
                    if "bad_input" in reply:
                        reply["unsupported"] = f"In backend={plan.backend.name}'s environment: {reply['bad_input']}"
                    plan.refusal = plan.refusal or reply.get("unsupported")
                    answers.append((plan, reply.get("answer")))
        return answers


def _prompts_key(cell: Cell) -> str:
    return digest(cell.workload.prompt, cell.workload.file, cell.workload.field)


def sharing_key(cell: Cell) -> str:
    """Cells with the same key differ only in workload."""
    return digest({key: value for key, value in field_values(cell).items() if key != "workload"})
