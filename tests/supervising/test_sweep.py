"""What a row holds, and how a sweep shares, orders and resumes its work."""

import json
import os
import shutil
import sys

import pandas as pd
import pytest
from pytest import approx
from transformers import AutoTokenizer

from harness.schema import SCHEMA
from tests import plain

UNSCORED = "fidelity.enabled=false"


def calls(notes):
    """The (pid, new tokens) of each call that the `faulty` backend noted."""
    return [tuple(map(int, line.split()[1:3])) for line in notes.read_text().splitlines()]


def test_a_row_is_whole_and_its_counts_are_exact(sweep, tiny):
    shape = ("workload.batch_size=3", "workload.prompt_tokens=17", "workload.new_tokens=6", "measure.repeats=3")
    row = sweep(f"model={tiny()}", "label=mine", "threads=1", *shape).iloc[0]
    optional = {"error", "error_kind", "quant", "placement", "energy_j_per_token", "capture", "profile"}
    assert {name for name in SCHEMA.names if pd.isna(row[name]) is True} <= optional
    assert list(row["prompt_lengths"]) == [17] * 3 and len(set(row["prompts"])) == 3
    assert [len(ids) for ids in row["output_ids"]] == [6] * 3
    assert [len(row[name]) for name in ("latencies_s", "ttfts_ms", "token_gaps_ms")] == [3, 3, 15]
    assert row["tokens_per_s"] == approx(18 / row["latency_s"])
    assert row["parameters"] == plain.load(tiny()).num_parameters()
    assert json.loads(row["environment"])["binding"] == [[min(os.sched_getaffinity(0))]]

    # Every weight but the embedding, and both layers' keys and values for 17 + 3 tokens on average.
    step_bytes = row["weight_bytes"] - 4 * 512 * 256 + 3 * 20 * 2 * 2 * 128 * 4
    assert row["bandwidth_gb_s"] == approx(step_bytes / (row["tpot_ms"] / 1e3) / 1e9)


