"""Tables as one HTML page that needs no network."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from harness.analysis import summary
from harness.analysis.answer import answers, best_by_workload, grouped, is_work_setting, speed
from harness.analysis.charts import charts
from harness.analysis.formats import Grid, at_most, counted, numeric_columns, shorten, without_empty_columns
from harness.analysis.naming import Names, as_text, differences
from harness.analysis.pooling import Pool, listed, pool_rows
from harness.terminal import plain

_MOST_CELLS, _MOST_ITEMS, _MOST_PROMPTS, _MOST_OUTPUTS, _MOST_ANSWERS = 1000, 100, 4, 12, 12


def render_report(rows: pd.DataFrame) -> str:
    pools = pool_rows(rows)
    names = Names(pools)
    pools.sort(key=lambda pool: (not pool.ok, -speed(pool)))
    measured = [pool for pool in pools if pool.ok and speed(pool)]
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    templates.filters["without_empty_columns"] = without_empty_columns
    templates.filters["numeric_columns"] = numeric_columns
    template = templates.from_string(files("harness.analysis").joinpath("report.html").read_text(encoding="utf-8"))
    dates = dict.fromkeys(f"{time:%Y-%m-%d}" for time in (rows["started_at"].min(), rows["started_at"].max()))
    by_model, by_workload = answers(measured, names), best_by_workload(measured, names)
    return template.render(
        scope=f"{counted(len(rows), 'row')} from {counted(rows['run_id'].nunique(), 'run')}, {' to '.join(dates)}",
        shared=names.shared(),
        answers=by_model[:_MOST_ANSWERS],
        models_left_out=len(by_model[_MOST_ANSWERS:]),
        best_by_workload=by_workload[:_MOST_ITEMS],
        workloads_left_out=len(by_workload[_MOST_ITEMS:]),
        charts=charts(measured, names),
        cells=summary.summary_grid(pools[:_MOST_CELLS], names, ["cell_id"]),
        cells_left_out=max(len(pools) - _MOST_CELLS, 0),
        notes=summary.notes(pools, names),
        outputs=_outputs(pools, names),
        failures=at_most(summary.failures(pools, names), _MOST_ITEMS),
        warnings=at_most(summary.warnings(pools, names), _MOST_ITEMS),
        environment=_environment(measured or pools),
        plotly=get_plotlyjs,
    )


def _outputs(pools: Sequence[Pool], names: Names) -> list[dict[str, Any]]:
    """For a few prompts, each different text that followed, with the configs that wrote it."""
    by_prompt: dict[str, dict[str, list[Pool]]] = {}
    for same_work in grouped(pools, names, is_work_setting).values():
        for pool in same_work:
            pairs = zip(listed(pool.latest["prompts"])[:2], listed(pool.latest["outputs"]), strict=False)
            for prompt, output in dict.fromkeys(pairs):  # one prompt is repeated to fill a batch
                by_prompt.setdefault(prompt or "", {}).setdefault(output or "", []).append(pool)
    return [
        {
            "prompt": shorten(prompt[::-1], 600)[::-1],
            "left_out": max(len(texts) - _MOST_OUTPUTS, 0),
            "texts": [
                {
                    "text": shorten(text, 1500),
                    "writers": at_most([names.name(pool) for pool in writers], 3),
                    "fidelity": sorted({pool.fidelity for pool in writers}),
                }
                for text, writers in list(texts.items())[:_MOST_OUTPUTS]
            ],
        }
        for prompt, texts in list(by_prompt.items())[:_MOST_PROMPTS]
    ]


def _environment(pools: Sequence[Pool]) -> Grid:
    environments = list({pool.latest["environment"]: pool.environment for pool in pools}.values())
    varying = differences(environments)
    values = {key: [as_text(value)] for key, value in environments[0].items()} | varying
    return [
        {"key": key, "value": " | ".join(at_most(found, 8)), "varies": "yes" if key in varying else ""}
        for key, found in values.items()
        if any(found)
    ]
