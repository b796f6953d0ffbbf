"""A diff for people: in words, as a table and as a picture."""

import io
from collections import defaultdict
from typing import Any

from harness.analysis.formats import Block, Grid, Listing, at_most, counted, number
from harness.capture.layout import LOGITS, ROOT

_RANKED = 10


def diff_blocks(result: dict[str, Any], every_module: bool) -> list[Block]:
    records = {record["module"]: record for record in result["modules"]}
    compared = [record for record in records.values() if record["comparable"]]
    sides = [f"{side}: {_describe(result[side])}" for side in ("reference", "subject")]
    if every_module:
        title = "Every module, in the order in which they return:"
        shown = [record for record in records.values() if record["comparable"] or record["diverges"]]
    else:
        title = "Modules by the error that they add, those that diverge first (--all lists every module):"
        names = dict.fromkeys([*result["ranking"][:_RANKED], result["first_divergence"], LOGITS])
        shown = [records[name] for name in names if name in records]
    left_out = defaultdict(list)
    for record in records.values():
        if not record["comparable"]:
            left_out[record["reason"]].append(record["module"])
    notes = [f"{side}: {text}" for side in ("reference", "subject") for text in result[side]["missing"]]
    if not records.get(ROOT, {}).get("comparable"):
        notes.append("Only part of the model was compared. A fault elsewhere shows only if it is large.")
    if spoilt := next((record for record in compared if _is_spoilt_in_both(record)), None):
        notes.append(f"Both captures hold NaN or Inf, first in {spoilt['module']}.")
    if not result["reference"]["weights"]:
        notes.append("Added error is output error minus input error. With capture=full, it is found by replay.")
    if result["reference"]["steps"] != result["subject"]["steps"]:
        notes.append("Only the steps that both captures hold were compared.")
    reasons = [
        f"{counted(len(some), 'module')}, {why}: {', '.join(some if every_module else at_most(some, 3))}"
        for why, some in left_out.items()
    ]
    return [
        _headline(result, compared),
        Listing("Captures", sides),
        title,
        _grid(shown),
        Listing("Not comparable", reasons),
        Listing("Notes", notes),
    ]


def plot(result: dict[str, Any], suffix: str) -> bytes:
    """Error against depth, as a PNG, SVG or PDF file."""
    from matplotlib.figure import Figure

    records = [record for record in result["modules"] if record["comparable"] or record["diverges"]]
    names = [record["module"] for record in records]
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.subplots()
    for key, style, label in (("relative", "-", "error of its output"), ("added", ".", "error that it adds")):
        axes.plot([record[key] or float("nan") for record in records], style, linewidth=0.8, label=label)
    if first := result["first_divergence"]:
        axes.axvline(names.index(first), color="#c0392b", linewidth=1, linestyle=":", label="first divergence")
    if any(record["relative"] for record in records):
        axes.set_yscale("log")
    layers = [index for index, name in enumerate(names) if name.rpartition(".")[2].isdigit()] or range(len(names))
    ticks = layers[:: len(layers) // 32 + 1]
    axes.set_xticks(ticks, [names[index] for index in ticks], rotation=60, ha="right", fontsize=8, parse_math=False)
    axes.set(xlabel="modules, in the order in which they return", ylabel="relative error")
    axes.set_title(f"First divergence: {first}" if first else "No module diverges", parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format=suffix.lstrip(".").lower(), dpi=120)
    return picture.getvalue()


def _headline(result: dict[str, Any], compared: list[dict[str, Any]]) -> str:
    if result["first_divergence"]:
        step = f"decode step {result['step']}" if result["step"] else "the prefill"
        rank = f" on rank {result['rank']}" if result["subject"]["ranks"] > 1 else ""
        place = f" The fault lies {result['place']}." if result["place"] else ""
        return f"First divergence: {result['first_divergence']}, in {step}{rank}.{place}"
    scope = f"{len(compared):,} of {counted(len(result['modules']), 'module')} compared"
    if not any(record["absolute"] for record in compared):
        return f"No divergence: the outputs are identical ({scope})."
    dtypes = " and ".join(dict.fromkeys(result[side]["dtype"] for side in ("reference", "subject")))
    return f"No divergence beyond what rounding in {dtypes} explains ({scope})."


def _is_spoilt_in_both(record: dict[str, Any]) -> bool:
    return bool((record["nan"] or record["inf"]) and (record["reference_nan"] or record["reference_inf"]))


def _describe(capture: dict[str, Any]) -> str:
    facts = [capture["dtype"], capture["quant"], counted(capture["ranks"], "rank"), capture["weights"] and "weights"]
    return f"{capture['path']} ({', '.join(filter(None, facts))})"


def _grid(records: list[dict[str, Any]]) -> Grid:
    def counts(record: dict[str, Any], kind: str) -> str:
        mine, theirs = record[kind], record[f"reference_{kind}"]
        return f"{mine} (reference {theirs})" if theirs else "" if mine is None else str(mine)

    return [
        {
            "module": record["module"],
            "verdict": "diverges" if record["diverges"] else "",
            "added": number(record["added"]),
            "inherited": number(record["inherited"]),
            "replayed": "yes" if record["replayed"] else "",
            "relative": number(record["relative"]),
            "absolute": number(record["absolute"]),
            "cosine": "" if record["cosine"] is None else f"{record['cosine']:.6f}",
            "NaN": counts(record, "nan"),
            "Inf": counts(record, "inf"),
        }
        for record in records
    ]
