"""Each device's kernels against plain PyTorch. Triton's run in its interpreter."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest.mock import patch

import llvmlite.binding as llvm
import pytest
import torch

from harness.backends.fused.cpu import kernels as cpu_kernels
from harness.backends.fused.cpu import machine
from harness.backends.fused.cpu.tiles import PAIRED, Tiles, host_tiles
from harness.backends.fused.formats import Matrix
from harness.backends.fused.instructions import kernels_for
from harness.backends.fused.projections import Projection
from tests.backends.fused.cases import CASES, Attention, Product
from tests.backends.fused.logits import plain_logits, relative_error
from tests.backends.fused.tiny import make_request, tiny_cell, tiny_model
from tests.backends.fused.without_gpu import compile_for, interpreted_logits, run_interpreted

CPU = torch.device("cpu")
HOPPER, AMPERE = (90, 132, 232_448), (86, 84, 101_376)  # capability, processors, shared bytes


def tolerance(case):
    """float32's rounding, except that integer weights meet inputs rounded to 16 bits."""
    return 1e-4 if getattr(case, "quant", None) in ("int8", "int4") else 5e-6


@cache
def generic_tiles(kind, group_size=0):
    return Tiles(kind, group_size, "generic", "")


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, because Triton decides whether to interpret when it is imported."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()
        yield lambda *call: torch.from_numpy(pool.submit(*call).result())


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_cpu_kernels_match_pytorch(case):
    assert relative_error(case.run(kernels_for(CPU), torch.float32), case.expected(torch.float32)) < tolerance(case)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_triton_kernels_match_pytorch(interpreter, case):
    limit = 1e-3 if getattr(case, "fp8_cache", False) else tolerance(case)  # its products are in float16
    assert relative_error(interpreter(run_interpreted, case, torch.float32), case.expected(torch.float32)) < limit


@pytest.mark.parametrize("case", [Product("int4", 7, norm=True, gate="silu"), Attention((20, 9), group=2)], ids=repr)
def test_triton_kernels_match_pytorch_in_16_bits(interpreter, case):
    assert relative_error(interpreter(run_interpreted, case, torch.float16), case.expected(torch.float16)) < 2e-3


def test_a_whole_model_on_the_triton_kernels_gives_transformers_logits(interpreter):
    cell, request = tiny_cell("qwen3"), make_request([16, 3], 3)
    found = interpreter(interpreted_logits, cell, request)
    assert relative_error(found, plain_logits(tiny_model(cell), request)) < 1e-5


@pytest.mark.parametrize(
    ("gpu", "case", "instructions"),
    [
        (HOPPER, Product("int4", 1, norm=True, gate="silu"), ["dp2a", "griddepcontrol.wait", "prefetch"]),
        (HOPPER, Product("fp8", 64, inputs=4096, add=True), ["wgmma", "e4m3"]),
        (HOPPER, Attention((5,), group=4, head_dim=128, fp8_cache=True, page_size=64), ["e4m3"]),
        (AMPERE, Product("fp8", 200), ["mma.sync"]),
    ],
)
def test_triton_kernels_compile_for_real_gpus_and_fit_their_shared_memory(gpu, case, instructions):
    pytest.importorskip("triton")
    kernels = compile_for(gpu, case, torch.bfloat16)
    assert max(kernel.metadata.shared for kernel in kernels) <= gpu[2]
    assert [name for name in instructions if not any(name in kernel.asm["ptx"] for kernel in kernels)] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_reads_16_bit_weights_exactly_and_rounds_only_its_cache(monkeypatch, dtype):
    monkeypatch.setattr(cpu_kernels, "host_prefers_pairs", lambda: False)
    product, attention = Product(None, 9, norm=True, gate="silu"), Attention((40, 7), group=2)
    assert relative_error(product.run(kernels_for(CPU), dtype), product.expected(dtype)) < 5e-6
    error = relative_error(attention.run(kernels_for(CPU), dtype), attention.expected(dtype))
    assert torch.finfo(dtype).eps / 20 < error < torch.finfo(dtype).eps


