"""Printing a benchmark's figures beside their targets. A benchmark exits with 1 if it misses one."""

import subprocess
import sys
import time

HARNESS = [sys.executable, "-m", "harness"]


class Targets:
    def __init__(self):
        self.missed = False

    def at_most(self, name, value, limit, unit=""):
        self._report(name, value, unit, f"at most {limit:g}", value <= limit)

    def at_least(self, name, value, limit, unit=""):
        self._report(name, value, unit, f"at least {limit:g}", value >= limit)

    def exit(self):
        sys.exit(int(self.missed))

    def _report(self, name, value, unit, target, met):
        print(f"{name}: {value:.4g}{unit} (target: {target}{unit}){'' if met else ' MISSED'}", flush=True)
        self.missed |= not met


def wall_s(*command, expected_code=0, **options):
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode != expected_code:
        sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - start
