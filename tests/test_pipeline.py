import copy

import pytest
import torch
import transformers

import harness
from tests.conftest import SMOLLM

CHAT = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def pipelines():
    theirs = transformers.pipeline("text-generation", SMOLLM, dtype=torch.float32, device="cpu")
    return harness.Pipeline("dtype=float32", "device=cpu", "workload.batch_size=2"), theirs


@pytest.mark.parametrize(
    ("inputs", "extra"),
    [
        ("The capital of France is", {}),
        (["Once upon a time", "1, 2, 3,", "The"], {}),
        (["Only one"], {"return_full_text": False, "repetition_penalty": 1.5}),
        (CHAT, {"return_full_text": None}),
        ([*CHAT, {"role": "assistant", "content": "My favourite is"}], {}),
    ],
)
def test_it_returns_what_transformers_returns(pipelines, inputs, extra):
    ours, theirs = pipelines
    request = {"inputs": inputs, "parameters": {"max_new_tokens": 6, "do_sample": False, **extra}}
    untouched = copy.deepcopy(request)
    assert ours(request) == theirs(copy.deepcopy(inputs), **request["parameters"])
    assert request == untouched


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("text", "A request looks like"),
        ({"inputs": "a", "parameters": {"num_beams": 2}}, "num_beams is not a parameter"),
        ({"inputs": "a", "parameters": {"return_full_text": "false"}}, "must be true or false"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 9000}}, "exceeds this model's 8192"),
    ],
)
def test_a_bad_request_says_why(pipelines, request_, message):
    with pytest.raises(harness.BadInput, match=message):
        pipelines[0](request_)


def test_it_refuses_what_needs_other_processes():
    with pytest.raises(harness.BadInput, match="in this process"):
        harness.Pipeline("backend=deepspeed", "ranks=2")


def test_a_template_that_refuses_a_prefill_says_why(pipelines, monkeypatch):
    ours = pipelines[0]
    monkeypatch.setattr(ours._inspector.tokenizer, "chat_template", "{{ raise_exception('no content allowed') }}")
    with pytest.raises(harness.BadInput, match="template refuses this: no content allowed"):
        ours({"inputs": [*CHAT, {"role": "assistant", "content": "It is"}]})
