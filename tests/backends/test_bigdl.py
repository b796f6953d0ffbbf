import json

import pytest
import torch

from harness.analysis.quality import FAITHFUL, fidelity_word
from harness.backends.bigdl import FORMATS
from tests import plain


def test_int4_is_one_model_whatever_the_ranks_and_batch(sweep, tmp_path):
    common = ("backend=bigdl-logits", f"backend.save={tmp_path}", "workload.new_tokens=2")
    one_rank = sweep(*common, "workload.batch_size=4")
    sweep(*common, "workload.batch_size=1")
    sharded = sweep(*common, "ranks=2,4", "workload.batch_size=4")
    assert list(sharded["status"]) == ["ok", "ok"]
    assert 0.3 < one_rank["kl"][0] < 0.8

    batch = torch.load(tmp_path / "ranks1-batch4.pt")
    for ranks in (2, 4):
        assert plain.kl(batch, torch.load(tmp_path / f"ranks{ranks}-batch4.pt")).mean() < 0.02
    against_alone = plain.kl(torch.load(tmp_path / "ranks1-batch1.pt"), batch)
    assert against_alone.mean(1).max() < 0.02
    assert against_alone[:, 0].max() < 0.02, "a sequence's first token differs"


def test_int8_on_shards_is_clean_and_is_flagged_without_either_workaround(sweep):
    common = ("backend.quant=sym_int8", "ranks=2", "workload.batch_size=4", "workload.new_tokens=2")
    clean = sweep("backend=bigdl", *common).iloc[0]
    no_head, strided = (
        row for _, row in sweep("backend=bigdl-without", "backend.workaround=head,contiguous", *common).iterrows()
    )
    assert fidelity_word(clean["kl"], clean["kl_max"]) == FAITHFUL and clean["kl"] < 0.02
    assert no_head["kl"] > 2
    assert strided["kl_max"] > 20 * clean["kl_max"]
    assert FAITHFUL not in (fidelity_word(row["kl"], row["kl_max"]) for row in (no_head, strided))


def test_every_offered_format_runs_and_more_bits_lose_less(sweep, tiny):
    rows = sweep(f"model={tiny()}", "backend=bigdl", f"backend.quant={','.join(FORMATS)}", "dtype=bfloat16")
    kl = dict(zip(rows["quant"], rows["kl"], strict=True))
    assert kl["sym_int8"] < min(kl["sym_int5"], kl["asym_int5"])
    assert max(kl["sym_int5"], kl["asym_int5"]) < min(kl["sym_int4"], kl["asym_int4"])
    assert max(kl.values()) < 0.5
    assert set(zip(rows["dtype"], rows["compute_dtype"], rows["quantized_fraction"], strict=True)) == {
        ("bfloat16", "float32", 1)
    }
    assert json.loads(rows["environment"][0])["backend"]["kernel_library"][0].startswith("libllama_")


def test_layers_of_an_odd_width_stay_whole_and_the_row_says_so(sweep, tiny):
    row = sweep(f"model={tiny(intermediate_size=500)}", "backend=bigdl").iloc[0]
    down, linear = 2 * 500 * 256, 2 * (3 * 500 * 256 + 3 * 256 * 256) + 512 * 256
    assert row["quantized_fraction"] == pytest.approx(1 - down / linear)
    assert any("not quantised" in text for text in row["warnings"])


def test_fused_projections_survive_sharding_then_quantising(sweep, tiny):
    sharded = ("backend=bigdl", "backend.quant=sym_int8", "ranks=2", "workload.batch_size=4")
    row = sweep(f"model={tiny('gpt_neox')}", *sharded).iloc[0]
    assert row["kl"] < 0.01
