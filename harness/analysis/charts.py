"""The report's charts, as Plotly figures in their plain JSON form."""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.analysis import quality
from harness.analysis.answer import grouped, is_work_setting, speed
from harness.analysis.formats import shorten
from harness.analysis.naming import Names, as_text, differences, phrase
from harness.analysis.pooling import Pool
from harness.terminal import plain

MOST_BARS, MOST_LINES, MOST_VIEWS = 20, 10, 30
LABEL_WIDTH = 80
KL_FLOOR = 1e-7  # a logarithmic axis has no zero
# What changes in an environment with the number of ranks, and so cannot tell one line from another.
_FOLLOWS_RANKS = (
    *("threads", "binding", "hosts", "unlike_hosts", "local_ranks", "usable_cores", "backend."),
    *("variables.OMP_NUM_THREADS", "variables.NCCL_SOCKET_IFNAME"),
)
COLOURS = {
    quality.FAITHFUL: "#1b7f5c",
    quality.DEGRADED: "#e08a1e",
    quality.BROKEN: "#c0392b",
    quality.NOT_SCORED: "#7c8ba1",
}

Figure = dict[str, Any]
Naming = Callable[[Pool], str]


@dataclass
class Chart:
    """One figure for each view, such as each workload. The reader picks the view."""

    title: str
    caption: str
    views: list[tuple[str, Figure]]


