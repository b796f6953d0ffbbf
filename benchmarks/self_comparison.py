"""How often compare calls a config faster or slower than itself, and how often it finds a planted 10% slowdown.

Every row is a real measurement in a fresh worker, of a tiny model with random weights.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from targets import HARNESS, Targets, wall_s

import harness

SHAPE = {"num_hidden_layers": 2, "hidden_size": 288, "intermediate_size": 512, "vocab_size": 1024}
WORK = ["model.weights=random", *(f"+model.config.{key}={value}" for key, value in SHAPE.items())]
WORK += ["device=cpu", "dtype=float32", "threads=1", "workload.new_tokens=8", "measure.warmup=1", "resume=true"]
SELF_TRIALS, SELF_ROUNDS, PLANTED_TRIALS = 60, 5, 20
TRIALS_PER_SWEEP = 5  # a sweep pays for its imports once


def measure_self(first, table):
    labels = ",".join(f"{side}{trial}" for trial in range(first, first + TRIALS_PER_SWEEP) for side in "ab")
    wall_s(*HARNESS, "-m", *WORK, f"label={labels}", f"measure.rounds={SELF_ROUNDS}", f"output={table / 'self'}")


def measure_planted(first, table, rounds):
    labels = ",".join(f"p{trial}" for trial in range(first, first + TRIALS_PER_SWEEP))
    sweep = ["backend=hf,slowed", f"label={labels}", f"measure.rounds={rounds}", f"output={table / 'planted'}"]
    wall_s(*HARNESS, "--config-dir", Path(__file__).parent / "slowed", "-m", *WORK, *sweep)


def verdict(table, baseline, where):
    """Of one comparison alone, so that no adjustment for the others widens its interval."""
    (found,) = harness.compare(table, baseline=baseline, where=where).verdict
    return found


def judge(table, rounds):
    targets = Targets()
    alike = Counter(verdict(table / "self", f"label=a{n}", f"label in ['a{n}', 'b{n}']") for n in range(SELF_TRIALS))
    targets.at_most(f"faster or slower than itself, of {dict(alike)}", alike["faster"] + alike["slower"], 6)
    for count in sorted({*range(SELF_ROUNDS, rounds, 5), rounds}):
        conditions = [f"label == 'p{trial}' and round <= {count}" for trial in range(PLANTED_TRIALS)]
        found = Counter(verdict(table / "planted", "backend=hf", condition) for condition in conditions)
        print(f"a planted 10% slowdown at {count} rounds: {dict(found)}")
    targets.at_least(f"found at {rounds} rounds", 100 * found["slower"] / PLANTED_TRIALS, 90, "%")
    targets.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="for the planted slowdown")
    parser.add_argument("--table", type=Path, help="keep the rows here, and go on from those that it holds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table = arguments.table or Path(scratch)
        for first in range(0, SELF_TRIALS, TRIALS_PER_SWEEP):
            measure_self(first, table)
        for first in range(0, PLANTED_TRIALS, TRIALS_PER_SWEEP):
            measure_planted(first, table, arguments.rounds)
        judge(table, arguments.rounds)
