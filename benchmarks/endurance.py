"""Sweeps of tiny cells under random kills: of the whole command, with resume, and of its workers."""

import argparse
import os
import random
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
from targets import HARNESS, Targets

TINY = ["model.weights=random", "device=cpu", "threads=1", "workload.new_tokens=4", "measure.repeats=2"]
TINY += [
    f"+model.config.{pair}"
    for pair in ("hidden_size=72", "intermediate_size=64", "num_hidden_layers=1", "vocab_size=256")
]
TAG = secrets.token_hex(8)


def start(folder, *overrides):
    environment = os.environ | {"ENDURANCE": TAG, "TMPDIR": str(folder / "tmp")}
    (folder / "tmp").mkdir(exist_ok=True)
    command = [*HARNESS, "-m", *TINY, f"output={folder / 'table'}", *overrides]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment, start_new_session=True, **quiet)


def rows(folder):
    return pd.read_parquet(folder / "table") if any(folder.glob("table/rows*")) else pd.DataFrame(columns=["status"])


def leftovers(folder):
    """Processes and scratch folders that remain 10 s after a run."""
    deadline = time.monotonic() + 10
    while True:
        ours = [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get("ENDURANCE") == TAG]
        found = len(ours) + len(list(folder.glob("tmp/harness-*")))
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def kill_and_resume(folder, targets, chance, kills=20):
    sweep, cells = ("seed=range(0,20)", "workload.batch_size=1,2,3", "measure.rounds=2", "resume=true"), 120
    counts, left = [0], 0
    for _ in range(kills):
        run, logs = start(folder, *sweep), len(list(folder.glob("table/_logs/*")))
        if chance.random() < 0.15:
            time.sleep(chance.uniform(0, 6))  # while it is starting
        else:
            while len(list(folder.glob("table/_logs/*"))) == logs and run.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.6))
        assert run.poll() is None, "the sweep ended before it could be killed"
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        counts.append(len(rows(folder)))  # which raises if the table cannot be read
        left += leftovers(folder)
    assert start(folder, *sweep).wait() == 0 and counts == sorted(counts)
    final = rows(folder)
    print(f"rows after each of {kills} kills: {counts[1:]}, then {len(final)}")
    once = final.groupby(["cell_id", "round"]).size().eq(1).sum()
    targets.at_least("rows stored exactly once", once, cells)
    targets.at_most("rows too many, or failed", len(final) - cells + (final["status"] != "ok").sum(), 0)
    targets.at_most("leftovers", left, 0)


def soak(folder, targets, chance, cells=200):
    run, memory, kills = start(folder, f"seed=range(0,{cells})"), {}, 0
    lead = psutil.Process(run.pid)
    while run.poll() is None:
        time.sleep(chance.uniform(0, 1))
        with suppress(psutil.Error, IndexError):
            if started := len(list(folder.glob("table/_logs/*"))):
                memory[started] = (lead.memory_info().rss, lead.num_fds())
                if chance.random() < 0.5:
                    lead.children()[0].children()[0].kill()
                    kills += 1
    final = rows(folder)
    failed = int((final["status"] == "failed").sum())
    print(f"{kills} workers killed; {failed} failed rows, {len(final) - failed} ok")
    early, late = (memory[min(memory, key=lambda started: abs(started - near))] for near in (40, cells - 10))
    targets.at_least("cells with exactly one row", final.groupby("cell_id").size().eq(1).sum(), cells)
    targets.at_most("failed rows beyond the kills", failed - kills, 0)
    targets.at_most("supervisor's growth from cell 40 to 190", (late[0] - early[0]) / 1e6, 20, " MB")
    targets.at_most("its growth in open files", late[1] - early[1], 2)
    targets.at_most("leftovers", leftovers(folder), 0)


if __name__ == "__main__":
    trials = {"resume": kill_and_resume, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=trials)
    only, results = parser.parse_args().only, Targets()
    for name in [only] if only else trials:
        with tempfile.TemporaryDirectory() as scratch:
            trials[name](Path(scratch), results, random.Random(0))
    results.exit()
