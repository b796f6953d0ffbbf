import json
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache

from harness.capture.recording import check
from harness.capture.verdict import diff
from harness.config import Capture, Cell
from harness.errors import BadInput
from tests.capture.captures import FORCED, IDS, capture


def tensors_of(folder):
    return load_file(folder / "rank0.safetensors")


def metadata_of(folder):
    with safe_open(folder / "rank0.safetensors", "pt") as file:
        return {key: json.loads(text) for key, text in file.metadata().items() if key != "format"}


def folders_of(rows):
    assert set(rows.status) == {"ok"}, list(rows.error)
    return [Path(json.loads(row.config)["output"]) / row.capture for row in rows.itertuples()]


@pytest.fixture
def captured(sweep, tiny):
    """`captured(*overrides)` gives the capture folders of a real sweep, in the order of its overrides."""

    def run(*overrides, model=None):
        return folders_of(sweep(f"model={model or tiny()}", "capture=full", "fidelity.enabled=false", *overrides))

    return run


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_float64_captures_of_two_processes_equal_each_other_and_plain_hooks(captured, tiny):
    threads = f"threads={torch.get_num_threads()}"  # the order of a sum, and so its last bit, depends on it
    first, second = (captured("dtype=float64", "capture.steps=3", threads)[0] for _ in range(2))
    tensors, metadata = tensors_of(first), metadata_of(first)
    assert_identical(tensors, tensors_of(second))
    assert {"prompts", "config", "revision", "environment"} <= metadata.keys()

    model, seen = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float64), defaultdict(list)
    for name, module in model.named_modules():
        if name.endswith(("proj", "norm", "mlp", "act_fn", "embed_tokens")):
            module.register_forward_hook(lambda _, args, output, name=name: seen[name].append((args[0], output)))
    cache = DynamicCache()
    with torch.no_grad():
        for ids in (torch.tensor(metadata["input_ids"]), *torch.tensor(metadata["tokens"])[:, :2].split(1, 1)):
            model(ids, cache=cache)
    assert len(seen) == 24
    for name, steps in seen.items():
        keys = [(f"step{step}/{name}/call0/input/0", f"step{step}/{name}/call0/output") for step in range(3)]
        assert_identical([(tensors[given], tensors[returned]) for given, returned in keys], steps)


def test_an_offloaded_capture_equals_one_in_memory(captured, tiny):
    model = tiny(tie_word_embeddings=True)
    (in_memory,) = captured(model=model)
    (offloaded,) = captured("+placement.max_memory={cpu:100KB}", model=model)
    tensors = tensors_of(offloaded)
    assert_identical(tensors, tensors_of(in_memory))
    stored = load_file(model / "model.safetensors")
    assert_identical({name: tensors[f"weights/{name}"] for name in stored}, stored)
    assert "weights/lm_head.weight" not in tensors
    assert metadata_of(offloaded)["weights"]["lm_head.weight"] == "weights/model.embed_tokens.weight"


def test_an_fp8_checkpoint_is_captured_with_its_dequantised_weights(captured, tiny, tmp_path):
    model, name = shutil.copytree(tiny(), tmp_path / "fp8"), "model.layers.0.mlp.up_proj.weight"
    weights, scale = load_file(model / "model.safetensors"), torch.tensor([2.0**-9])
    codes = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights | {name: codes, f"{name}_scale": scale}, model / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (model / "config.json").write_text(json.dumps(config))
    (folder,) = captured("dtype=float64", model=model)
    assert_identical(tensors_of(folder)[f"weights/{name}"], codes.double() * scale)
    assert diff(captured()[0], folder)["first_divergence"] == name.removesuffix(".weight")


def test_captures_compare_across_backends_and_ranks(captured):
    (plain,), (sharded,), (quantized,) = captured(), captured("backend=deepspeed", "ranks=2"), captured("backend=bigdl")
    result = diff(sharded, plain)
    modules = {record["module"]: record for record in result["modules"]}
    assert result["first_divergence"] is None
    assert modules["model.layers.1.mlp.up_proj"]["reason"] == "sharded differently"
    assert modules["model.layers.1.mlp.down_proj"]["relative"] < 1e-5
    assert all(record["comparable"] for record in diff(sharded, sharded)["modules"])
    assert diff(quantized, plain)["first_divergence"] == "model.layers.0.self_attn.q_proj"


