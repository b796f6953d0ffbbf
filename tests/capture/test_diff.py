import json
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.capture import reading
from harness.capture.distance import measure
from harness.capture.verdict import diff
from harness.cli.main import main
from harness.errors import BadInput
from tests.capture.captures import IDS, capture, random_linears, scaled
from tests.conftest import SMOLLM

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
DOWN = "model.layers.1.mlp.down_proj"


def by_module(result):
    return {record["module"]: record for record in result["modules"]}


def assert_planted_faults_are_named(reference, model, folder, trials, ids=IDS):
    assert diff(reference, capture(model, folder, ids))["first_divergence"] is None
    for name in random_linears(model, trials):
        with scaled(model, name):
            result = diff(reference, capture(model, folder, ids))
        assert (result["first_divergence"], result["ranking"][0]) == (name, name)


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scaled_linear_is_named_in_tiny_models(load, tmp_path, family, dtype):
    reference = capture(load(family, "float64"), tmp_path / "reference")
    assert_planted_faults_are_named(reference, load(family, dtype), tmp_path / "subject", trials=8)


@pytest.mark.parametrize(("name", "weights"), [(SMOLLM, False), ("EleutherAI/pythia-70m", True)])
def test_a_scaled_linear_is_named_in_real_models_in_bfloat16(tmp_path, name, weights):
    ids = AutoTokenizer.from_pretrained(name)("The keeper lit the lamp at dusk.", return_tensors="pt").input_ids
    truth, model = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for dtype in (torch.float64, torch.bfloat16)
    )
    reference = capture(truth, tmp_path / "reference", ids, weights=weights)
    assert_planted_faults_are_named(reference, model, tmp_path / "subject", trials=2, ids=ids)
    shutil.rmtree(reference)


