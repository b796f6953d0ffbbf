"""Two ways to exercise the Triton kernels on a machine with no GPU."""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.backends.fused.logits import forced_logits
from tests.backends.fused.tiny import tiny_engine


def triton_kernels(*gpu):
    from harness.backends.fused.gpu.kernels import TritonKernels
    from harness.backends.fused.gpu.tilings import Gpu

    return TritonKernels(torch.device("cpu"), Gpu(*gpu))


def run_interpreted(case, dtype):
    """In a process that was started with TRITON_INTERPRET=1."""
    return case.run(triton_kernels(0, 8, 2**18), dtype).numpy()


def interpreted_logits(cell, request):
    return forced_logits(tiny_engine(cell, triton_kernels(0, 8, 2**18)), request).numpy()


def compile_for(gpu, case, dtype):
    """The case's kernels, compiled to machine code and not run."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled = []

    def only_compile(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu[0], 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "__getitem__", only_compile),
    ):
        case.run(triton_kernels(*gpu), dtype)
    return compiled
