"""The engine against plain transformers."""

import gc
from pathlib import Path

import pytest
import torch

from harness.backends.engine import TransformersEngine
from harness.backends.fused import Fused
from harness.backends.fused.cache import CacheFormat, PagedCache
from harness.backends.fused.instructions import kernels_for
from harness.config import Cell, Model
from tests.backends.fused.logits import forced_logits, plain_logits, relative_error
from tests.backends.fused.tiny import ALL_OFF, SHAPES, make_request, tiny_cell, tiny_engine, tiny_model, tiny_world

RUNGS = {
    "nothing": ALL_OFF,
    "merged": ALL_OFF | {"merge": True},
    "paged alone": ALL_OFF | {"paged": True},
    "paged": {"compile": False, "graph": False},
    "compiled": {"graph": False},
    "everything": {},
}
UNEQUAL = [37, 5, 16, 1]  # with pages of 16 and 30 new tokens, each crosses a boundary at another step


def generate(engine, request, seed=0):
    marks = []
    torch.manual_seed(seed)
    with torch.no_grad():
        tokens = engine.generate(request, lambda: marks.append(None))
    assert len(marks) == tokens.shape[1]
    return tokens


def plain_generate(cell, request, seed=0):
    return generate(TransformersEngine(tiny_model(cell), None), request, seed)


@pytest.mark.parametrize("family", SHAPES)
def test_float32_gives_transformers_greedy_tokens_on_every_rung(family):
    cell, request = tiny_cell(family), make_request(UNEQUAL, 30)
    tokens, logits = plain_generate(cell, request), plain_logits(tiny_model(cell), request)
    assert len(tokens.unique()) > 20  # a model stuck on one token would prove little
    for rung, switches in RUNGS.items():
        engine = tiny_engine(cell, **switches)
        assert torch.equal(generate(engine, request), tokens), rung
        assert relative_error(forced_logits(engine, request), logits) < 1e-5, rung
        assert torch.equal(generate(engine, make_request(UNEQUAL[:1], 30)), tokens[:1]), rung  # no padding


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
@pytest.mark.parametrize("compile", [True, False])
def test_a_prefill_cut_into_passes_gives_the_same_logits(family, compile):
    cell, request, kernels = tiny_cell(family), make_request([150, 3, 77], 3), kernels_for(torch.device("cpu"))
    kernels.most_rows = 50
    found = forced_logits(tiny_engine(cell, kernels, compile=compile, page_size=32), request)
    assert relative_error(found, plain_logits(tiny_model(cell), request)) < 1e-5


def test_one_engine_takes_any_shapes_and_rebuilds_nothing_for_one_that_it_has_seen(monkeypatch):
    cell = tiny_cell("llama")
    engine, model = tiny_engine(cell), tiny_model(cell)
    requests = [make_request(*shape) for shape in [([9], 1), ([40, 3], 20), ([1], 2), ([300], 5), ([1, 1, 2], 40)]]
    for _ in range(2):
        for request in requests:
            assert relative_error(forced_logits(engine, request), plain_logits(model, request)) < 1e-5
        monkeypatch.setattr(engine.steps, "_build_decoder", lambda batch: pytest.fail("built inside a sample"))


@pytest.mark.parametrize(
    "sampling",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.8},
        {"do_sample": True, "min_p": 0.1, "typical_p": 0.6, "repetition_penalty": 1.3},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
    ],
    ids=str,
)
def test_a_seed_gives_the_tokens_that_transformers_samples(sampling):
    cell, request = tiny_cell("llama"), make_request([20, 7], 24, sampling=sampling)
    tokens = generate(tiny_engine(cell), request, seed=5)
    assert torch.equal(tokens, plain_generate(cell, request, seed=5))
    assert not torch.equal(tokens, plain_generate(cell, make_request([20, 7], 24)))


def test_generation_ends_when_the_last_sequence_meets_a_stop_id():
    cell = tiny_cell("llama")
    endless = plain_generate(cell, make_request([20, 7], 24))
    request = make_request([20, 7], 24, stop_ids=(endless[0, 3].item(), endless[1, 9].item()))
    steps = plain_generate(cell, request).shape[1]
    assert steps <= 10 and torch.equal(generate(tiny_engine(cell), request), endless[:, :steps])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gemma", "qwen2"])
def test_16_bits_are_no_further_from_exact_than_transformers_is(family, dtype):
    cell, request = tiny_cell(family, dtype), make_request([30, 11], 8)
    exact = plain_logits(tiny_model(cell).float(), request)
    theirs = relative_error(plain_logits(tiny_model(cell), request), exact)
    assert relative_error(forced_logits(tiny_engine(cell), request), exact) <= theirs


@pytest.mark.parametrize("rung", ["nothing", "paged"])
def test_uncompiled_modules_run_their_hooks(rung):
    engine, widths = tiny_engine(tiny_cell("llama"), **RUNGS[rung]), []
    engine.model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *call: widths.append(call[2].shape[1:]))
    generate(engine, make_request([6], 3))
    assert widths == [(6, 32), (1, 32), (1, 32)]


@pytest.mark.parametrize("rung", ["merged", "paged", "everything"])
def test_replaced_weights_leave_no_checkpoint_mapped_to_count_in_peak_memory(tmp_path, rung):
    tiny_model(tiny_cell("ragged")).save_pretrained(tmp_path)
    cell, backend = Cell(model=Model(str(tmp_path)), dtype="float32", device="cpu"), Fused(**RUNGS[rung])
    engine = backend.prepare(backend.load(cell, tiny_world(cell)), cell, tiny_world(cell))
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert engine.facts.weight_bytes > 0  # the engine is still alive


def test_sequences_hold_only_the_pages_that_they_need_and_share_none():
    cache = PagedCache(CacheFormat(1, 1, 16, 16, torch.float32), 6, 3, 48, torch.device("cpu"))
    cache.assign([33, 16, 17])
    assert [cache.table[row, :pages].tolist() for row, pages in enumerate([3, 1, 2])] == [[0, 3, 5], [1], [2, 4]]
    with pytest.raises(ValueError, match="do not fit"):
        cache.assign([33, 17, 17])
