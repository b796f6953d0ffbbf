import os
import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from harness.planning import references
from harness.texts import builtin
from tests import plain
from tests.conftest import SMOLLM


def expected_columns(reference, model, name, text=None):
    """The documented method, by one uncached forward pass of each model."""
    ids = AutoTokenizer.from_pretrained(name)(text or builtin("scoring"))["input_ids"]
    passages = torch.tensor([ids[index * ((len(ids) - 80) // 3) :][:80] for index in range(4)])
    with torch.no_grad():
        ours, theirs = (one(passages).logits[:, 47:79].double() for one in (reference, model))
    kl = plain.kl(ours, theirs)
    loss = [torch.nn.functional.cross_entropy(one.flatten(0, 1), passages[:, 48:].flatten()) for one in (theirs, ours)]
    return {
        "kl": float(kl.mean()),
        "kl_max": float(kl.max()),
        "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).double().mean()),
        "perplexity": float(loss[0].exp()),
        "reference_perplexity": float(loss[1].exp()),
    }


def damage(folder, factor):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] = weights["model.layers.0.mlp.down_proj.weight"] * factor
    save_file(
        {name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@pytest.fixture
def damaged(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "damaged")
    damage(folder, 1.5)
    return folder


def test_every_column_matches_an_independent_calculation_at_any_batch_size(sweep, tiny, damaged):
    rows = sweep(f"model={damaged}", f"fidelity.reference={tiny()}", "workload.batch_size=1,3,9")
    expected = expected_columns(plain.load(tiny()), plain.load(damaged), tiny())
    assert expected["kl"] > 0.01
    for _, row in rows.iterrows():
        assert row[list(expected)].to_dict() == approx(expected, rel=1e-3)


def test_a_real_model_in_bfloat16_and_int4_matches_an_independent_calculation(sweep, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from bigdl.llm import optimize_model

    quick = ("workload.batch_size=4", "workload.prompt_tokens=4", "workload.new_tokens=1")
    full, half = sweep("dtype=float32,bfloat16", *quick)["kl"]
    int4 = sweep("backend=bigdl", *quick)["kl"][0]
    reference = plain.load(SMOLLM)
    quantized = optimize_model(plain.load(SMOLLM), low_bit="sym_int4", optimize_llm=False).eval()
    assert full < 1e-6
    assert half == approx(expected_columns(reference, plain.load(SMOLLM, torch.bfloat16), SMOLLM)["kl"], rel=0.3)
    assert 0.0003 < half < 0.003
    assert int4 == approx(expected_columns(reference, quantized, SMOLLM)["kl"], rel=0.05)


def test_the_users_text_is_scored_however_its_file_was_saved(sweep, tiny, damaged, tmp_path):
    text = builtin("calibration")[:1500].strip()
    (tmp_path / "text.txt").write_bytes(("\ufeff" + text + "\n\n").replace("\n", "\r\n").encode())
    row = sweep(f"model={damaged}", f"fidelity.reference={tiny()}", f"fidelity.file={tmp_path}/text.txt").iloc[0]
    assert row["kl"] == approx(expected_columns(plain.load(tiny()), plain.load(damaged), tiny(), text)["kl"], rel=1e-3)


def test_max_kl_fails_the_cell_and_keeps_its_numbers(sweep, tiny, damaged):
    rows = sweep(f"model={damaged}", f"fidelity.reference={tiny()}", "fidelity.max_kl=0.001,5")
    assert list(rows["status"]) == ["failed", "ok"]
    assert rows["error_kind"][0] == "fidelity" and rows["latency_s"][0] > 0


def test_logits_that_are_not_numbers_score_as_infinitely_far(sweep, tiny, damaged):
    damage(damaged, float("nan"))
    assert sweep(f"model={damaged}", f"fidelity.reference={tiny()}")["kl"][0] == float("inf")


def test_a_crash_in_scoring_keeps_the_timings_and_cannot_pass_a_gate(sweep, tiny):
    crash = ("backend=faulty", "backend.method=force", "backend.fault=kill")
    free, gated = (row for _, row in sweep(f"model={tiny()}", *crash, "fidelity.max_kl=null,1").iterrows())
    assert (free["status"], gated["status"]) == ("ok", "failed")
    assert free["latency_s"] > 0 < gated["latency_s"]
    assert any(text.startswith("not scored") for text in free["warnings"])


def test_the_reference_is_computed_once_until_the_checkpoint_changes(sweep, damaged, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))

    def cached():
        return {file.stat().st_ino for file in (tmp_path / "cache" / "references").iterdir()}

    sweep(f"model={damaged}")
    first = cached()
    sweep(f"model={damaged}", "dtype=bfloat16", "workload.batch_size=2")
    assert cached() == first and len(first) == 1

    before = (damaged / "model.safetensors").stat()
    damage(damaged, 2)
    os.utime(damaged / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sweep(f"model={damaged}")["kl"][0] < 1e-6
    newest = cached() - first
    references.evict(limit=1)
    assert cached() == newest and len(newest) == 1


def test_a_reference_that_does_not_fit_is_offloaded(sweep, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    monkeypatch.setattr(references, "_USABLE_SHARE", 1e-4)
    jobs, make_job = [], references.reference_job
    monkeypatch.setattr(references, "reference_job", lambda plan: jobs.append(make_job(plan)) or jobs[-1])
    assert sweep(f"model={tiny()}")["kl"][0] < 1e-6
    assert jobs[0].steps[0].cell.placement.max_memory