def test_a_backend_that_merges_batch_and_positions_is_still_comparable(captured):
    (plain,), (fused,) = (captured(f"backend={name}", "workload.batch_size=2") for name in ("hf", "fused-paged"))
    result = diff(plain, fused)
    assert result["first_divergence"] is None
    assert next(r["relative"] for r in result["modules"] if r["module"] == "model.layers.1.mlp.down_proj") < 1e-5


class Awkward(torch.nn.Module):
    def forward(self, x, *, extras):
        return x.mul_(2), {"deep": [extras["shift"] + 1, None]}


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Awkward()

    def forward(self, x):
        for _ in range(2):
            x, _ = self.inner(x, extras={"shift": torch.ones(1)})
        return x


def test_repeated_calls_keywords_nesting_and_changes_in_place_are_all_kept(load, tmp_path):
    model = load()
    model.model.norm = Twice()
    folder = capture(model, tmp_path, modules=["model.norm*", "(model)"])
    tensors, inner = tensors_of(folder), "step1/model.norm.inner"
    start = tensors["step1/model.norm/call0/input/0"]
    assert_identical([tensors[f"{inner}/call{call}/input/0"] for call in (0, 1)], [start, start * 2])
    assert_identical(tensors[f"{inner}/call1/output/0"], start * 4)
    assert [tensors[f"{inner}/call0/{path}"].item() for path in ("input/extras/shift", "output/1/deep/0")] == [1, 2]
    assert tensors["step1/(model)/call0/input/input_ids"].flatten().tolist() == [FORCED[0]] * 2
    assert_identical(tensors["step1/(model)/call0/output/logits"][:, -1], tensors["step1/(logits)/call0/output"])
    order = [call["module"] for call in metadata_of(folder)["calls"]]
    assert order == ["(model)", "model.norm", "model.norm.inner", "model.norm.inner", "(logits)"] * 2
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore")
def test_a_traced_or_compiled_graph_is_reported_as_missing(load, tmp_path):
    model = load()
    plain = capture(model, tmp_path / "plain")
    first, second = model.model.layers
    first.mlp = torch.jit.trace(first.mlp, torch.zeros(2, 12, 256))
    second.mlp.forward = torch.compile(second.mlp.forward, backend="eager", fullgraph=True)
    hidden = capture(model, tmp_path / "hidden")
    (warning,) = metadata_of(hidden)["missing"]
    assert "lacks 6 of" in warning
    assert "model.layers.0.mlp" in warning
    result = diff(plain, hidden)
    assert (result["first_divergence"], result["subject"]["missing"]) == (None, [warning])


def test_a_glob_that_matches_nothing_or_a_capture_beyond_the_disk_is_refused(load, tmp_path):
    def cell(**options):
        return Cell(dtype="float32", capture=Capture(activations=True, **options))

    model = load()
    with pytest.raises(BadInput, match=r"(?s)matches no module.*Did you mean \*q_proj"):
        check(model, cell(modules=["*.mlp", "q_proj"]), 1, 8, tmp_path)
    with pytest.raises(BadInput, match="too many"):
        check(model, cell(steps=10**5), 1, 8, tmp_path)
    # The estimate is a lower bound, within a factor of two.
    size = sum(tensor.nbytes for tensor in tensors_of(capture(model, tmp_path / "real")).values())
    batch = len(IDS) * shutil.disk_usage(tmp_path).free // size
    check(model, cell(), int(batch * 0.9), IDS.shape[1], tmp_path / "new" / "folder")
    with pytest.raises(BadInput, match="GB free"):
        check(model, cell(), batch * 2, IDS.shape[1], tmp_path / "new" / "folder")


def test_a_killed_capture_never_looks_complete(tiny, tmp_path):
    script = f"""
import os
from transformers import AutoModelForCausalLM
from tests.capture.captures import capture
model = AutoModelForCausalLM.from_pretrained({str(tiny())!r})
model.lm_head.register_forward_hook(lambda *_: os.kill(os.getpid(), 9))
capture(model, {str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    for path in (tmp_path, left):
        with pytest.raises(BadInput, match="incomplete"):
            diff(path, path)
    with pytest.raises(BadInput, match="not a safetensors file"):
        diff(*[left.rename(tmp_path / "rank0.safetensors")] * 2)
