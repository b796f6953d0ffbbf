"""show, compare and report on made-up tables of 10,000 rows."""

import random
import sys
import tempfile
from pathlib import Path

from footprint import footprint
from targets import HARNESS, Targets

sys.path.append(str(Path(__file__).parents[1]))
from tests.analysis.tables import sweep, write_table

if __name__ == "__main__":
    targets = Targets()
    for cells, rounds in ((2000, 5), (10_000, 1)):
        with tempfile.TemporaryDirectory() as scratch:
            rows = sweep(cells, rounds, random.Random(0))
            table = write_table(Path(scratch, "before"), rows)
            later = write_table(Path(scratch, "after"), [row | {"run_id": "later"} for row in rows])
            commands = {
                "show": (5, ["show", table]),
                "compare with a baseline": (5, ["compare", table, "--baseline", "backend=hf"]),
                "compare two such tables": (5, ["compare", table, later]),
                "report": (15, ["report", table, "-o", Path(scratch, "report.html")]),
            }
            for name, (limit, words) in commands.items():
                used = footprint(*HARNESS, *words)
                targets.at_most(f"{cells} cells × {rounds} rounds, {name}", used.seconds, limit, " s")
                targets.at_most("    peak memory", used.peak_mb, 1000, " MB")
    targets.exit()