@pytest.mark.parametrize("chunk", [100, reading.CHUNK_VALUES])
def test_the_figures_equal_a_direct_calculation(load, tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(reading, "CHUNK_VALUES", chunk)
    options = {"steps": 1, "modules": "*.1.mlp.*"}
    folders = (
        capture(load(), tmp_path / "a", weights=True, **options),
        capture(load(dtype="bfloat16"), tmp_path / "b", **options),
    )
    a, b = (load_file(folder / "rank0.safetensors") for folder in folders)
    x, y = (tensors[f"step0/{DOWN}/call0/output"].double() for tensors in (a, b))
    again = b[f"step0/{DOWN}/call0/input/0"].double() @ a[f"weights/{DOWN}.weight"].double().T
    record = by_module(diff(*folders))[DOWN]
    assert record["absolute"] == approx((x - y).abs().max().item())
    assert record["relative"] == approx(((x - y).norm() / x.norm()).item())
    assert 1 - record["cosine"] == approx(1 - torch.cosine_similarity(x.flatten(), y.flatten(), dim=0).item())
    assert record["added"] == approx(((y - again).norm(dim=-1) / again.norm(dim=-1)).square().mean().sqrt().item())


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", "model.layers.0.mlp.up_proj", "model.layers.1.input_layernorm"),
        ("gpt2", "transformer.h.0.attn.c_proj", "transformer.h.1.ln_2"),
        ("gemma", "model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj"),
    ],
)
def test_replay_finds_a_small_fault_behind_a_large_one(load, tmp_path, family, first, second):
    model = load(family)
    reference = capture(model, tmp_path / "reference", weights=True)
    with scaled(model, first, 2), scaled(model, second, 1.01):
        result = diff(capture(model, tmp_path / "subject"), reference)
    assert result["ranking"][:2] == [first, second]
    assert [record["module"] for record in result["modules"] if record["diverges"]] == [first, second]
    assert by_module(result)[second]["added"] == approx(0.01, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_between_modules_is_charged_to_their_parent(load, tmp_path, dtype):
    reference, model = capture(load(dtype="float64"), tmp_path / "a"), load(dtype=dtype)
    model.model.layers[0].self_attn.scaling *= 2
    result = diff(reference, capture(model, tmp_path / "b"))
    assert result["first_divergence"] == "model.layers.0.self_attn"
    assert result["place"] == "before model.layers.0.self_attn.o_proj"


def test_a_nan_in_decoding_is_counted_and_traced_to_its_source(load, tmp_path):
    model = load()
    reference = capture(model, tmp_path / "a")

    def spoil(module, args, output):
        if output.shape[1] == 1:
            output[0, 0, :3] = torch.tensor([torch.nan, torch.nan, torch.inf])

    model.get_submodule(DOWN).register_forward_hook(spoil)
    result = diff(reference, capture(model, tmp_path / "b"))
    assert (result["first_divergence"], result["step"]) == (DOWN, 1)
    assert [(r["module"], r["nan"], r["inf"]) for r in result["modules"] if r["diverges"]] == [(DOWN, 2, 1)]


def test_an_output_with_no_finite_value_has_no_error_of_zero(load, tmp_path, capsys):
    model = load()
    reference = capture(model, tmp_path / "a")
    with scaled(model, DOWN, torch.nan):
        spoilt = capture(model, tmp_path / "b")
    record = by_module(diff(reference, spoilt))[DOWN]
    assert (record["diverges"], record["absolute"], record["relative"]) == (True, None, None)
    assert main(["diff", str(spoilt), str(spoilt)]) == 0
    assert f"Both captures hold NaN or Inf, first in {DOWN}." in capsys.readouterr().out


def test_a_nan_or_an_infinity_matches_only_its_like():
    inf, nan = torch.inf, torch.nan
    reference, subject = torch.tensor([[[inf, nan, 1, inf, inf]], [[inf, nan, 2, -inf, nan]]]).double()
    assert measure([(reference, subject)]).mismatched == 2


def test_padding_is_not_compared(load, tmp_path):
    model, mask = load("qwen3"), torch.ones_like(IDS)
    mask[0, :5] = 0
    reference = capture(model, tmp_path / "a", mask=mask)
    model.set_attn_implementation("eager")
    result = diff(reference, capture(model, tmp_path / "b", IDS * mask, mask=mask))
    assert result["first_divergence"] is None
    assert max(record["relative"] for record in result["modules"]) < 1e-5


def test_a_partial_sum_is_not_taken_for_the_whole(load, tmp_path):
    model = load()
    reference = capture(model, tmp_path / "whole")
    for rank, share in enumerate((0.25, 0.75)):  # as if each rank's projection were summed later, by its parent
        hook = model.model.layers[1].mlp.register_forward_hook(lambda _, args, output, share=share: output / share)
        with hook, scaled(model, DOWN, share):
            sharded = capture(model, tmp_path / "sharded", rank=rank, ranks=2)
    result = diff(reference, sharded)
    assert (result["first_divergence"], by_module(result)[DOWN]["reason"]) == (None, "sharded differently")


def test_a_fault_on_the_second_rank_alone_is_found(load, tmp_path):
    model = load()
    for rank in (0, 1):
        capture(model, tmp_path / "a", rank=rank, ranks=2)
        with scaled(model, DOWN, 1 + rank):
            capture(model, tmp_path / "b", rank=rank, ranks=2)
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result["first_divergence"], result["rank"]) == (DOWN, 1)


def test_a_fault_outside_the_captured_modules_still_shows(load, tmp_path):
    model = load()
    reference = capture(model, tmp_path / "a", modules="*.1.mlp")
    with scaled(model, "model.layers.0.mlp.up_proj"):
        result = diff(reference, capture(model, tmp_path / "b", modules="*.1.mlp"))
    assert (result["first_divergence"], result["place"]) == ("model.layers.1.mlp", "before it")


