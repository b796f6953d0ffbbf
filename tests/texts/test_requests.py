from types import SimpleNamespace

import pytest

from harness.config import Cell, Workload
from harness.errors import BadInput
from harness.planning.batching import make_calls
from harness.texts.prompts import parse_inputs

GEOMETRY = SimpleNamespace(window=None, vocabulary=100, stop_ids=[], pad_id=0)


def batches(requests, **workload):
    """The batches of one prompt for each set of parameters. Its one token is its place."""
    prompts = [parse_inputs("text", own, f"line {line}")[0] for line, own in enumerate(requests, 1)]
    ids = [[index] for index in range(len(prompts))]
    return make_calls(Cell(workload=Workload(**workload)), GEOMETRY, prompts, ids, None).batches


def test_a_request_tunes_the_sampling_that_the_workload_turned_on():
    requests = [{"temperature": 0.5}, {}, {"do_sample": False}]
    assert [batch.sampling for batch in batches(requests, generate={"do_sample": True, "temperature": 2.0})] == [
        {"do_sample": True, "temperature": 0.5, "top_k": 50},
        {"do_sample": True, "temperature": 2.0, "top_k": 50},
        {},
    ]


@pytest.mark.parametrize(
    ("parameters", "generate"), [({"top_p": 0.9}, {}), ({"do_sample": False, "top_p": 0.9}, {"do_sample": True})]
)
def test_an_option_that_greedy_decoding_would_ignore_is_refused(parameters, generate):
    with pytest.raises(BadInput, match="line 2: greedy decoding would ignore top_p"):
        batches([{}, parameters], generate=generate)


def test_a_request_that_spells_out_the_defaults_shares_their_batch():
    (batch,) = batches([{}, {"do_sample": False}, {"max_new_tokens": 32}], batch_size=4)
    assert batch.ids == [[0], [1], [2], [0]]


def test_requests_that_cannot_share_a_batch_are_not_repeated():
    found = batches([{"max_new_tokens": 1}, {"max_new_tokens": 2}], batch_size=8)
    assert [(batch.ids, batch.new_tokens) for batch in found] == [([[0]], 1), ([[1]], 2)]
