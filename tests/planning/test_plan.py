"""What planning works out, and refuses, before any weights load."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from harness.errors import BadInput


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_presets_have_their_published_sizes_and_need_no_network(sweep, monkeypatch):
    monkeypatch.setattr("harness.checkpoints.sources._download", None)
    plan = sweep("model=glob(*)", "model.weights=random", "dtype=bf16", "fidelity.enabled=true", "dry_run=true")
    billions = dict(zip(plan["cell"].str.split("/").str[-1], plan["reference_memory_bytes"] / 4e9, strict=True))
    expected = {"gemma-7b": 8.54, "Llama-2-7b-hf": 6.74, "Meta-Llama-3-8B": 8.03, "Meta-Llama-3-70B": 70.55}
    assert billions == pytest.approx(expected | {"mpt-7b": 6.65, "SmolLM2-135M-Instruct": 0.1345}, rel=2e-3)
    assert (plan["memory_bytes"] / plan["reference_memory_bytes"]).between(0.5, 0.51).all()


def test_a_dry_run_writes_nothing_and_ids_follow_the_work_alone(sweep, tiny, tmp_path):
    common = (f"model={tiny()}", "dry_run=true", f"output={tmp_path}/table")
    assert sweep(*common, "label=a,b", "measure.repeats=1,2", "fidelity.enabled=true,false")["cell_id"].nunique() == 1
    assert sweep(*common, "seed=1,2", "threads=1,2", "workload.new_tokens=1,2")["cell_id"].nunique() == 8
    assert len(sweep(*common, "dtype=fp32,float32")) == 1
    assert not (tmp_path / "table").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["workload.prompt_tokens=8,250"], r"plus workload.new_tokens=8 exceeds this model's 256 positions"),
        (["workload.prompt=" + "word " * 300], "workload.prompt: .* exceeds this model's 256"),
        (["+model.config.hiden_size=8"], "Did you mean hidden_size"),
        (["model.tokenizer=EleutherAI/pythia-70m"], "only 512 tokens"),
        (["fidelity.text=too short"], "at least 176"),
        (["fidelity.reference=EleutherAI/pythia-70m"], "another vocabulary"),
        (["placement.device_map=auto", "placement.no_split=[LlamaLayer]"], "Did you mean LlamaDecoderLayer"),
        (["placement.device_map={model:cpu}"], "gives lm_head.weight no device"),
        (["backend=bigdl", "device=cuda"], "does not run on cuda"),
        (["capture.modules=*.mlp"], "Add capture=activations"),
        (["output=/proc/table"], "cannot be written"),
    ],
)
def test_a_cell_that_cannot_work_stops_the_sweep_before_it_starts(sweep, tiny, tmp_path, overrides, message):
    with pytest.raises(BadInput, match=message):
        sweep(f"model={tiny()}", f"output={tmp_path}/table", *overrides)
    assert not (tmp_path / "table").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_never_replaced_by_the_cpu(sweep, tiny):
    with pytest.raises(BadInput, match="no GPU"):
        sweep(f"model={tiny()}", "device=cuda")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, model_type="bert"), "only decoder-only"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), "quantised with gptq"),
        (lambda folder: (folder / "config.json").unlink(), "not a transformers checkpoint"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"), "no weights in a form"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "is truncated"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_checkpoint_that_we_cannot_load_says_why(sweep, copy, damage, message):
    damage(copy)
    with pytest.raises(BadInput, match=message):
        sweep(f"model={copy}")


def test_a_conversation_that_the_template_refuses_is_named_by_its_line(sweep, copy, tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}Hi"
    (copy / "chat_template.jinja").write_text(template)
    records = [{"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "system")]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(BadInput, match=r"p\.jsonl line 2: .*No system role"):
        sweep(f"model={copy}", f"workload.file={tmp_path}/p.jsonl")


def test_a_tied_head_that_is_sharded_needs_memory_of_its_own(sweep, tiny):
    model = tiny(tie_word_embeddings=True)
    one, two = sweep(f"model={model}", "backend=deepspeed", "ranks=1,2", "dry_run=true")["memory_bytes"]
    embedding, norms = 4 * 512 * 256, 4 * 5 * 256
    assert two == embedding + norms + (one - norms) / 2


def test_missing_weights_are_never_filled_with_random_ones(sweep, tiny):
    row = sweep(f"model={tiny()}", "+model.config.num_hidden_layers=3").iloc[0]
    assert row["status"] == "failed" and "no weights of the right shape for model.layers.2" in row["error"]


def test_remote_code_runs_only_when_asked(sweep, copy, tmp_path):
    ran = tmp_path / "ran"
    (copy / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(copy, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(BadInput, match="trust_remote_code=true"):
        sweep(f"model={copy}")
    assert not ran.exists()
    assert list(sweep(f"model={copy}", "model.trust_remote_code=true")["status"]) == ["ok"]
    assert ran.exists()


@pytest.mark.parametrize(("code", "message"), [("GatedRepo", "is gated"), ("RepoNotFound", "nor a model on the hub")])
def test_a_gated_or_missing_model_gets_a_short_message(cli, tmp_path, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        done = cli("model=some/model", cwd=tmp_path, env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"})
        hub.shutdown()
    assert done.returncode == 2 and message in done.stderr
    assert len(done.stderr.splitlines()) <= 4 and not list(tmp_path.iterdir())
