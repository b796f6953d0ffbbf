"""Weight formats, calibration, and what a quantised engine says of itself."""

import json

import pytest
import torch
from pytest import approx

from harness.backends.fused import Fused
from harness.backends.fused.calibration import calibrate, read_passages
from harness.backends.fused.formats import quantize
from harness.config import Cell, Fidelity, Model
from harness.errors import BadInput
from harness.texts import builtin
from harness.worker.configs import load_config, load_tokenizer
from tests.backends.fused.cases import dequantize
from tests.backends.fused.logits import forced_logits, plain_logits, relative_error
from tests.backends.fused.tiny import ALL_OFF, VOCABULARY, make_request, tiny_cell, tiny_engine, tiny_model


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_8_bit_weights_are_within_half_a_step():
    weight = normal(40, 128) * torch.logspace(-4, 2, 40)[:, None]
    largest = weight.abs().amax(1, keepdim=True)
    assert ((dequantize(quantize(weight, "int8")) - weight).abs() <= largest / 254 * 1.001).all()
    assert ((dequantize(quantize(weight, "fp8")) - weight).abs() <= weight.abs() / 16 + largest / 448 / 1024).all()


def test_int4_keeps_weights_that_lie_on_a_grid():
    codes = torch.arange(16.0).repeat(3, 8)
    weight = torch.stack([codes[0] / 8 - 1, codes[1] * 0, codes[2] * 0 + 3])
    assert torch.equal(dequantize(quantize(weight, "int4")), weight)


def test_int4_clipping_follows_the_inputs_that_matter():
    weight, energy = normal(64, 256), torch.ones(256)
    energy[::16] = 100
    groups = weight.view(64, -1, 64)
    low, step = groups.amin(-1, keepdim=True), (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / 15
    unclipped = (((groups - low) / step).round() * step + low).flatten(1)
    blind, calibrated = (dequantize(quantize(weight, "int4", 64, given)) for given in (None, energy))
    errors = [((found - weight).square() @ energy).sum() for found in (unclipped, blind, calibrated)]
    assert errors[1] < errors[0] and errors[2] < 0.6 * errors[1]


def test_int8_is_transformers_with_rounded_weights():
    cell, request = tiny_cell("qwen2"), make_request([30, 11], 8)
    model = tiny_model(cell)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            step = module.weight.abs().amax(1, keepdim=True) / 127
            module.weight.copy_((module.weight / step).round() * step)
    assert relative_error(forced_logits(tiny_engine(cell, quant="int8"), request), plain_logits(model, request)) < 1e-3


@pytest.mark.parametrize(("quant", "limit"), [("int8", 0.03), ("fp8", 0.15), ("int4", 0.3)])
def test_switches_do_not_change_what_a_format_costs(quant, limit):
    cell, request = tiny_cell("qwen2"), make_request([30, 11], 8)
    exact = plain_logits(tiny_model(cell), request)
    errors = [
        ((forced_logits(tiny_engine(cell, quant=quant, **switches), request) - exact).norm() / exact.norm()).item()
        for switches in ({}, {"compile": False}, ALL_OFF)
    ]
    assert limit / 5 < errors[0] < limit and errors[1:] == approx(errors[:1] * 2, rel=0.1)


def test_rows_state_the_bytes_and_the_arithmetic_that_run(monkeypatch):
    monkeypatch.setattr("harness.backends.fused.cpu.kernels.host_prefers_pairs", lambda: False)
    cell = tiny_cell("llama", "bfloat16")
    linear = sum(module.weight.numel() for module in tiny_model(cell).modules() if isinstance(module, torch.nn.Linear))
    for quant, bits, arithmetic in [(None, 16, "float32"), ("int8", 8, "int16"), ("int4", 4.5, "int16")]:
        facts = tiny_engine(cell, quant=quant).facts
        assert (facts.quant, facts.cache_itemsize, facts.warnings) == (quant, 2, [])
        assert facts.compute_dtype.startswith(arithmetic)
        assert facts.step_bytes == approx(linear * bits / 8, rel=0.07)  # the rest is scales and norms
        assert facts.weight_bytes - facts.step_bytes == VOCABULARY * 64 * 2
    facts = tiny_engine(cell, quant="fp8", fp8_cache=True).facts
    assert "emulated" in facts.compute_dtype and "emulated" in facts.warnings[0] and facts.cache_itemsize == 1


def test_calibration_sees_what_transformers_computes_and_leaves_the_model_alone():
    model, ids, seen = tiny_model(tiny_cell("llama")), torch.arange(3, 60), []
    layer = model.model.layers[1]
    layer.self_attn.v_proj.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output)))
    before = model(ids[None]).logits
    (inputs, values), found = seen[0], calibrate(model, [ids], lambda: None)
    weights = 1 / inputs.square().mean(1, keepdim=True)
    statistics = found.inputs["model.layers.1.self_attn.v_proj"]
    assert torch.allclose(statistics.mean, (inputs * weights).sum(0) / weights.sum(), atol=1e-5)
    assert statistics.reach >= (inputs - statistics.mean).abs().max()
    assert found.cache[1][1] == approx(values.abs().max().item())
    assert torch.equal(model(ids[None]).logits, before) and "forward" not in vars(layer.mlp.up_proj)


def test_calibration_reads_a_field_of_the_users_file(tiny, tmp_path):
    cell, path = Cell(model=Model(str(tiny()))), tmp_path / "notes.jsonl"
    path.write_text("\n".join(json.dumps({"id": "x", "body": f"Note {n} on the tides."}) for n in range(99)))
    passages = read_passages(cell, str(path), "body", 300, load_config(cell.model))
    assert [len(passage) for passage in passages] == [256, 44]
    assert load_tokenizer(cell.model).decode(passages[0]).startswith("Note 0 on the tides.\nNote 1")
    assert Fused(quant="fp8", calibration=str(path)).inputs() == [str(path)]


def test_a_calibration_file_with_no_usual_field_names_the_key_that_chooses_one(tiny, tmp_path):
    cell, path = Cell(model=Model(str(tiny()))), tmp_path / "notes.jsonl"
    path.write_text(json.dumps({"id": "x", "body": "A note on the tides."}))
    with pytest.raises(BadInput, match=r"with backend\.calibration_field"):
        read_passages(cell, str(path), None, 300, load_config(cell.model))


def test_a_copy_of_the_scoring_text_is_noticed_in_a_script_with_no_spaces(tiny, tmp_path):
    text, path = "".join(map(chr, range(0x4E00, 0x5200))), tmp_path / "copy.txt"
    path.write_text(text, encoding="utf-8")
    cell = Cell(model=Model(str(tiny())), fidelity=Fidelity(text=text))
    with pytest.raises(BadInput, match="share a passage"):
        read_passages(cell, str(path), None, 32, load_config(cell.model))


def test_calibrating_on_the_scoring_text_is_refused(tiny, tmp_path):
    cell, path = Cell(model=Model(str(tiny()))), tmp_path / "copy.txt"
    path.write_text("An opening line.\n" + builtin("scoring")[200:600])
    with pytest.raises(BadInput, match="share a passage"):
        Fused(quant="int4", calibration=str(path)).check(cell, load_config(cell.model))
    cell.fidelity = Fidelity(text=builtin("calibration")[:500])
    with pytest.raises(BadInput, match="share a passage"):
        Fused(quant="int4").check(cell, load_config(cell.model))