def test_the_checkpoints_own_generation_config_changes_nothing(sweep, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (expected,) = plain.greedy(folder, ["The river"], 8)
    own = {"eos_token_id": expected[2], "do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    (folder / "generation_config.json").write_text(json.dumps(own | {"use_cache": False, "suppress_tokens": expected}))
    rows = sweep(f"model={folder}", "workload.prompt=The river", "workload.stop_at_eos=false,true", UNSCORED)
    stopped = expected[: expected.index(expected[2]) + 1]
    assert [plain.token_lists(row) for _, row in rows.iterrows()] == [[expected], [stopped]]
    assert rows["tokens_per_s"][1] == approx(len(stopped) / rows["latency_s"][1])


def test_replicas_count_every_batch_and_shards_count_one(sweep, tiny, capsys):
    rows = sweep(f"model={tiny()}", "backend=hf,deepspeed", "ranks=2", UNSCORED)
    assert list(rows["tokens_per_s"] * rows["latency_s"]) == approx([16, 8])
    assert all(row["latency_s"] == max(map(max, row["rank_latencies_s"])) for _, row in rows.iterrows())
    assert rows["weight_bytes"][1] < 0.6 * rows["weight_bytes"][0]
    assert "independent replicas" in capsys.readouterr().err


def test_requests_from_a_file_keep_their_order_text_and_parameters(sweep, tiny, tmp_path):
    texts = ['a "b", ${c}\nd', "é 日本", "third", "fourth"]
    chat = [{"role": "user", "content": "Hi"}]
    records = [*({"inputs": text} for text in texts), {"messages": chat}]
    records[2]["parameters"] = {"max_new_tokens": 3}
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    row = sweep(f"model={tiny()}", f"workload.file={tmp_path}/p.jsonl", "workload.batch_size=2", UNSCORED).iloc[0]
    prompts = [*texts, "[user] Hi<end>[assistant]"]
    expected = plain.greedy(tiny(), prompts, 8)
    expected[2] = expected[2][:3]
    assert list(row["prompts"]) == prompts and plain.token_lists(row) == expected
    assert list(row["outputs"]) == AutoTokenizer.from_pretrained(tiny()).batch_decode(
        expected, skip_special_tokens=True
    )
    assert row["tokens_per_s"] == approx(35 / sum(row["latencies_s"]))


def test_requests_that_can_share_no_batch_are_not_passed_off_as_batched(sweep, tiny, tmp_path):
    records = [{"inputs": "a", "parameters": {"max_new_tokens": count}} for count in (2, 3)]
    (tmp_path / "p.json").write_text(json.dumps(records))
    row = sweep(f"model={tiny()}", f"workload.file={tmp_path}/p.json", "workload.batch_size=8", UNSCORED).iloc[0]
    assert row["batch_size"] == 1 and any("smaller than batch_size" in warning for warning in row["warnings"])


def test_workloads_share_a_worker_and_anything_else_gets_its_own(sweep, tiny, tmp_path):
    noted = ("backend=faulty", f"backend.notes={tmp_path}/calls", UNSCORED)
    rows = sweep(f"model={tiny()}", *noted, "workload.new_tokens=1,2,3", "dtype=fp32,bf16", "measure.rounds=3")
    workers = pd.DataFrame(calls(tmp_path / "calls")).groupby(0, sort=False)[1].agg(tuple)
    assert len(workers) == 2 * 3 and {frozenset(order) for order in workers} == {frozenset((1, 2, 3))}
    assert list(rows["round"]) == [1] * 6 + [2] * 6 + [3] * 6
    orders = rows.groupby("round")["cell_id"].agg(tuple)
    assert orders.nunique() == 3


def test_peak_memory_does_not_depend_on_the_order(sweep, tiny):
    forward, backward = (
        sweep(
            f"model={tiny()}",
            "workload.prompt_tokens=200",
            f"workload.batch_size={order}",
            "workload.new_tokens=2",
            UNSCORED,
        )
        .set_index("batch_size")["peak_memory_bytes"]
        .sort_index()
        for order in ("1,96", "96,1")
    )
    assert forward[96] > 1.3 * forward[1]
    assert forward[1] == approx(backward[1], rel=0.05)


@pytest.mark.parametrize(("fault", "kind"), [("oom", "oom"), ("abort", "crash")])
def test_the_rest_of_a_group_goes_on_in_a_new_process(sweep, tiny, tmp_path, fault, kind):
    planted = ("backend=faulty", f"backend.fault={fault}", "backend.at_new_tokens=2", f"backend.notes={tmp_path}/calls")
    rows = sweep(f"model={tiny()}", *planted, "workload.new_tokens=1,2,3", f"output={tmp_path}/t").set_index(
        "new_tokens"
    )
    assert list(rows["status"].sort_index()) == ["ok", "failed", "ok"] and rows["error_kind"][2] == kind
    assert rows["kl"][[1, 3]].notna().all(), "cells timed before the crash must still be scored"
    assert "planted.py" in (tmp_path / "t" / rows["log"][2]).read_text()
    pids = {tokens: pid for pid, tokens in calls(tmp_path / "calls")}
    assert pids[1] == pids[2] != pids[3]


def test_resume_measures_only_what_is_new_or_changed(sweep, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")

    def rows_added(*overrides):
        before = len(pd.read_parquet(tmp_path / "t")) if (tmp_path / "t").exists() else 0
        sweep(f"model={folder}", f"output={tmp_path}/t", "resume=true", UNSCORED, *overrides)
        return len(pd.read_parquet(tmp_path / "t")) - before

    assert rows_added() == 1
    assert rows_added("timeout_s=99") == 0
    assert rows_added("measure.rounds=2", "workload.new_tokens=8,9") == 3
    assert rows_added("measure.repeats=2") == rows_added("label=new") == rows_added("fidelity.enabled=true") == 1
    shutil.copy(tiny(initializer_range=0.05) / "model.safetensors", folder)
    assert [rows_added(), rows_added()] == [1, 0]


def test_resume_measures_a_row_again_that_was_left_unscored(sweep, tiny, tmp_path):
    unscorable = (
        f"model={tiny()}",
        f"output={tmp_path}",
        "backend=faulty",
        "backend.method=force",
        "backend.fault=raise",
    )
    assert sweep(*unscorable)["run_id"][0] != sweep(*unscorable, "resume=true")["run_id"][0]


def test_another_interpreters_library_version_is_measured_again(sweep, tiny, tmp_path):
    python, library = tmp_path / "python", tmp_path / "site" / "numba-0.1.dist-info"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH={library.parent}:{os.environ.get("PYTHONPATH", "")} exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    library.mkdir(parents=True)
    for version in ("0.1", "0.1", "0.2"):
        (library / "METADATA").write_text(f"Name: numba\nVersion: {version}\n")
        sweep(f"model={tiny()}", f"output={tmp_path}/t", "resume=true", f"python={python}", UNSCORED)
    stored = pd.read_parquet(tmp_path / "t")["environment"]
    assert sorted(json.loads(one)["versions"]["numba"] for one in stored) == ["0.1", "0.2"]
