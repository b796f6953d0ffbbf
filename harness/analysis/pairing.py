"""Deciding which pool is compared with which."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from harness.analysis.formats import at_most
from harness.analysis.naming import as_text, is_work_key
from harness.analysis.pooling import Pool, listed, pool_rows
from harness.config import DTYPE_ALIASES
from harness.errors import BadInput, suggest

_SHORT_FOR = {"backend": "backend.name", "model": "model.name", "quant": "backend.quant"} | {
    key: f"workload.{key}" for key in ("batch_size", "prompt_tokens", "new_tokens")
}
_ROW_KEYS = ("label", "revision", "run_id")


@dataclass
class Pairing:
    pools: list[Pool]
    keys: list[str] = field(default_factory=list)  # those that the baseline names
    pairs: list[tuple[Pool, Pool]] = field(default_factory=list)  # before, after
    newly_failing: list[Pool] = field(default_factory=list)
    missing: list[Pool] = field(default_factory=list)  # measured before, with nothing after
    passed_over: list[Pool] = field(default_factory=list)  # measured before, as was a closer match
    unpaired: list[tuple[Pool, str]] = field(default_factory=list)  # with nothing before, each with the reason


def pair_tables(before_rows: pd.DataFrame, after_rows: pd.DataFrame) -> Pairing:
    """Pair by cell."""
    before, after = pool_rows(before_rows), pool_rows(after_rows)
    pairing = Pairing([*before, *after])
    _pair(pairing, before, after, lambda pool: pool.latest["cell_id"], "row in BEFORE")
    return pairing


def pair_with_baseline(rows: pd.DataFrame, baseline: Sequence[str]) -> Pairing:
    """Pair each pool with the one that has the baseline's settings and agrees with it on all other keys."""
    wanted = dict(map(_parse_setting, baseline))
    pools = pool_rows(rows, apart_by=list(wanted))
    for key, text in wanted.items():
        _require_match(pools, key, text)
    is_baseline = {pool: all(_has(pool, key, text) for key, text in wanted.items()) for pool in pools}
    before, after = ([pool for pool in pools if is_baseline[pool] == side] for side in (True, False))
    if not before or not after:
        raise BadInput(f"{'Every' if before else 'No'} row has {' '.join(baseline)}, so there is nothing to compare.")
    ignored = (*wanted, *(implied for key in wanted for implied in _implied_by(key)))

    def is_remaining(key: str) -> bool:
        decides = is_work_key(key) or key == "python"
        return decides and not any(key == other or key.startswith(f"{other}.") for other in ignored)

    remaining = sorted(filter(is_remaining, {key for pool in pools for key in pool.config}))
    remaining += [] if "label" in wanted else ["label"]
    pairing = Pairing(pools, list(wanted))
    _pair(pairing, before, after, lambda pool: repr([pool.value(key) for key in remaining]), "baseline")
    if not any(key.startswith(("workload.", "model.")) for key in wanted):
        _part_different_prompts(pairing)
    if not pairing.pairs and not pairing.newly_failing:
        first, second = (next((pool for pool in side if pool.ok), side[0]) for side in (before, after))
        also = [f"{key}={as_text(first.value(key))}" for key in remaining if first.value(key) != second.value(key)]
        hint = f"To compare across that too, add --baseline {' --baseline '.join(at_most(also, 3))}." if also else ""
        raise BadInput(
            f"No measured row differs from a measured baseline in {' and '.join(wanted)} alone.\n{hint}".strip()
        )
    return pairing


def rounds_of(pool: Pool) -> set[tuple[str, int]]:
    return {(row["run_id"], row["round"]) for row in pool.rows}