def test_the_logits_answer_for_what_a_narrow_capture_left_out(load, tmp_path, capsys):
    model = load(dtype="bfloat16")
    reference = capture(model, tmp_path / "a", modules="*.0.mlp")
    with scaled(model, "lm_head", 1.125):
        small = capture(model, tmp_path / "b", modules="*.0.mlp")
    assert by_module(diff(reference, small))["(logits)"]["added"] == approx(0.125, abs=0.01)
    main(["diff", str(reference), str(small)])
    assert "Only part of the model was compared" in capsys.readouterr().out
    with scaled(model, DOWN, 5):
        result = diff(reference, capture(model, tmp_path / "c", modules="*.0.mlp"))
    assert result["first_divergence"] == "(logits)"
    assert "what could not be compared" in result["place"]


def test_the_table_holds_the_module_that_the_headline_names(load, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("harness.capture.presenting._RANKED", 1)
    model, first = load(), "model.layers.0.mlp.up_proj"
    reference = str(capture(model, tmp_path / "a", weights=True))
    with scaled(model, first, 1.1), scaled(model, DOWN, 2):
        whole, narrow = capture(model, tmp_path / "b"), capture(model, tmp_path / "c", modules="*.1.mlp")
    for words, name in (([str(whole)], first), ([str(narrow), "--all"], "model.layers.1")):
        assert main(["diff", reference, *words]) == 1
        headline, *lines = capsys.readouterr().out.splitlines()
        assert headline.startswith(f"First divergence: {name},")
        assert [name, "diverges"] in [line.split()[:2] for line in lines]


def rewritten(source, target, **changes):
    with safe_open(source / "rank0.safetensors", "pt") as file:
        save_file(load_file(source / "rank0.safetensors"), target, file.metadata() | changes)
    return target


def test_what_cannot_be_compared_is_refused(load, tiny, tmp_path):
    model = load()
    good = capture(model, tmp_path / "good")
    (tmp_path / "cut").write_bytes((good / "rank0.safetensors").read_bytes()[:-9])
    cases = {
        capture(model, tmp_path / "prompt", IDS.flip(1)): "different inputs",
        capture(model, tmp_path / "short", IDS[:1]): "different inputs",
        capture(model, tmp_path / "continuation", forced=[1, 2]): "different inputs",
        capture(model, tmp_path / "half", ranks=2): "lacks rank1",
        capture(load("gpt2", vocab_size=600), tmp_path / "other"): "no tensor in common",
        tmp_path / "cut": "truncated",
        tmp_path / "absent": "no capture at",
        tiny(): "not a capture",
        tiny() / "model.safetensors": "not a capture",
        tiny() / "config.json": "not a safetensors file",
        rewritten(good, tmp_path / "newer", harness_capture="99"): "Upgrade",
        rewritten(good, tmp_path / "garbled", calls='[{"step": "x"}]'): "damaged metadata",
        rewritten(good, tmp_path / "dtype", dtypes='["load"]'): "damaged metadata",
    }
    for path, message in cases.items():
        with pytest.raises(BadInput, match=message):
            diff(good, path)


def test_the_command_opens_captures_of_format_1(capsys, tmp_path):
    """The second is the first's model in bfloat16, with one weight scaled by 1.25."""
    reference, faulty = (str(FIXTURES / name) for name in ("capture-reference", "capture-faulty"))
    assert main(["diff", reference, reference]) == 0
    assert capsys.readouterr().out.startswith("No divergence: the outputs are identical")
    assert main(["diff", reference, faulty, "--plot", str(tmp_path / "depth.svg")]) == 1
    assert capsys.readouterr().out.startswith("First divergence: model.layers.0.mlp.up_proj, in the prefill.")
    assert "First divergence: model.layers.0.mlp.up_proj" in (tmp_path / "depth.svg").read_text()
    assert main(["diff", reference, faulty, "--format=json"]) == 1
    record = by_module(json.loads(capsys.readouterr().out))["model.layers.0.mlp.up_proj"]
    assert (record["replayed"], record["added"]) == (True, approx(0.25, abs=0.01))
