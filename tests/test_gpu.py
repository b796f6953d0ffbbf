"""The library backends on CUDA. They need no network."""

import json

import pytest
import torch
from pytest import approx

from harness.errors import Unsupported
from tests import plain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PROMPTS = ["The river", "A baker mixes flour with water and salt, and"]


@pytest.mark.parametrize("backend", ["hf", "hf-compiled", "deepspeed"])
def test_float32_gives_the_tokens_of_plain_transformers(sweep, tiny, backend):
    workload = (f"workload.prompt={json.dumps(PROMPTS)}", "workload.batch_size=2")
    row = sweep(f"model={tiny()}", "device=cuda", f"backend={backend}", *workload).iloc[0]
    assert (row["status"], row["device_name"]) == ("ok", torch.cuda.get_device_name())
    assert plain.token_lists(row) == plain.greedy(tiny(), PROMPTS, 8) and row["kl"] < 1e-6


def test_events_memory_and_energy_are_read_from_the_gpu(sweep, tiny):
    long = ("workload.new_tokens=200", "measure.warmup=1", "measure.repeats=8")
    row = sweep(f"model={tiny()}", "device=auto", "dtype=auto", *long).iloc[0]
    assert (row["device"], row["dtype"]) == ("cuda", "bfloat16")
    assert sum(row["ttfts_ms"]) + sum(row["token_gaps_ms"]) == approx(1e3 * sum(row["latencies_s"]), rel=0.05)
    assert row["weight_bytes"] < row["peak_memory_bytes"] < 200e6
    assert json.loads(row["environment"])["driver"]
    assert sum(row["latencies_s"]) < 1.1 or 20 < row["energy_j_per_token"] * row["tokens_per_s"] < 1500  # watts


def test_bitsandbytes_rows_are_smaller_and_scored(sweep, tiny):
    pytest.importorskip("bitsandbytes")
    rows = sweep(f"model={tiny()}", "device=cuda", "dtype=bfloat16", "backend=hf,hf-int8,hf-nf4")
    assert list(rows["status"]) == ["ok"] * 3
    assert rows["weight_bytes"].is_monotonic_decreasing and rows["kl"].is_monotonic_increasing


def test_layers_spread_over_gpu_cpu_and_disk_give_the_same_tokens(sweep, tiny):
    budget = "placement.max_memory={0:6MB,cpu:6MB}"
    model = tiny(num_hidden_layers=6)
    row = sweep(f"model={model}", "device=cuda", budget, f"workload.prompt={PROMPTS[0]}").iloc[0]
    assert set(json.loads(row["placement"]).values()) == {"0", "cpu", "disk"}
    assert plain.token_lists(row) == plain.greedy(model, PROMPTS[:1], 8)


def test_running_out_of_gpu_memory_is_an_oom_row(sweep):
    row = sweep("model=llama-3-70b", "model.weights=random", "device=cuda", "dtype=float64").iloc[0]
    assert (row["status"], row["error_kind"]) == ("failed", "oom")


def test_more_ranks_than_gpus_is_refused(sweep, tiny):
    with pytest.raises(Unsupported, match="need a GPU each"):
        sweep(f"model={tiny()}", "device=cuda", f"ranks={torch.cuda.device_count() + 1}", "dry_run=true")
