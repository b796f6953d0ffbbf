"""What every library backend promises, on real ranks."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from harness.errors import Unsupported
from tests import plain
from tests.conftest import SMOLLM

UNEQUAL = ["The river", "A baker mixes flour with water and salt, and", "Why do bees dance?"]
PROMPTS = f"workload.prompt={json.dumps(UNEQUAL)}"
UNSCORED = "fidelity.enabled=false"
ALONE_AND_PADDED = (PROMPTS, "workload.batch_size=1,3", UNSCORED)
SCORED_AT_ONCE = "workload.batch_size=4"  # one call holds all the passages, and repeats the first prompt


@pytest.mark.parametrize(
    ("backend", "ranks"), [("hf", 1), ("hf", 2), ("hf", 4), ("deepspeed", 1), ("deepspeed", 2), ("deepspeed", 4)]
)
def test_float32_gives_the_tokens_of_plain_transformers(sweep, tiny, backend, ranks):
    rows = sweep(f"model={tiny()}", f"backend={backend}", f"ranks={ranks}", *ALONE_AND_PADDED)
    expected = plain.greedy(tiny(), UNEQUAL, 8)
    assert [plain.token_lists(row) for _, row in rows.iterrows()] == [expected, expected]
    parallel = "none" if ranks == 1 else "replica" if backend == "hf" else "tensor"
    assert rows[["status", "ranks", "parallel"]].values.tolist() == [["ok", ranks, parallel]] * 2
    assert list(rows["sharded_fraction"]) == [float(parallel == "tensor")] * 2


@pytest.mark.parametrize("family", ["gemma", "gpt_neox", "mpt", "qwen2"])
def test_other_families_shard_exactly(sweep, tiny, family):
    row = sweep(f"model={tiny(family)}", "backend=deepspeed", "ranks=2", PROMPTS, SCORED_AT_ONCE).iloc[0]
    assert plain.token_lists(row)[:3] == plain.greedy(tiny(family), UNEQUAL, 8)
    assert row["kl"] < 1e-6


def test_a_real_model_shards_exactly(sweep):
    row = sweep("backend=deepspeed", "ranks=2", PROMPTS, SCORED_AT_ONCE).iloc[0]
    assert plain.token_lists(row)[:3] == plain.greedy(SMOLLM, UNEQUAL, 8)
    assert row["kl"] < 1e-6


@pytest.mark.parametrize("ranks", [1, 2])
def test_ipex_fuses_layers_and_gives_the_same_tokens(sweep, tiny, ipex, ranks):
    model = tiny(rope_theta=50.0)  # saved in a form that transformers 4 would ignore
    row = sweep(f"model={model}", "backend=ipex", f"ranks={ranks}", PROMPTS, SCORED_AT_ONCE).iloc[0]
    environment = json.loads(row["environment"])
    assert plain.token_lists(row)[:3] == plain.greedy(model, UNEQUAL, 8) != plain.greedy(tiny(), UNEQUAL, 8)
    assert row["kl"] < 1e-6  # on two ranks, only if its head is kept whole
    assert environment["backend"]["fused_layers"] == 2
    assert environment["versions"]["transformers"] == "4.51.3"
    assert "bigdl-llm" not in environment["versions"], "it can see our site-packages"


def test_ipex_computes_no_logits_for_the_earlier_tokens_of_a_prompt(sweep, tiny, ipex):
    model = tiny(vocab_size=2**17, hidden_size=64, intermediate_size=64)
    work = ("workload.batch_size=20", "workload.prompt_tokens=240", "workload.new_tokens=2")
    row = sweep(f"model={model}", "backend=ipex", *work, UNSCORED).iloc[0]
    assert row["peak_memory_bytes"] < 20 * 240 * 2**17 * 4


def test_ipex_refuses_a_model_that_it_would_leave_as_it_is(sweep, tiny, ipex):
    row = sweep(f"model={tiny('gpt2')}", "backend=ipex", UNSCORED).iloc[0]
    assert (row["status"], row["error"][:22]) == ("unsupported", "IPEX optimises nothing")


def test_ipex_reads_a_tokenizer_that_transformers_5_saved(sweep, tiny, ipex, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.save_pretrained(tmp_path)
    row = sweep(f"model={tiny(vocab_size=49152)}", f"model.tokenizer={tmp_path}", "backend=ipex", UNSCORED).iloc[0]
    assert list(row["outputs"]) == tokenizer.batch_decode(plain.token_lists(row), skip_special_tokens=True)


def test_a_model_too_new_for_ipex_leaves_the_rest_of_the_sweep_alone(sweep, tiny, ipex, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "smollm3", "pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    rows = sweep(f"model={folder}", "backend=ipex,hf", UNSCORED)
    assert list(rows["status"]) == ["unsupported", "ok"] and "smollm3" in rows["error"][0]


def test_compiled_transformers_never_compiles_in_a_sample(sweep, tiny):
    row = sweep(f"model={tiny()}", "backend=hf-compiled", "workload.prompt=The river", UNSCORED).iloc[0]
    assert plain.token_lists(row) == plain.greedy(tiny(), ["The river"], 8)
    assert row["warmup_s"] > 0, "measure.warmup=0 must not put the compilation in the sample"


def test_the_attention_that_ran_is_recorded(sweep, tiny):
    rows = sweep(f"model={tiny()}", "backend.attention=eager,sdpa,flash_attention_2")
    assert list(rows["status"]) == ["ok", "ok", "unsupported"]
    assert [json.loads(one)["backend"]["attention"] for one in rows["environment"][:2]] == ["eager", "sdpa"]


def test_sharding_keeps_rope_in_float32_and_never_copies_the_whole_model(sweep, tiny):
    row = sweep(f"model={tiny()}", "backend=census", "ranks=2", "dtype=bfloat16", UNSCORED).iloc[0]
    inside = json.loads(row["environment"])["backend"]
    assert (row["dtype"], row["compute_dtype"]) == ("bfloat16", "bfloat16")
    assert set(inside["buffers"].values()) == {"torch.float32"}
    assert inside["file_backed"]


def test_workers_are_lean_and_listen_on_loopback_alone(sweep, tiny):
    inside = json.loads(sweep(f"model={tiny()}", "backend=census", "ranks=2", UNSCORED)["environment"][0])["backend"]
    assert set(inside["listening"]) == {"127.0.0.1"}
    assert inside["imported"] == inside["shared_memory"] == []
    assert not inside["still_mapped"], "the whole checkpoint would count as this rank's memory"


def test_deepspeed_takes_prompts_past_its_own_default_limit(sweep, tiny):
    long = ("workload.prompt_tokens=1100", "+model.config.max_position_embeddings=2048")
    assert list(sweep(f"model={tiny()}", "backend=deepspeed", *long)["status"]) == ["ok"]


def test_what_deepspeed_cannot_run_says_why(sweep, tiny):
    with pytest.raises(Unsupported, match="cannot shard gpt2"):
        sweep(f"model={tiny('gpt2')}", "backend=deepspeed", "ranks=2")
    if not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        rows = sweep(f"model={tiny()}", "backend=deepspeed", "dtype=fp16,fp32")
        assert list(rows["status"]) == ["unsupported", "ok"]
        assert "float16" in rows["error"][0] and rows["latency_s"].isna()[0]


def test_random_weights_are_one_model_on_every_backend_and_rank_count(sweep, tiny):
    rows = sweep(
        f"model={tiny()}",
        "model.weights=random",
        "backend=hf,deepspeed",
        "ranks=1,2",
        "fidelity.enabled=true",
        SCORED_AT_ONCE,
    )
    assert len({str(plain.token_lists(row)) for _, row in rows.iterrows()}) == 1
    assert (rows["kl"] < 1e-6).all() and len(rows) == 4


def test_ranks_that_sample_stay_in_step(sweep, tiny):
    sampling = ("workload.generate.do_sample=true", "workload.stop_at_eos=true", "workload.new_tokens=40")
    rows = sweep(f"model={tiny()}", "backend=deepspeed", "ranks=1,2", "seed=1,2", *sampling, UNSCORED)
    one_rank, other_seed, two_ranks, _ = (plain.token_lists(row) for _, row in rows.iterrows())
    assert one_rank == two_ranks != other_seed
    assert not any("disagree" in text for warnings in rows["warnings"] for text in warnings)


def test_bitsandbytes_rows_are_smaller_and_scored(sweep, tiny):
    whole, int8, nf4 = (row for _, row in sweep(f"model={tiny()}", "backend=hf,hf-int8,hf-nf4").iterrows())
    assert whole["weight_bytes"] == sum(p.nbytes for p in [*plain.load(tiny()).parameters()]) + 2 * 32 * 4
    assert nf4["weight_bytes"] < int8["weight_bytes"] < whole["weight_bytes"] / 2
    assert whole["kl"] < 1e-6 < int8["kl"] < nf4["kl"] < 1
    assert (int8["quant"], nf4["quant"], nf4["quantized_fraction"]) == ("int8", "nf4", pytest.approx(0.9))

    from bitsandbytes.nn import LinearNF4

    layer = LinearNF4(256, 256, bias=False, compute_dtype=torch.float32, compress_statistics=False).to("cpu").eval()
    with torch.no_grad():
        product = layer(torch.randn(3, 256))
    rounds = torch.equal(product, product.bfloat16().float())  # it does on CPUs with AVX-512 BF16
    assert (int8["compute_dtype"], nf4["compute_dtype"]) == ("int8", "bfloat16" if rounds else "float32")
    quantized = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512)
    held = quantized // 2 + quantized // 64 * layer.weight.quant_state.absmax.itemsize
    assert nf4["weight_bytes"] == whole["weight_bytes"] - 4 * quantized + held


def test_a_bitsandbytes_checkpoint_is_labelled_as_one_and_never_passed_off_as_compiled(sweep, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=quantized, device_map="cpu")
    model.save_pretrained(folder)
    loaded, compiled = sweep(f"model={folder}", "backend=hf,hf-compiled", "fidelity.enabled=false").itertuples()
    assert (loaded.status, loaded.quant, compiled.status) == ("ok", "nf4", "unsupported")
