"""Printing results as a table, Markdown, CSV or JSON. In each, users' text stays text."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from harness.terminal import plain

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMERIC = re.compile(r"[-+]?(\d[\d,.]*(e[-+]\d+)?|inf|nan)( ?(±\d\S*|%|x|[kMG]?B))?")


@dataclass
class Listing:
    """Sentences under a title."""

    title: str
    items: Sequence[str]


Grid = list[dict[str, str]]  # lines that have the same keys, which are the headings
Block = str | Grid | Listing


def print_blocks(blocks: Iterable[Block], markdown: bool = False) -> None:
    """Print paragraphs, tables and lists for people to read and paste. Empty ones are left out."""
    escape = _markdown_text if markdown else one_line
    texts = []
    for block in blocks:
        if isinstance(block, str):
            texts.append(escape(block))
        elif isinstance(block, Listing):
            items = [("- " if markdown else "  ") + escape(item) for item in block.items]
            texts.append("\n".join([f"{block.title}:", *items]) if items else "")
        elif block:
            texts.append(_grid_text(without_empty_columns(block), escape, markdown))
    print("\n\n".join(filter(None, texts)))


def print_csv(records: Sequence[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, names))
    writer.writerows([_csv_cell(record.get(name)) for name in names] for record in records)


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), default=str))


def one_line(text: str) -> str:
    return plain(text).replace("\n", "\\n").replace("\t", "\\t")


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def number(value: float | None) -> str:
    """At least three significant digits, or nothing for an unknown."""
    if value is None:
        return ""
    if math.isfinite(value) and abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 1e-4 else f"{value:.2g}"


def byte_size(count: float | None) -> str:
    if count is None:
        return ""
    return f"{number(count / 1e9)} GB" if count >= 1e9 else f"{number(count / 1e6)} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def at_most(items: Sequence[str], limit: int) -> list[str]:
    return [*items[:limit], *([f"… and {len(items) - limit:,} more"] if len(items) > limit else [])]


def without_empty_columns(grid: Grid) -> Grid:
    names = [name for name in (grid[0] if grid else ()) if any(line[name] for line in grid)]
    return [{name: line[name] for name in names} for line in grid]


def numeric_columns(grid: Grid) -> set[str]:
    return {name for name in grid[0] if all(_NUMERIC.fullmatch(line[name]) for line in grid if line[name])}


def _grid_text(grid: Grid, escape: Callable[[str], str], markdown: bool) -> str:
    # rich's Table wraps to the terminal, which spoils pasting, and takes a millisecond a cell.
    columns, numeric = [], numeric_columns(grid)
    for name in grid[0]:
        cells = [escape(cell) for cell in (name, *(line[name] for line in grid))]
        lengths = [cell_len(cell) for cell in cells]
        width, to_right = max(3, *lengths), name in numeric
        gaps = [" " * (width - length) for length in lengths]
        padded = [gap + cell if to_right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]
        rule = "-" * (width - 1) + (":" if markdown and to_right else "-")
        columns.append([padded[0], rule, *padded[1:]])
    rows = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" if markdown else "  ".join(row).rstrip() for row in rows)


def _markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    return ("'" if _FORMULA.match(value) else "") + plain(value)  # a spreadsheet would run it as a formula


def _finite(value: Any) -> Any:
    """JSON has no spelling for infinity or NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
