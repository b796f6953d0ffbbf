"""The report's first lines: the fastest config whose output is still faithful."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from harness.analysis import intervals
from harness.analysis.comparison import Pair
from harness.analysis.formats import Grid, number
from harness.analysis.naming import Names, phrase
from harness.analysis.pooling import Pool
from harness.analysis.quality import FAITHFUL, NOT_SCORED

_WORKLOAD = ("batch_size", "prompt_tokens", "new_tokens")


@dataclass
class Answer:
    claim: str
    config: str
    figures: str
    remarks: list[str]
    is_faithful: bool


def speed(pool: Pool) -> float:
    return pool.value("tokens_per_s") or 0.0


def is_model_setting(key: str) -> bool:
    return key in ("model", "weights") or key.startswith("model.")


def is_work_setting(key: str) -> bool:
    """Whether it says what is generated, as opposed to how."""
    return is_model_setting(key) or key in _WORKLOAD or key.startswith("workload.")


def grouped(pools: Iterable[Pool], names: Names, by: Callable[[str], bool]) -> dict[str, list[Pool]]:
    """Pools, fastest first, under the name of the chosen settings. The group with the fastest comes first."""
    groups = defaultdict(list)
    for pool in sorted(pools, key=speed, reverse=True):
        groups[phrase({key: text for key, text in names.cells(pool).items() if by(key)}, width=400)].append(pool)
    return groups


def answers(measured: Sequence[Pool], names: Names) -> list[Answer]:
    """One for each model, since a smaller model is not a faster way of running a larger one."""
    return [_answer(pools, names) for pools in grouped(measured, names, is_model_setting).values()]


def best_by_workload(measured: Sequence[Pool], names: Names) -> Grid:
    groups = grouped(measured, names, is_work_setting)
    if len(groups) < 2 or all(len(pools) == 1 for pools in groups.values()):
        return []
    winners = {work: _best(pools) for work, pools in groups.items()}
    return [
        {
            "workload": work,
            "config": phrase({key: text for key, text in names.cells(pool).items() if not is_work_setting(key)}),
            "tokens/s": number(speed(pool)),
            "TTFT ms": number(pool.value("ttft_ms")),
            "TPOT ms": number(pool.value("tpot_ms")),
            "fidelity": pool.fidelity,
        }
        for work, pool in sorted(winners.items(), key=lambda item: _work_order(item[1], names))
    ]


def _work_order(pool: Pool, names: Names) -> list[tuple[float, str]]:
    return [place for key, place in zip(names.varying, names.order(pool), strict=True) if is_work_setting(key)]


def _best(fastest_first: list[Pool]) -> Pool:
    return next((pool for pool in fastest_first if pool.fidelity == FAITHFUL), fastest_first[0])


def _answer(pools: list[Pool], names: Names) -> Answer:
    best = _best(pools)
    if best.fidelity == FAITHFUL:
        claim = "Fastest with faithful output"
    elif all(pool.fidelity == NOT_SCORED for pool in pools):
        claim = "Fastest, but no output was scored"
    else:
        claim = f"No config is known to be faithful. The fastest is {best.fidelity}"
    figures = [f"{number(speed(best))} tokens/s"] + [
        text.format(number(best.value(column)))
        for column, text in (("ttft_ms", "first token in {} ms"), ("tpot_ms", "then {} ms a token"), ("kl", "kl {}"))
        if best.value(column) is not None
    ]
    remarks = [f"Warning: {warning}" for warning in best.warnings]
    rivals = next(group for group in grouped(pools, names, is_work_setting).values() if best in group)
    if runner_up := next((pool for pool in rivals if pool is not best and pool.fidelity == best.fidelity), None):
        remarks.append(_lead(best, runner_up, names, rivals))
    if rivals[0] is not best:
        ratio, word = speed(rivals[0]) / speed(best), rivals[0].fidelity
        remarks.append(f"{names.name(rivals[0])} is {ratio:.2f}x as fast, but its output is {word}.")
    return Answer(claim, names.name(best), ", ".join(figures), remarks, best.fidelity == FAITHFUL)


def _lead(best: Pool, runner_up: Pool, names: Names, rivals: list[Pool]) -> str:
    pair = Pair(runner_up, best, "tokens_per_s")
    interval = pair.estimate.interval(len(rivals) - 1) if pair.estimate else None
    # The estimate, as in `compare`. Medians also count rounds that the two did not share, so theirs may lie outside.
    ratio = math.exp(pair.estimate.difference) if pair.estimate and interval else speed(best) / speed(runner_up)
    kind = "" if rivals.index(runner_up) == rivals.index(best) + 1 else f" that is {best.fidelity}"
    lead = f"It is {ratio:.2f}x as fast as the next{kind}, {names.name(runner_up)}"
    if interval is None:
        return f"{lead}. One round cannot show that the lead is real: measure with measure.rounds=5."
    if interval[1] < 1:
        return f"{lead}: it has the higher median, but lost the rounds that compare the two. Try --last."
    if interval[0] <= 1:
        return f"{lead}, but these rounds cannot tell that from noise."
    runs = "" if pair.interleaved else ", from separate runs"
    return f"{lead} ({intervals.CONFIDENCE:.0%} interval {interval[0]:.2f} to {interval[1]:.2f}{runs})."
