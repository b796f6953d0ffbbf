"""From a workload's prompts to its generate calls."""

from dataclasses import dataclass
from itertools import cycle, groupby, islice

from harness.config import Cell, digest
from harness.errors import BadInput
from harness.geometry import Geometry
from harness.texts.prompts import Prompt, parse_inputs, settle_options
from harness.worker.job import Batch


@dataclass
class Calls:
    batches: list[Batch]
    texts: list[str] | None  # one for each sequence, in order

    def __post_init__(self) -> None:
        self.lengths = [len(ids) for batch in self.batches for ids in batch.ids]
        self.digest = digest([vars(batch) for batch in self.batches])


def own_prompts(cell: Cell) -> list[Prompt]:
    if cell.workload.file is None:
        return parse_inputs(cell.workload.prompt, None, "workload.prompt")
    from harness.texts.files import read_prompts

    return read_prompts(cell.workload.file, cell.workload.field)


def check_builtin_length(cell: Cell, geometry: Geometry) -> None:
    prompt, new = cell.workload.prompt_tokens, cell.workload.new_tokens
    check_window(f"workload.prompt_tokens={prompt} plus workload.new_tokens={new}", prompt + new, geometry)


def check_window(what: str, length: int, geometry: Geometry) -> None:
    if geometry.window and length > geometry.window:
        raise BadInput(
            f"{what} exceeds this model's {geometry.window} positions.\n"
            f"Shorten the workload, or raise the limit with +model.config.{geometry.window_key}={length}."
        )


def check_vocabulary(sequences: list[list[int]], geometry: Geometry) -> None:
    if (highest := max(map(max, sequences))) >= geometry.vocabulary:
        raise BadInput(
            f"The tokenizer gave the id {highest}, and the model has only {geometry.vocabulary} tokens.\n"
            "Name the model's own tokenizer with model.tokenizer=."
        )


def make_calls(
    cell: Cell, geometry: Geometry, prompts: list[Prompt], ids: list[list[int]], texts: list[str] | None
) -> Calls:
    """Batches in the prompts' order. Prompts whose options differ never share one."""
    workload = cell.workload
    defaults = workload.generate | {"max_new_tokens": workload.new_tokens}
    options = [settle_options(prompt.parameters, defaults, prompt.where) for prompt in prompts]
    for prompt, tokens, own in zip(prompts, ids, options, strict=True):
        if not tokens:
            raise BadInput(f"{prompt.where}: the prompt has no tokens.")
        new = own["max_new_tokens"]
        check_window(f"{prompt.where}: {len(tokens)} prompt tokens plus {new} new ones", len(tokens) + new, geometry)
    check_vocabulary(ids, geometry)

    # Too few prompts are repeated to fill a batch, unless they could not share it.
    least = workload.batch_size if all(own == options[0] for own in options) else 0
    order = list(islice(cycle(range(len(ids))), max(len(ids), least)))
    stop_ids = geometry.stop_ids if workload.stop_at_eos else []
    batches = []
    for shared, run in groupby(order, options.__getitem__):
        sampling = dict(shared)
        new_tokens = sampling.pop("max_new_tokens")
        while chosen := list(islice(run, workload.batch_size)):
            batches.append(Batch([ids[index] for index in chosen], new_tokens, sampling, stop_ids, geometry.pad_id))
    return Calls(batches, texts and [texts[index] for index in order])
