"""Saving FP8 weights, and loading them again."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.backends.fused import Fused, preparing
from harness.config import Cell, Model
from harness.errors import BadInput
from harness.worker import loading
from harness.worker.configs import load_config
from tests.backends.fused.logits import forced_logits, plain_logits, relative_error
from tests.backends.fused.tiny import make_request, tiny_cell, tiny_world

VERSION_1 = Path(__file__).parents[2] / "fixtures" / "v1" / "fp8.safetensors"
VERSION_1_CELL = tiny_cell("qwen2", "float32", hidden_size=32, intermediate_size=48, vocab_size=203)


def build(cell, **options):
    backend, world = Fused(quant="fp8", calibration_tokens=options.pop("tokens", 64), **options), tiny_world(cell)
    backend.validate()
    backend.check(cell, load_config(cell.model))
    return backend.prepare(backend.load(cell, world), cell, world)


@pytest.mark.parametrize("family", ["qwen2", "gemma"])
def test_a_saved_file_gives_the_same_logits_with_no_calibration_and_no_16_bit_weights(
    tiny, tmp_path, monkeypatch, family
):
    cell, request = Cell(model=Model(str(tiny(family))), dtype="bfloat16", device="cpu"), make_request([20, 6], 5)
    path = str(tmp_path / "new" / "fp8.safetensors")
    saved = build(cell, save_fp8=path, fp8_cache=True)
    monkeypatch.setattr(preparing, "calibrate", lambda *_: pytest.fail("it calibrated"))
    monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("it read the checkpoint"))
    loaded = build(cell, load_fp8=path, fp8_cache=True)
    assert torch.equal(forced_logits(loaded, request), forced_logits(saved, request))
    assert loaded.facts == saved.facts
    wide = {name for name, tensor in load_file(path).items() if tensor.ndim == 2 and tensor.itemsize > 1}
    assert wide == {"model.embed_tokens.weight", "cache_scales"}


def test_version_1_still_opens_and_computes_what_its_format_says():
    stored, request = load_file(VERSION_1), make_request([20, 6], 5)
    model = loading.load_model(VERSION_1_CELL, tiny_world(VERSION_1_CELL))
    model.load_state_dict({name: stored[name].float() for name in model.state_dict()})

    def layer(name):
        weight, scales, bias, shift, scale = (
            stored[f"{name}.{part}"].float()
            for part in ("weight", "weight_scale", "bias", "input_shift", "input_scale")
        )
        return lambda x: (
            ((x - shift) / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() @ weight.T * scale * scales + bias
        )

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = layer(name)
    found = forced_logits(build(VERSION_1_CELL, load_fp8=str(VERSION_1)), request)
    assert (
        relative_error(found, plain_logits(model, request)) < 0.02
    )  # an input on a rounding boundary may go either way


def test_only_a_file_from_the_same_weights_and_calibration_is_replaced(tmp_path):
    cell, ours, theirs = tiny_cell("llama"), tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    save_file({"precious": torch.ones(3)}, theirs)
    for _ in range(2):
        build(cell, save_fp8=str(ours))
    before = {path: path.read_bytes() for path in (ours, theirs)}
    for path, other_cell, tokens in [(theirs, cell, 64), (ours, replace(cell, seed=1), 64), (ours, cell, 32)]:
        with pytest.raises(BadInput, match="exists, and was not made from these weights"):
            build(other_cell, save_fp8=str(path), tokens=tokens)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_is_not_this_models_is_refused(tiny, tmp_path):
    cell, path = Cell(model=Model(str(tiny())), dtype="float32", device="cpu"), tmp_path / "fp8.safetensors"
    build(cell, save_fp8=str(path))
    with pytest.raises(BadInput, match="made from other weights"):
        build(replace(cell, model=Model(str(tiny(initializer_range=0.05)))), load_fp8=str(path))
    with pytest.raises(BadInput, match=r"has no model\.layers\.0\.mlp"):
        build(tiny_cell("qwen2", hidden_size=32), load_fp8=str(VERSION_1))
    with pytest.raises(BadInput, match=r"not written by backend\.save_fp8"):
        build(cell, load_fp8=str(tiny() / "model.safetensors"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadInput, match="truncated"):
        build(cell, load_fp8=str(path))
    save_file({"future": torch.ones(1)}, path, {"harness_fp8_version": "2"})
    with pytest.raises(BadInput, match="format version 2"):
        build(cell, load_fp8=str(path))
