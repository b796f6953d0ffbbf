"""Each fault ends with a row that names it, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest

from harness.errors import Aborted
from tests.conftest import PLUGINS, QUICK
from tests.processes import CLEANUP_S, Background, noted_call, starters, wait_until


@pytest.fixture
def planted(tiny, tmp_path):
    """Overrides for cells of 1, 2 and 3 new tokens, with a fault in the second."""

    def overrides(backend, fault, rank=0, tokens="1,2,3"):
        return [
            *(f"model={tiny()}", f"output={tmp_path}/table", "fidelity.enabled=false", f"workload.new_tokens={tokens}"),
            *(f"backend={backend}", f"backend.fault={fault}", f"backend.on_rank={rank}", "backend.at_new_tokens=2"),
            f"backend.notes={tmp_path}/calls",
        ]

    return overrides


def command(*overrides):
    return [sys.executable, "-m", "harness", "-m", "--config-dir", PLUGINS, *QUICK, *overrides]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("kill", "crash", "rank 1's worker was killed by SIGKILL"),
        ("raise", "error", "rank 1: RuntimeError: planted"),
        ("oom", "oom", "rank 1: RuntimeError"),
        ("hang", "timeout", "rank 1 hung"),
    ],
)
def test_one_rank_fails_alone_and_the_sweep_goes_on(sweep, tiny, planted, tmp_path, fault, kind, message):
    if fault == "hang":  # so that no start-up counts against timeout_s
        sweep(f"model={tiny()}", "backend=deepspeed", "ranks=2", "fidelity.enabled=false")
    rows = sweep(*planted("faulty-shards", fault, rank=1), "ranks=2", *["timeout_s=15"] * (fault == "hang"))
    assert list(rows["status"]) == ["ok", "failed", "ok"]
    assert rows["error_kind"][1] == kind and rows["error"][1].startswith(message)
    for _, pid, _, scratch in map(str.split, (tmp_path / "calls").read_text().splitlines()):
        assert not psutil.pid_exists(int(pid)) and not Path(scratch).exists()


@pytest.mark.parametrize("victim", ["server", "supervisor", "runner"])
def test_our_own_ranks_are_started_again_when_one_of_their_processes_is_killed(sweep, planted, tmp_path, victim):
    def strike():
        worker, scratch = wait_until(lambda: noted_call(tmp_path / "calls", 2, rank=1))
        chain = starters(worker)
        chain[victim].kill()
        doomed = [worker] if victim == "server" else [worker, *chain.values()]
        wait_until(lambda: all(map(is_gone, doomed)) and not scratch.exists(), CLEANUP_S)

    with ThreadPoolExecutor() as pool:
        struck = pool.submit(strike)
        rows = sweep(*planted("faulty", "hang", rank=1), "ranks=2")
        struck.result()
    assert list(rows["status"]) == ["ok", "failed", "ok"]
    assert victim in rows["error"][1] and rows["error"][1].startswith("rank ")


def test_ranks_end_with_a_failed_row_when_an_outer_launcher_is_killed(planted, tmp_path):
    runner = ["deepspeed", "--num_gpus", 2, "--module", "harness"]
    with Background(*runner, *command(*planted("faulty", "hang", rank=1))[3:]) as run:
        worker, scratch = run.wait_for_call(tmp_path / "calls", 2, rank=1)
        starters(worker)["launcher"].kill()
        run.assert_all_gone(scratch)
        assert "launcher" in run.output and "resume=true" in run.output
    rows = pd.read_parquet(tmp_path / "table")
    assert list(rows["status"]) == ["ok", "failed"] and "launcher" in rows["error"][1]


@pytest.mark.parametrize(
    ("number", "code", "statuses"),
    [(signal.SIGINT, 130, ["ok"]), (signal.SIGTERM, 1, ["ok", "failed"]), (signal.SIGKILL, -9, ["ok"])],
)
def test_ending_the_command_keeps_finished_rows_and_leaves_nothing(planted, tmp_path, number, code, statuses):
    offloaded = ("model.weights=random", "placement.max_memory.cpu=3MB")
    with Background(*command(*planted("faulty", "hang"), *offloaded)) as run:
        _, scratch = run.wait_for_call(tmp_path / "calls", 2)
        assert any(scratch.iterdir())
        wait_until(lambda: list((tmp_path / "table").glob("rows*")))
        os.killpg(run.process.pid, number)
        run.assert_all_gone(scratch)
        assert run.process.wait() == code and "Traceback" not in run.output
    assert list(pd.read_parquet(tmp_path / "table")["status"]) == statuses


def test_a_full_disk_ends_the_run_and_earlier_rows_stay_whole(sweep, tiny, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        with pytest.raises(Aborted, match="No space left"):
            for _ in range(5):
                sweep(f"model={tiny()}", f"output={tmp_path}", "fidelity.enabled=false")
        assert set(pd.read_parquet(tmp_path)["status"]) == {"ok"}
        assert not list(tmp_path.glob(".*"))
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_no_secret_reaches_a_row_a_log_or_the_terminal(cli, planted, tmp_path):
    stored, typed = "a-stored-secret", "hf_" + "x1" * 17
    done = cli(*command(*planted("faulty", "leak"), f"label={typed}")[3:], env={"HF_TOKEN": stored})
    logs = "".join(log.read_text() for log in (tmp_path / "table" / "_logs").iterdir())
    everything = [done.stdout, done.stderr, logs, pd.read_parquet(tmp_path / "table").to_json(date_format="iso")]
    assert done.returncode == 1 and all("401 from" in text for text in everything)
    assert not any(secret in text for secret in (stored, typed, "p" * 9, "abc123") for text in everything)
