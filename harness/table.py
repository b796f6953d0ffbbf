"""A table on disk: a folder of parquet files that `pd.read_parquet` reads whole at any moment."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.errors import Aborted, BadInput
from harness.schema import SCHEMA, SCHEMA_VERSION
from harness.terminal import warn

# Each row rewrites its file, so these bound the cost of a row.
ROWS_PER_FILE = 200
BYTES_PER_FILE = 2**24

_MARKS = {"schema_version", "run_id", "cell_id"}


class TableWriter:
    """Adds one run's rows. Runs never share a file, so several can write to one table at once."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self.folder = folder
        self.run_id = run_id
        self._rows = SCHEMA.empty_table()
        self._file_number = 0
        self.failed = False

    def append(self, row: dict[str, Any]) -> None:
        if unknown := row.keys() - SCHEMA.names:
            raise KeyError(f"not columns: {sorted(unknown)}")
        if len(self._rows) >= ROWS_PER_FILE or self._rows.nbytes >= BYTES_PER_FILE:
            self._rows, self._file_number = SCHEMA.empty_table(), self._file_number + 1
        new = pa.Table.from_pylist([{**row, "schema_version": SCHEMA_VERSION}], SCHEMA)
        rows = pa.concat_tables([self._rows, new]).combine_chunks()
        # pandas takes its columns from the first file, so newer schemas must sort first.
        path = self.folder / f"rows-{1000 - SCHEMA_VERSION}-{self.run_id}-{self._file_number:04}.parquet"
        draft = path.with_name(f".{path.name}")  # readers skip dotted names
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                pq.write_table(rows, file, compression="zstd")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            self.failed = True
            with suppress(OSError):
                draft.unlink()
            raise Aborted(
                f"Rank 0 could not add a row to {self.folder}: {error.strerror or error}.\n"
                "Earlier rows are whole. Make room, then run again with resume=true."
            ) from error
        self._rows = rows


def table_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    return sorted(file for file in path.glob("*.parquet") if not file.name.startswith((".", "_")))


def read_table(path: str | Path, columns: list[str] | None = None, where: pc.Expression | None = None) -> pa.Table:
    """A table's rows in today's schema. `where` may use only the columns that are asked for."""
    path = Path(path).expanduser()
    if not path.exists():
        raise BadInput(f"There is no table at {path}.\nName the folder that a run printed, such as results/runs.")
    wanted = pa.schema([SCHEMA.field(name) for name in columns or SCHEMA.names])
    parts = []
    for file in table_files(path):
        try:
            rows = _read_file(file, wanted)
        except (pa.ArrowException, OSError) as error:
            warn(f"{file} is damaged, so its rows are left out: {str(error).splitlines()[0]}")
        else:
            parts.append(rows if where is None else rows.filter(where))
    if not parts:
        raise BadInput(f"The table {path} has no rows that can be read.\nAdd some with: harness output={path}")
    return pa.concat_tables(parts)


def _read_file(path: Path, wanted: pa.Schema) -> pa.Table:
    with pq.ParquetFile(path) as file:
        stored = set(file.schema_arrow.names)
        if not stored >= _MARKS:
            raise BadInput(f"{path} is a parquet file, but not one that harness wrote.\nKeep it outside the table.")
        rows = file.read(sorted(stored & {"schema_version", *wanted.names}), use_threads=False)
    version = pc.max(rows["schema_version"]).as_py() or 0
    if version > SCHEMA_VERSION:
        raise BadInput(f"{path} has schema {version}, and this harness reads up to {SCHEMA_VERSION}.\nUpgrade harness.")
    filled = [rows[name] if name in stored else pa.nulls(len(rows)) for name in wanted.names]
    return pa.table(filled, names=wanted.names).cast(wanted)
