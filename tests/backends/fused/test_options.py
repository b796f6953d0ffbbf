"""What the backend refuses, and its presets through the command."""

import subprocess
import sys
from dataclasses import replace

import pytest
from transformers import AutoConfig

from harness.backends.fused import Fused
from harness.config import Capture
from harness.errors import BadInput, Unsupported
from harness.worker.configs import load_config
from tests.backends.fused.tiny import tiny_cell
from tests.conftest import SMOLLM


def test_planning_can_import_it_without_torch():
    code = "import sys, harness.backends.fused as fused; fused.Fused().validate(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int3"}, "Did you mean int"),
        ({"page_size": 48}, "page_size=48"),
        ({"quant": "int4", "group_size": 7}, "group_size=7"),
        ({"quant": "int4", "calibration_tokens": 0}, "too few"),
        ({"save_fp8": "x.safetensors"}, "fused-fp8"),
        ({"quant": "fp8", "load_fp8": "absent.safetensors"}, "is not a file"),
        ({"quant": "int8", "calibration": "text.txt"}, "would not be used"),
        ({"quant": "fp8", "calibration_field": "body"}, "Set that too"),
    ],
)
def test_a_wrong_option_is_named_while_planning(options, message):
    with pytest.raises(BadInput, match=message):
        Fused(**options).validate()


@pytest.mark.parametrize(
    ("options", "cell", "message"),
    [
        ({"paged": False}, tiny_cell("llama"), "compile needs backend.paged"),
        ({}, tiny_cell("llama", "float64"), "float64"),
        ({}, tiny_cell("llama", hidden_act="relu"), "SiLU or GELU"),
        ({}, tiny_cell("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic RoPE"),
        ({}, tiny_cell("gemma", use_bidirectional_attention=True), "bidirectional"),
        ({"quant": "int4"}, tiny_cell("llama", intermediate_size=96), "group_size=32"),
        ({}, replace(tiny_cell("llama"), capture=Capture(activations=True)), "fused-paged"),
    ],
)
def test_what_it_cannot_run_exactly_is_unsupported(options, cell, message):
    with pytest.raises(Unsupported, match=message):
        Fused(**options).check(cell, load_config(cell.model))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "phi3"])
def test_other_families_are_unsupported(kind):
    with pytest.raises(Unsupported, match=f"this is a {kind} model"):
        Fused().check(tiny_cell("llama"), AutoConfig.for_model(kind))


def test_every_rung_of_the_ladder_is_planned(cli, tiny):
    done = cli("-m", "+experiment=ladder", f"model={tiny()}", "device=cpu", "dry_run=true")
    assert done.returncode == 0, done.stderr
    rungs = ["hf-compiled", "fused-merged", "fused-paged", "fused-compiled", "fused-int8", "fused-int4", "fused-fp8-kv"]
    assert [rung for rung in rungs if rung not in done.stdout] == []


def test_real_weights_keep_their_fidelity(sweep):
    rows = sweep(f"model={SMOLLM}", "dtype=bfloat16", "backend=fused,fused-int8,fused-fp8,fused-int4")
    limits = {"fused": 0.003, "fused-int8": 0.01, "fused-fp8": 0.04, "fused-int4": 0.2}
    assert [kl < limits[backend] for backend, kl in zip(rows["backend"], rows["kl"], strict=True)] == [True] * 4
