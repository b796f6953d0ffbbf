from types import SimpleNamespace

import pytest

from harness.cli.main import main
from tests.analysis.tables import write_table


@pytest.fixture
def table(tmp_path):
    """`table(rows, name)` is the path of a table that holds these rows."""
    return lambda rows, name="table": write_table(tmp_path / name, rows)


@pytest.fixture
def command(capsys):
    """`command(*words)` runs the command in this process."""

    def run(*words):
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, out=printed.out, err=printed.err)

    return run
