"""On a GPU: each kernel against its CPU counterpart, and the engine against plain transformers."""

import pytest
import torch

from harness.backends.engine import TransformersEngine
from harness.backends.fused.instructions import kernels_for
from tests.backends.fused.cases import CASES, Attention, Product
from tests.backends.fused.logits import forced_logits, plain_logits, relative_error
from tests.backends.fused.tiny import SHAPES, make_request, tiny_cell, tiny_engine, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU, CPU = torch.device("cuda"), torch.device("cpu")
# Real sizes take other tilings than small ones do.
LARGE = [
    *(
        case
        for quant in (None, "fp8", "int8", "int4")
        for case in (
            Product(quant, 1, outputs=1024, inputs=14336, add=True),
            Product(quant, 64, outputs=3072, inputs=8192, add=True),
            Product(quant, 1100, outputs=4096, inputs=1024, norm=True, gate="silu"),
        )
    ),
    Attention((2100,), heads=8, group=4, head_dim=128, page_size=64),
    Attention((200,) * 20, heads=16, head_dim=256, page_size=64),
    Attention((200,) * 20, heads=16, head_dim=256, page_size=64, fp8_cache=True),
]


def never():
    pass


@pytest.mark.parametrize("case", CASES + LARGE, ids=repr)
def test_each_kernel_matches_its_cpu_counterpart_in_bfloat16(case):
    found = case.run(kernels_for(GPU), torch.bfloat16, GPU)
    assert relative_error(found, case.run(kernels_for(CPU), torch.bfloat16)) < 0.012  # a few of bfloat16's roundings


@pytest.mark.parametrize("case", [case for case in CASES if getattr(case, "quant", None) == "fp8"], ids=repr)
def test_emulated_fp8_matches_pytorch(case):
    kernels = kernels_for(GPU)
    kernels.native_fp8 = False
    assert relative_error(case.run(kernels, torch.float16, GPU), case.expected(torch.float16)) < 2e-3


@pytest.mark.parametrize("family", SHAPES)
def test_float32_gives_transformers_greedy_tokens(family):
    cell, request = tiny_cell(family, device="cuda"), make_request([37, 5, 16, 1], 30, "cuda")
    expected = TransformersEngine(tiny_model(cell), None).generate(request, never)
    assert torch.equal(tiny_engine(cell).generate(request, never), expected)


@pytest.mark.parametrize("off", ["graph", "compile", "device_sampling", "run_ahead"])
def test_a_switch_changes_no_token_and_no_stop(off):
    cell = tiny_cell("qwen2", device="cuda")
    plain = TransformersEngine(tiny_model(cell), None)
    stop = plain.generate(make_request([20], 12, "cuda"), never)[0, 7].item()
    request = make_request([20], 30, "cuda", stop_ids=(stop,))
    for engine in (tiny_engine(cell), tiny_engine(cell, **{off: False})):
        assert torch.equal(engine.generate(request, never), plain.generate(request, never))


def test_graphs_stay_right_as_the_cache_grows():
    cell = tiny_cell("llama", device="cuda")
    engine, model = tiny_engine(cell), tiny_model(cell)
    for lengths in ([9], [40, 3], [9], [300], [40, 3]):
        request = make_request(lengths, 20, "cuda")
        assert relative_error(forced_logits(engine, request), plain_logits(model, request)) < 1e-4


def test_sampling_matches_transformers_and_never_waits_for_the_gpu():
    cell = tiny_cell("llama", device="cuda")
    request = make_request([20, 7], 16, "cuda", sampling={"do_sample": True, "temperature": 0.8, "top_p": 0.9})
    torch.manual_seed(3)
    plain, engine = TransformersEngine(tiny_model(cell), None), tiny_engine(cell)
    torch.manual_seed(3)
    expected = plain.generate(request, never)
    engine.generate(request, never)
    torch.manual_seed(3)
    try:
        found = engine.generate(request, lambda: torch.cuda.set_sync_debug_mode("error"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)


@pytest.mark.parametrize("quant", [None, "int8", "int4", "fp8"])
def test_a_replayed_step_gives_the_same_bits_as_one_launched_kernel_by_kernel(quant):
    """Kernels overlap only in a graph, so a missing wait would show here."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    cell, request = tiny_cell("llama", "bfloat16", "cuda", **sizes), make_request([150], 100, "cuda")
    replayed, launched = (
        forced_logits(tiny_engine(cell, quant=quant, graph=graph), request) for graph in (True, False)
    )
    assert torch.equal(replayed, launched)
