"""Tiny real checkpoints, and ways to run the harness on them."""

import gc
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
PLUGINS = ROOT / "tests" / "plugins"
QUICK = ("device=cpu", "dtype=float32", "measure.warmup=0", "measure.repeats=1", "workload.new_tokens=8")

# Tests share the cores with each other's ranks, and OpenMP's spinning would slow them all many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"

_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"vocab_size": 512, "max_position_embeddings": 256, "initializer_range": 0.08}
_SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 24},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 64},
    "gemma": {"num_key_value_heads": 4, "head_dim": 64},
    "gpt_neox": {},
    "gpt2": {},
    "mpt": {"max_seq_len": 256},
}


def pytest_unconfigure():
    gc.unfreeze()  # commands that ran in this process froze Triton's objects too, which it would report as leaks


@cache
def _tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from harness.texts import builtin

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([builtin("prompts")], 512, special_tokens=["<end>"], show_progress=False)
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}[assistant]"
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>", chat_template=template)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a seeded two-layer checkpoint with a tokenizer. Do not change it."""

    @cache
    def save(family="llama", **changes):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        folder = tmp_path_factory.mktemp(family)
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **(_SHAPE | _FAMILIES[family] | changes))
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def cli():
    """`cli(*words)` runs the command in a real process, and returns it finished."""

    def run(*words, cwd=None, env=None):
        command = [sys.executable, "-m", "harness", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}))

    return run


@pytest.fixture(scope="session")
def shared_ranks():
    from harness.supervising.ranks import Ranks

    shared = Ranks(None)
    yield shared
    shared.close(0)


@pytest.fixture(scope="session")
def sweep(shared_ranks, tmp_path_factory):
    """`sweep(*overrides)` is `harness.run` with QUICK defaults and a new table. Real ranks and workers run it, but
    all tests share their fork servers, which saves the imports."""
    from harness.cli.run import build_sweep, parse
    from harness.supervising.sweep import lead

    def run(*overrides):
        words = ["--config-dir", str(PLUGINS), *QUICK, f"output={tmp_path_factory.mktemp('table')}", *overrides]
        return lead(build_sweep(parse(words), words, may_sweep=True), shared_ranks, None).rows

    return run


@pytest.fixture(scope="session")
def ipex():
    from harness.backends.ipex import ready_marker

    if not ready_marker().exists():
        assert not os.environ.get("CI"), "CI must run IPEX for real"
        pytest.skip("IPEX is not set up: run `harness setup ipex`")
