import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness
from harness import table
from harness.cli.main import main
from harness.errors import BadInput
from harness.schema import SCHEMA
from harness.table import TableWriter, read_table
from tests.conftest import ROOT


def fill(folder, run_id, count):
    writer = TableWriter(folder, run_id)
    for number in range(count):
        writer.append({"run_id": run_id, "cell_id": "c", "round": number})


def test_files_roll_over_and_pandas_reads_them_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "ROWS_PER_FILE", 3)
    fill(tmp_path, "a", 7)
    fill(tmp_path, "b", 1)
    (tmp_path / "_logs").mkdir()
    (tmp_path / "_logs" / "one.log").write_text("noise")
    rows = pd.read_parquet(tmp_path)
    assert len(list(tmp_path.glob("*.parquet"))) == 4
    assert list(rows["round"]) == [*range(7), 0]
    assert list(rows.columns) == SCHEMA.names and rows["kl"].isna().all()


def test_a_newer_schema_sorts_first_and_is_refused(tmp_path, monkeypatch):
    fill(tmp_path, "a", 1)
    with monkeypatch.context() as patch:
        patch.setattr(table, "SCHEMA_VERSION", 2)
        fill(tmp_path, "b", 1)
    assert list(pd.read_parquet(tmp_path)["schema_version"]) == [2, 1]
    with pytest.raises(BadInput, match="schema 2"):
        read_table(tmp_path)


def test_a_damaged_file_is_named_and_the_rest_is_read(tmp_path, capsys):
    fill(tmp_path, "a", 2)
    fill(tmp_path, "b", 1)
    damaged = next(tmp_path.glob("*-a-*"))
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert read_table(tmp_path)["run_id"].to_pylist() == ["b"]
    assert damaged.name in capsys.readouterr().err


def test_missing_empty_and_foreign_tables_say_which_they_are(tmp_path):
    with pytest.raises(BadInput, match="no table"):
        read_table(tmp_path / "absent")
    with pytest.raises(BadInput, match="no rows"):
        read_table(tmp_path)
    pq.write_table(pa.table({"price": [1]}), tmp_path / "sales.parquet")
    with pytest.raises(BadInput, match="not one that harness wrote"):
        read_table(tmp_path)


def test_a_table_of_the_first_release_opens_whole(capsys):
    stored = ROOT / "tests" / "fixtures" / "v1" / "table"
    raw, rows = pd.read_parquet(stored), harness.load(stored)
    assert len(rows) == 8 and set(rows["backend"]) == {"hf", "deepspeed", "bigdl", "ipex"}
    pd.testing.assert_frame_equal(rows[raw.columns], raw)
    assert main(["show", str(stored)]) == 0 and "degraded" in capsys.readouterr().out
