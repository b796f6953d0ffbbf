"""From folders on disk to the rows that the user asked for."""

import os
from collections.abc import Collection

import pandas as pd

from harness.analysis.filtering import matches
from harness.analysis.pooling import POOL_COLUMNS, SPEED_COLUMNS
from harness.config import Cell
from harness.errors import BadInput
from harness.schema import SCHEMA
from harness.table import read_table
from harness.terminal import warn

TablePath = str | os.PathLike[str]
_ROW_IDENTITY = ["run_id", "cell_id", "round", "label", "started_at", "config"]


def load(
    *tables: TablePath, where: str | None = None, last: bool = False, without: Collection[str] = ()
) -> pd.DataFrame:
    """The rows of these tables, oldest first, with a `table` column that says where each came from.

    `where` is a condition such as "tpot_ms < 50". `last` keeps each table's latest run. `without` skips columns.
    """
    columns = [name for name in SCHEMA.names if name not in without]
    frames = []
    for table in tables or [Cell.output]:
        rows = read_table(os.fspath(table), columns).to_pandas().assign(table=os.fspath(table))
        frames.append(last_run(rows) if last else rows)
    # A row that is in two of the tables is still one measurement.
    rows = pd.concat(frames).drop_duplicates(_ROW_IDENTITY) if len(frames) > 1 else frames[0]
    return select(rows.sort_values("started_at", kind="stable", ignore_index=True), where)


def last_run(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["run_id"] == rows.sort_values("started_at", kind="stable")["run_id"].iloc[-1]]


def select(rows: pd.DataFrame, where: str | None) -> pd.DataFrame:
    if where is None:
        return rows
    kept = matches(rows, where)
    if not kept.any():
        raise BadInput(f"None of the {len(rows):,} rows meets --where {where!r}.")
    by_pool = kept.groupby([rows[column] for column in POOL_COLUMNS], dropna=False)
    if any(column in where for column in SPEED_COLUMNS) and (by_pool.nunique() > 1).any():
        warn("--where keeps only some rounds of a cell, chosen by their speed, so that cell's figures are biased.")
    return rows[kept].reset_index(drop=True)
