"""How soon the command answers, and what scoring adds to the default run."""

import argparse
import statistics
import tempfile

from targets import HARNESS, Targets, wall_s

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = range(parser.parse_args().turns)
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:

        def median_s(*words, **options):
            return statistics.median(wall_s(*HARNESS, *words, cwd=folder, **options) for _ in turns)

        targets.at_most("--help", median_s("--help"), 0.5, " s")
        targets.at_most("a misspelt key", median_s("workload.new_token=4", expected_code=2), 2, " s")
        hundred = ("-m", "dtype=fp32,bf16", "workload.batch_size=range(1,11)", "workload.prompt_tokens=range(16,96,16)")
        targets.at_most("a dry run of 100 cells", median_s(*hundred, "dry_run=true"), 10, " s")

        wall_s(*HARNESS, "measure.warmup=0", "measure.repeats=1", "workload.new_tokens=1", cwd=folder)  # the reference
        pairs = [[wall_s(*HARNESS, f"fidelity.enabled={on}", cwd=folder) for on in ("false", "true")] for _ in turns]
        print("default run, unscored and scored:", [[round(seconds, 1) for seconds in pair] for pair in pairs])
        targets.at_most("scoring adds", 100 * statistics.median(on / off - 1 for off, on in pairs), 60, "%")
    targets.exit()