def charts(measured: Sequence[Pool], names: Names) -> list[Chart]:
    """Those that have something to show."""
    works = list(grouped(measured, names, is_work_setting).items())
    rivals = [(work, pools) for work, pools in works if len(pools) > 1][:MOST_VIEWS]

    def views(draw: Callable[[list[Pool], Naming], Figure | None], overall: bool = True) -> list[tuple[str, Figure]]:
        figures = [(work, draw(pools, _naming(names, is_work_setting))) for work, pools in rivals]
        if overall and (len(works) > 1 or not rivals):
            figures.insert(0, ("All workloads", draw(sorted(measured, key=speed, reverse=True), names.name)))
        return [(name, figure) for name, figure in figures if figure]

    fastest = f" The {MOST_BARS} fastest of each view are drawn." if len(measured) > MOST_BARS else ""
    found = [
        Chart(
            "Throughput",
            f"Median ± standard deviation, between rounds where there are several.{fastest}",
            views(_throughput),
        ),
        Chart(
            "Speed against fidelity",
            "Up and to the left is better. The line is the Pareto front: nothing beats its points on both. "
            f"The dotted line is the limit of faithful output. A kl under {KL_FLOOR:g} is drawn at {KL_FLOOR:g}.",
            views(_pareto, overall=False),
        ),
        Chart(
            "Latency against throughput",
            f"Each point is labelled with its batch size. The {MOST_LINES} fastest configs are drawn.",
            _scaling(measured, names, ("batch_size",), "latency_s", "latency (s)"),
        ),
        Chart(
            "Rank scaling",
            f"Replicas generate a batch each; tensor-parallel ranks share one. The {MOST_LINES} fastest are drawn.",
            _scaling(measured, names, ("ranks", "parallel", "threads"), "ranks", "ranks"),
        ),
        Chart(
            "Gaps between tokens", f"Quartiles, with whiskers at the 1st and 99th percentile.{fastest}", views(_gaps)
        ),
        Chart("Memory", f"Of the largest rank.{fastest}", views(_memory)),
    ]
    for chart in found:
        if len(chart.views) >= MOST_VIEWS:
            chart.caption += f" The menu holds at most {MOST_VIEWS} workloads: reach others with --where."
    return [chart for chart in found if chart.views]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (kl, speed) points that no other matches on one and beats on the other."""
    front: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front


def _throughput(pools: list[Pool], name: Naming) -> Figure | None:
    pools = pools[:MOST_BARS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": word,
            "x": [speed(pool) for pool in some],
            "y": [pools.index(pool) for pool in some],
            "width": 0.8,  # otherwise each colour's bars fill the space between them
            "error_x": {"array": [speed(p) * (p.spread("tokens_per_s") or 0) for p in some], "thickness": 1.2},
            "marker": {"color": COLOURS[word]},
            "hoverinfo": "x+name",
        }
        for word, some in _by_fidelity(pools).items()
    ]
    return _sideways(traces, pools, name, "tokens/s", barmode="overlay") if len(pools) > 1 else None


def _pareto(pools: list[Pool], name: Naming) -> Figure | None:
    points = {
        pool: (max(pool.value("kl"), KL_FLOOR), speed(pool))
        for pool in pools
        if pool.value("kl") is not None and math.isfinite(pool.value("kl"))
    }
    if len(points) < 2:
        return None
    front = pareto_front(list(points.values()))
    line = {"shape": "hv", "color": "#444", "width": 1}
    traces = [{"name": "Pareto front", "mode": "lines", "line": line, "hoverinfo": "skip", **_xy(front)}]
    traces += [
        {
            "name": word,
            "mode": "markers+text",
            **_xy([points[pool] for pool in some]),
            "hovertext": [_text(name(pool)) for pool in some],
            "text": [_text(shorten(name(p), 50)) if len(points) <= 6 or points[p] in front else "" for p in some],
            "textposition": ["top right" if points[pool][0] == front[0][0] else "top left" for pool in some],
            "cliponaxis": False,
            "marker": {"color": COLOURS[word], "size": 11},
        }
        for word, some in _by_fidelity(list(points)).items()
    ]
    limit = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "color": "#999", "width": 1}}
    figure = _figure(traces, "kl (nats)", "tokens/s", shapes=[limit | dict.fromkeys(("x0", "x1"), quality.FAITHFUL_KL)])
    figure["layout"]["xaxis"] |= {"type": "log", "exponentformat": "power", "rangemode": "normal", "dtick": 1}
    return figure


def _scaling(
    measured: Sequence[Pool], names: Names, along: tuple[str, ...], column: str, title: str
) -> list[tuple[str, Figure]]:
    """Throughput against a column, with a line for each config that was measured at several values of a setting."""
    name = _naming(names, lambda key: key in (*along, "environment", "cell_id") or is_work_setting(key))
    views: list[tuple[str, Figure]] = []
    for work, pools in grouped(measured, names, lambda key: is_work_setting(key) and key not in along).items():
        lines: dict[tuple, dict[int, Pool]] = defaultdict(dict)
        for pool in sorted(pools, key=lambda pool: pool.latest["started_at"]):
            lines[name(pool), *sorted(_conditions(pool).items())][pool.value(along[0]) or 0] = pool
        several = [[line[at] for at in sorted(line)] for line in lines.values() if len(line) > 1]
        several.sort(key=lambda line: -max(map(speed, line)))
        drawn = several[:MOST_LINES]
        traces = [
            _scaling_line(line, _line_name(line[0], [other[0] for other in drawn], name), column) for line in drawn
        ]
        if traces and len(views) < MOST_VIEWS:
            figure = _figure(traces, title, "tokens/s", legend={"orientation": "v"})
            if column == "ranks":
                figure["layout"]["xaxis"] |= {
                    "tickvals": sorted({x for t in traces for x in t["x"]}),
                    "rangemode": "normal",
                }
            views.append((work, figure))
    return views


def _conditions(pool: Pool) -> dict[str, str]:
    """What the points of one line must share, besides their name."""
    steady = {key: value for key, value in pool.environment.items() if not key.startswith(_FOLLOWS_RANKS)}
    known = {"threads": pool.config.get("threads") or "auto", **steady}
    return {key: as_text(value) for key, value in known.items() if value is not None}


def _line_name(pool: Pool, all_lines: list[Pool], name: Naming) -> str:
    keys = differences([_conditions(other) for other in all_lines if name(other) == name(pool)])
    return f"{name(pool)} {phrase({key: _conditions(pool).get(key, 'none') for key in keys})}".strip()


def _scaling_line(line: list[Pool], name: str, column: str) -> Figure:
    remarks = [line[-1].value("parallel")] if column == "ranks" else []
    remarks += sorted({pool.fidelity for pool in line} & {quality.DEGRADED, quality.BROKEN})
    return {
        "name": _text(name + "".join(f" ({remark})" for remark in remarks)),
        "mode": "lines+markers" if column == "ranks" else "lines+markers+text",
        **_xy([(pool.value(column), speed(pool)) for pool in line]),
        "text": [pool.value("batch_size") for pool in line],
        "textposition": "top center",
        "cliponaxis": False,
    }


def _gaps(pools: list[Pool], name: Naming) -> Figure | None:
    pools = [pool for pool in pools if any(len(gaps) for gaps in pool.values("token_gaps_ms"))][:MOST_BARS]
    if not pools:
        return None
    parts = {"lowerfence": 1, "q1": 25, "median": 50, "q3": 75, "upperfence": 99}
    quantiles = np.array([np.percentile(np.concatenate(p.values("token_gaps_ms")), [*parts.values()]) for p in pools])
    trace = {"type": "box", "orientation": "h", "y": list(range(len(pools))), "marker": {"color": "#33608f"}}
    return _sideways([trace | dict(zip(parts, quantiles.T.tolist(), strict=True))], pools, name, "ms", showlegend=False)


def _memory(pools: list[Pool], name: Naming) -> Figure | None:
    pools = [pool for pool in pools if pool.value("peak_memory_bytes") or pool.value("weight_bytes")][:MOST_BARS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": title,
            "x": [None if pool.value(column) is None else pool.value(column) / 1e9 for pool in pools],
            "marker": {"color": colour},
            "hoverinfo": "x+name",
        }
        for column, title, colour in (("weight_bytes", "weights", "#33608f"), ("peak_memory_bytes", "peak", "#a9c3de"))
    ]
    return _sideways(traces, pools, name, "GB") if len(pools) > 1 else None


def _naming(names: Names, leave_out: Callable[[str], bool]) -> Naming:
    def name(pool: Pool) -> str:
        cells = {key: text for key, text in names.cells(pool).items() if not leave_out(key)}
        return phrase(cells) or f"backend={pool.latest['backend']}"

    return name


def _by_fidelity(pools: list[Pool]) -> dict[str, list[Pool]]:
    return {word: some for word in COLOURS if (some := [pool for pool in pools if pool.fidelity == word])}


def _text(text: str) -> str:
    """Wrapped, not cut, since two names may differ only at their ends. Plotly reads tags, links among them."""
    lines = textwrap.wrap(plain(text), LABEL_WIDTH, break_on_hyphens=False)
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def _xy(points: Sequence[tuple[float, float]]) -> dict[str, Any]:
    return {"x": [x for x, _ in points], "y": [y for _, y in points]}


def _sideways(traces: list[Figure], pools: list[Pool], name: Naming, title: str, **layout: Any) -> Figure:
    labels = [_text(name(pool)) + " " for pool in pools]
    bar_height = 28 + 12 * max(label.count("<br>") for label in labels)
    figure = _figure(traces, title, "", height=130 + bar_height * len(pools), **layout)
    ticks = {"tickvals": list(range(len(pools))), "ticktext": labels}
    figure["layout"]["yaxis"] |= {**ticks, "range": [len(pools) - 0.5, -0.5], "showgrid": False, "zeroline": False}
    return figure


def _figure(traces: Sequence[Figure], x_title: str, y_title: str, **layout: Any) -> Figure:
    axis = {"automargin": True, "rangemode": "tozero", "gridcolor": "#e8ebef", "zerolinecolor": "#c9cfd6"}
    return {
        "data": traces,
        "layout": {
            "height": 400,
            "margin": {"l": 60, "r": 60, "t": 30, "b": 45},
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
            "xaxis": {"title": {"text": x_title}, **axis},
            "yaxis": {"title": {"text": y_title}, **axis},
            **layout,
        },
    }
