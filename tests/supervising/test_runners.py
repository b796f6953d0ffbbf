"""The harness under DeepSpeed's runner and torchrun, on one machine and on two."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pandas as pd
import pytest

from harness.texts import builtin
from tests import plain
from tests.conftest import PLUGINS, QUICK, ROOT
from tests.processes import CLEANUP_S, Background

WRAPPER = ROOT / "launchers" / "deepspeed"
AWKWARD = """Say "it's $(echo run)", `id`; then ${HOME}"""
ADDRESSES = ("10.77.0.1", "10.77.0.2")  # exist only inside this test's own namespaces


def test_four_int4_ranks_write_one_row_of_english(tmp_path):
    short = ("measure.warmup=0", "measure.repeats=1", "workload.new_tokens=6", "fidelity.enabled=false")
    on_path = {"PATH": f"{WRAPPER.parent}:{os.environ['PATH']}"}
    words = ("deepspeed", "--num_gpus", 4, "-m", "harness", "backend=bigdl", *short)
    with Background(*words, "workload.prompt=The capital of France is", env=on_path, cwd=tmp_path) as run:
        assert run.process.wait() == 0
    (row,) = pd.read_parquet(tmp_path / "results" / "runs").to_dict("records")
    assert (row["ranks"], row["parallel"], row["quant"]) == (4, "tensor", "sym_int4")
    english = set(re.findall(r"[a-z]+", builtin("prompts").lower())) | {"paris", "capital", "france", "important"}
    words = re.findall(r"\w+", row["outputs"][0].lower())
    assert sum(word in english for word in words) >= 4


def test_a_sweep_under_the_runner_runs_once_past_a_crash_and_a_taken_port(tiny, tmp_path, ipex):
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend" / "crash.yaml").write_text("_target_: planted.Faulty\nfault: abort\non_rank: 1\n")
    folders = ("--config-dir", PLUGINS, "--config-dir", tmp_path)
    sweep = ("-m", "multirun", "backend=hf,crash,bigdl,ipex", f"model={tiny()}", f"output={tmp_path}/table")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        runner = (WRAPPER, "--num_gpus", 2, "--master_port", taken.getsockname()[1], "-m", "harness")
        with Background(*runner, *sweep, *folders, *QUICK, f"workload.prompt={AWKWARD}") as run:
            assert run.process.wait() == 1
            assert not run.family()
    rows = pd.read_parquet(tmp_path / "table")
    assert rows[["backend", "status", "ranks", "parallel"]].values.tolist() == [
        ["hf", "ok", 2, "replica"],
        ["crash", "failed", 2, "replica"],
        ["bigdl", "ok", 2, "tensor"],
        ["ipex", "ok", 2, "tensor"],
    ]
    assert list(rows["prompts"][0]) == [AWKWARD] and "rank 1's worker was killed by SIGABRT" in rows["error"][1]


def test_a_taken_port_between_machines_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        place = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        done = cli(env=place | {"MASTER_PORT": str(port - 1)})
    assert done.returncode == 1 and f"Rank 0 cannot listen on port {port}" in done.stderr


def test_three_parts_at_once_fill_one_table(tiny, tmp_path):
    sweep = (f"model={tiny()}", f"output={tmp_path}", *QUICK, "seed=1,2", "workload.new_tokens=1,2,3,4")
    array = {"SLURM_ARRAY_TASK_MIN": "0", "SLURM_ARRAY_TASK_COUNT": "3"}
    with ExitStack() as stack:
        tasks = [array | {"SLURM_ARRAY_TASK_ID": str(index)} for index in range(3)]
        parts = [
            stack.enter_context(Background("launchers/slurm-array.sbatch", *sweep, env=one, cwd=ROOT)) for one in tasks
        ]
        assert [part.process.wait() for part in parts] == [0, 0, 0]
    rows = pd.read_parquet(tmp_path)
    assert (len(rows), rows["cell_id"].nunique(), rows["run_id"].nunique()) == (8, 8, 3)


@pytest.fixture
def nodes():
    """Two network namespaces joined by a cable."""
    names = [f"node{index}-{secrets.token_hex(3)}" for index in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    try:
        try:
            ip("netns", "add", names[0])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


# Stands in for pdsh and ssh: like them, it joins its words and has a shell on each host read them.
PDSH = """#!{python}
import subprocess, sys
at = sys.argv.index("-w")
line = " ".join(sys.argv[at + 2 :])
on_host = lambda number, host: f"hostname {{host}}; " + line.replace("%n", str(number))
shells = [
    subprocess.Popen(["ip", "netns", "exec", host, "unshare", "--uts", "bash", "-c", on_host(number, host)])
    for number, host in enumerate(sys.argv[at + 1].split(","))
]
sys.exit(max(shell.wait() for shell in shells))
"""


def test_one_cell_spans_two_machines_and_fails_when_the_link_is_cut(nodes, tiny, tmp_path):
    (tmp_path / "pdsh").write_text(PDSH.format(python=sys.executable))
    (tmp_path / "pdsh").chmod(0o755)
    (tmp_path / "hosts").write_text("".join(f"{name} slots=1\n" for name in nodes))
    runner = (WRAPPER, "--hostfile", tmp_path / "hosts", "--no_ssh_check", "--master_addr", ADDRESSES[0])
    cells = ("backend=faulty-shards", f"backend.notes={tmp_path}/calls", "workload.new_tokens=8,200", "timeout_s=20")
    common = (f"model={tiny()}", f"output={tmp_path}/table", "fidelity.enabled=false", f"workload.prompt={AWKWARD}")
    words = (*runner, "-m", "harness", "-m", "--config-dir", PLUGINS, *QUICK, *cells, *common, "measure.repeats=20")
    with Background(*words, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, cwd=tmp_path) as run:
        _, scratch = run.wait_for_call(tmp_path / "calls", 200, rank=1)
        subprocess.run(["ip", "-n", nodes[1], "link", "set", "cable", "down"], check=True)
        run.assert_all_gone(scratch, 20 + CLEANUP_S)
        assert run.process.wait() == 1
    whole, cut = pd.read_parquet(tmp_path / "table").to_dict("records")
    assert (whole["status"], whole["parallel"], json.loads(whole["environment"])["hosts"]) == ("ok", "tensor", nodes)
    assert list(whole["prompts"]) == [AWKWARD] and plain.token_lists(whole) == plain.greedy(tiny(), [AWKWARD], 8)
    assert (cut["status"], cut["error_kind"]) == ("failed", "lost") and cut["error"].startswith("rank 1")


def test_the_slurm_job_spans_two_machines_through_torchrun(nodes, tiny, tmp_path):
    task = 'SLURM_NODEID={} ip netns exec {} "$@"'
    stand_ins = {
        "scontrol": f"echo {ADDRESSES[0]}",
        "srun": f"{task.format(1, nodes[1])} & {task.format(0, nodes[0])} && wait $!",
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_NNODES": "2",
        "SLURM_JOB_NODELIST": "",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    cell = ("backend=deepspeed", f"model={tiny()}", f"output={tmp_path}/table", *QUICK, f"workload.prompt={AWKWARD}")
    with Background("launchers/slurm-nodes.sbatch", "-m", *cell, env=job, cwd=ROOT) as run:
        assert run.process.wait() == 0
    (row,) = pd.read_parquet(tmp_path / "table").to_dict("records")
    assert (row["ranks"], list(row["prompts"])) == (2, [AWKWARD]) and row["kl"] < 1e-6
    assert plain.token_lists(row) == plain.greedy(tiny(), [AWKWARD], 8)