def _pair(
    pairing: Pairing, before: list[Pool], after: list[Pool], key: Callable[[Pool], Hashable], partner_name: str
) -> None:
    groups: dict[Hashable, tuple[list[Pool], list[Pool]]] = defaultdict(lambda: ([], []))
    for side, pools in enumerate((before, after)):
        for pool in pools:
            groups[key(pool)][side].append(pool)
    for earlier, later in groups.values():
        measured = [pool for pool in earlier if pool.ok]
        used = set()
        for pool in later:
            if not measured:
                reason = f"its {partner_name} has no measurement" if earlier else f"it has no {partner_name}"
                pairing.unpaired.append((pool, reason if pool.ok else f"{pool.latest['status']}, and {reason}"))
                continue
            partner = _closest(pool, measured)
            used.add(partner)
            if pool.ok:
                pairing.pairs.append((partner, pool))
            elif not _is_mended(pool, later):
                pairing.newly_failing.append(pool)
        variants = {_variant(pool) for pool in later}
        shares_variants = not variants.isdisjoint(map(_variant, measured))
        for pool in (pool for pool in measured if pool not in used):
            if not later or (shares_variants and _variant(pool) not in variants):
                pairing.missing.append(pool)
            else:
                pairing.passed_over.append(pool)


def _is_mended(failed: Pool, pools: list[Pool]) -> bool:
    """Whether each round that failed has been measured since, as `resume=true` does after a crash."""
    alike = [pool for pool in pools if pool.ok and _variant(pool) == _variant(failed)]
    since = [row for pool in alike for row in pool.rows if row["revision"] == failed.latest["revision"]]
    return all(
        any(new["round"] == row["round"] and new["started_at"] > row["started_at"] for new in since)
        for row in failed.rows
    )


def _variant(pool: Pool) -> tuple[Any, Any]:
    return pool.latest["label"], pool.config.get("python")


def _closest(pool: Pool, candidates: list[Pool]) -> Pool:
    """Where a cell was measured under several labels, weights or environments: the most alike, then the latest."""
    if len(candidates) == 1:
        return candidates[0]
    rounds = rounds_of(pool)

    def likeness(other: Pool) -> tuple:
        return (
            *(mine == theirs for mine, theirs in zip(_variant(pool), _variant(other), strict=True)),
            pool.latest["revision"] == other.latest["revision"],
            not rounds.isdisjoint(rounds_of(other)),
            sum(other.environment.get(key) == value for key, value in pool.environment.items()),
        )

    return max(sorted(candidates, key=lambda other: other.latest["started_at"], reverse=True), key=likeness)


def _part_different_prompts(pairing: Pairing) -> None:
    """A config names its prompt file but not the content, which may have changed between runs."""
    for pair in [pair for pair in pairing.pairs if pair[1].config.get("workload.file")]:
        if listed(pair[0].latest["prompts"]) != listed(pair[1].latest["prompts"]):
            pairing.pairs.remove(pair)
            pairing.unpaired.append((pair[1], "its baseline ran other prompts from a file of the same name"))


def _parse_setting(setting: str) -> tuple[str, str]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise BadInput(f"The baseline {setting!r} is not a setting.\nWrite it as key=value, such as backend=hf.")
    return _SHORT_FOR.get(key, key), DTYPE_ALIASES.get(text, text) if key == "dtype" else text


def _implied_by(key: str) -> Iterable[str]:
    """Keys that change with this one, and so cannot be asked to agree."""
    group, _, option = key.partition(".")
    if option == "name":
        return [group]
    return ["backend.name"] if group == "backend" else []


def _has(pool: Pool, key: str, text: str) -> bool:
    value = pool.latest[key] if key in _ROW_KEYS else pool.config.get(key)
    if value is None:
        resolved = as_text(pool.latest["threads"]) if key == "threads" else ""
        return text.lower() in ("", "null", "none", resolved)
    if isinstance(value, str):
        return value == text or (key == "revision" and bool(text) and value.startswith(text))
    spelt = as_text(value).replace(" ", "").replace('"', "")
    return text.replace(" ", "").lower() in (spelt.lower(), spelt.removesuffix(".0"))


def _require_match(pools: list[Pool], key: str, text: str) -> None:
    known = {*_ROW_KEYS, *(name for pool in pools for name in pool.config)}
    if key not in known:
        raise BadInput(f"The baseline's key {key} is not a config key.\n{suggest(key, {*known, *_SHORT_FOR})}")
    if not any(_has(pool, key, text) for pool in pools):
        present = sorted({as_text(pool.value(key)) or "null" for pool in pools})
        raise BadInput(f"No row has {key}={text}.\nThe table has: {', '.join(at_most(present, 12))}.")
