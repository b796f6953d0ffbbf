"""Two captures in, and out the first module that diverges, with every module's error."""

from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from harness.capture.diffing import Finding, Walk
from harness.capture.reading import RankFile, open_capture
from harness.errors import BadInput

_FIGURES = ("absolute", "relative", "cosine", "nan", "inf", "reference_nan", "reference_inf")


def diff(first: Path, second: Path) -> dict[str, Any]:
    """The result as plain values. The better-informed capture is the reference, whichever comes first."""
    with ExitStack() as stack:
        captures = [(path, open_capture(path)) for path in (first, second)]
        for file in (file for _, files in captures for file in files):
            stack.enter_context(closing(file.tensors))
        captures.sort(key=lambda capture: _unfitness(capture[1][0]))
        (reference_path, reference), (subject_path, subject) = captures
        findings = [finding for walk in _walks(reference, subject) for finding in walk.run()]
    if not any(finding.error for finding in findings):
        raise BadInput("These captures have no tensor in common.\nCapture the same model in both.")
    findings.sort(key=lambda finding: (finding.order, finding.rank))
    by_module = defaultdict(list)
    for finding in findings:
        by_module[finding.call.module].append(finding)
    fault = next((finding for finding in findings if finding.excess > 1), None)
    modules = [_module_record(name, calls) for name, calls in by_module.items()]
    extra = [name for name in subject[0].modules if name not in by_module]
    modules += [_blank_record(name, "in one capture only") for name in extra]
    ranked = sorted((record for record in modules if record["added"]), key=lambda r: (not r["diverges"], -r["added"]))
    return {
        "first_divergence": fault and fault.call.module,
        "step": fault and fault.call.step,
        "rank": fault and fault.rank,
        "place": (fault and fault.place) or None,
        "reference": _describe(reference_path, reference[0]),
        "subject": _describe(subject_path, subject[0]),
        "ranking": [record["module"] for record in ranked],
        "modules": modules,
    }


def _unfitness(file: RankFile) -> tuple:
    return bool(file.quant), not file.weights, file.roundoff, file.sharded


def _walks(reference: list[RankFile], subject: list[RankFile]) -> list[Walk]:
    layouts = [(files[0].sharded, files[0].ranks, files[0].rank, len(files)) for files in (reference, subject)]
    if layouts[0] == layouts[1]:
        walks = [Walk(*files, others=[]) for files in zip(reference, subject, strict=True)]
    else:
        sharded = [files for files in (reference, subject) if files[0].sharded]
        if any(len(files) == 1 for files in sharded):
            raise BadInput("One rank's file can be compared only with the same rank's, of as many.\nName the folders.")
        walks = [Walk(reference[0], subject[0], [(files[0], files[-1]) for files in sharded])]
    for walk in walks:
        _require_same_input(walk.reference, walk.subject)
    return walks


def _require_same_input(first: RankFile, second: RankFile) -> None:
    remedy = "Capture both with the same tokenizer, workload and seed."
    if first.input_ids.shape != second.input_ids.shape:
        shapes = (" × ".join(map(str, file.input_ids.shape)) for file in (first, second))
        raise BadInput(f"These captures are of different inputs: {' and '.join(shapes)} tokens.\n{remedy}")
    fed = min(first.tokens.shape[1], second.tokens.shape[1]) - 1  # the last step's token is never an input
    prompts = (file.input_ids.where(file.attention_mask.bool(), -1) for file in (first, second))
    if not torch.equal(*prompts) or not torch.equal(first.tokens[:, :fed], second.tokens[:, :fed]):
        raise BadInput(f"These captures are of different inputs: their tokens differ.\n{remedy}")


def _module_record(name: str, calls: list[Finding]) -> dict[str, Any]:
    """A module's worst figures over its steps, calls and ranks."""
    compared = [finding for finding in calls if finding.error]
    record = _blank_record(name, None if compared else calls[0].reason)
    diverges = any(finding.excess > 1 for finding in calls)
    if not compared and not diverges:
        return record
    for figure in _FIGURES:
        values = [value for finding in compared if (value := getattr(finding.error, figure)) is not None]
        worst: Any = min if figure == "cosine" else max if figure in ("absolute", "relative") else sum
        record[figure] = worst(values) if values else None
    most = max(calls, key=lambda finding: finding.added)
    return record | {
        "inherited": most.inherited,
        "added": most.added,
        "replayed": most.replayed,
        "excess": max(finding.excess for finding in calls),
        "diverges": diverges,
    }


def _blank_record(name: str, reason: str | None) -> dict[str, Any]:
    figures = dict.fromkeys((*_FIGURES, "inherited", "added", "replayed", "excess"))
    return {"module": name, "comparable": reason is None, "reason": reason, **figures, "diverges": False}


def _describe(path: Path, file: RankFile) -> dict[str, Any]:
    facts = {"dtype": file.dtype, "quant": file.quant, "ranks": file.ranks, "weights": bool(file.weights)}
    return {"path": str(path), **facts, "steps": file.tokens.shape[1], "missing": file.missing}