@pytest.mark.parametrize("case", [Product(None, 512, norm=True, gate="silu"), Product(None, 512, add=True)], ids=repr)
def test_a_long_prefill_multiplies_in_bfloat16_only_where_that_is_native(monkeypatch, case):
    monkeypatch.setattr(cpu_kernels, "host_prefers_pairs", lambda: False)
    for native, least, most in [(False, 0, 5e-6), (True, 1e-3, 1e-2)]:
        monkeypatch.setattr(cpu_kernels, "has_native_bfloat16", lambda _, native=native: native)
        kernels = kernels_for(CPU)
        assert least < relative_error(case.run(kernels, torch.bfloat16), case.expected(torch.bfloat16)) < most
        assert ("bfloat16" in kernels.arithmetic(None, torch.bfloat16, 1)) == native


@pytest.mark.parametrize("tiles", [host_tiles, generic_tiles])
def test_paired_tiles_round_their_inputs_to_bfloat16_and_nothing_else(monkeypatch, tiles):
    monkeypatch.setattr(cpu_kernels, "host_prefers_pairs", lambda: True)
    monkeypatch.setattr(cpu_kernels, "host_tiles", tiles)
    kernels = kernels_for(CPU)
    assert kernels.arithmetic(None, torch.bfloat16, 1) == "bfloat16"

    def error(case):
        return relative_error(case.run(kernels, torch.bfloat16), case.expected(torch.bfloat16))

    # These inputs are bfloat16 already, unless they are normed.
    for rows in (*range(1, 14), 101):
        assert error(Product(None, rows, inputs=50, gate="silu")) < 5e-6
    assert error(Product(None, 5, inputs=2304, add=True)) < 5e-6
    assert error(Product(None, 5, inputs=51, norm=True)) < 5e-6  # an odd width has no pairs, and stays in float32
    assert 1e-4 < error(Product(None, 9, norm=True)) < 4e-3

    identity = Projection(Matrix(torch.eye(64, dtype=torch.bfloat16)))
    identity.use(kernels)
    values = torch.randn(7, 64, generator=torch.Generator().manual_seed(0))
    values[0, :2] = 1 + torch.tensor([1, 3]) / 256  # ties
    assert torch.equal(identity(values), values.bfloat16().float())
    values[3, 5] = torch.nan
    assert identity(values).isnan().any(1).tolist() == [row == 3 for row in range(7)]


@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_tiles_need_no_particular_instruction_set(monkeypatch, quant):
    monkeypatch.setattr(cpu_kernels, "host_prefers_pairs", lambda: False)
    monkeypatch.setattr(cpu_kernels, "host_tiles", generic_tiles)
    case = Product(quant, 11, norm=True)
    assert relative_error(case.run(kernels_for(CPU), torch.bfloat16), case.expected(torch.bfloat16)) < tolerance(case)


@pytest.mark.skipif("x86_64" not in llvm.get_process_triple(), reason="needs LLVM's x86 target")
@pytest.mark.parametrize("kind", ["bfloat16", PAIRED, "float8_e4m3fn", "int8", "int4"])
def test_tiles_compile_for_avx512(kind):
    addresses = Tiles(kind, 64, "cooperlake", "+avx512bw,+avx512bf16").addresses
    assert len(addresses) >= 8 and addresses.all()


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("launch", [None, machine.launch_on_python_threads])
def test_threads_change_no_bit(monkeypatch, threads, launch):
    cases = [Product("int4", 101, norm=True, gate="silu"), Attention((70, 1, 16), group=3)]
    expected = [case.run(kernels_for(CPU), torch.float32) for case in cases]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    if launch:
        monkeypatch.setattr(cpu_kernels, "launcher", lambda: launch)
    for case, bits in zip(cases, expected, strict=True):
        assert torch.equal(case.run(kernels_for(CPU), torch.float32), bits)
