from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from harness.backends.engine import TransformersEngine
from harness.samples import summarize
from harness.worker.job import Batch
from harness.worker.timing import make_request, timed, warm_up_requests
from harness.worker.world import World
from tests import plain

CPU = torch.device("cpu")


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def engine(tiny, clock):
    """A real model whose prefill takes 500 ms and whose steps take 10 ms, by the fake clock."""
    model = plain.load(tiny())

    def tick(module, inputs):
        clock.now += 0.5 if inputs[0].shape[1] > 1 else 0.01

    model.get_input_embeddings().register_forward_pre_hook(tick)
    return TransformersEngine(model, facts=None)


def test_a_fake_clock_gives_exact_figures(engine, clock, tmp_path):
    request = make_request(Batch([[5, 6, 7, 8], [9, 10]], new_tokens=4), CPU)
    passes = []
    for _ in range(3):
        passes.append([timed(engine, request, World(CPU, tmp_path), 0, clock)[0]])
        clock.now += 7  # between calls
    row = summarize(passes)
    assert row["token_gaps_ms"] == approx([10] * 9), "a gap spans two calls"
    assert (row["latency_s"], row["ttft_ms"], row["tpot_ms"], row["itl_p99_ms"]) == approx((0.53, 500, 10, 10))
    assert (row["tokens_per_s"], row["decode_tokens_per_s"]) == approx((8 / 0.53, 200))
    assert row["prefill_tokens_per_s"] == approx(6 / 0.5), "padding counts"


def test_a_sample_starts_after_the_barrier_and_ends_after_the_device(engine, clock):
    def wait(seconds):
        clock.now += seconds

    world = SimpleNamespace(device=CPU, barrier=lambda: wait(60), synchronize=lambda: wait(2))
    sample, _ = timed(engine, make_request(Batch([[5, 6]], new_tokens=2), CPU), world, 0, clock)
    assert (sample.ttft_s, sample.latency_s) == approx((0.5, 0.51 + 2))


def test_only_tokens_up_to_a_stop_count(engine, clock, tmp_path):
    prompts, world = [[5, 6, 7], [9, 10, 11]], World(CPU, tmp_path)
    _, free = timed(engine, make_request(Batch(prompts, 12), CPU), world, 0, clock)
    stop = next(token for token in free[0][1:] if token not in free[1])
    sample, cut = timed(engine, make_request(Batch(prompts, 12, stop_ids=[stop]), CPU), world, 0, clock)
    assert cut == [free[0][: free[0].index(stop) + 1], free[1]]
    assert sample.new_tokens == len(cut[0]) + 12 < 24


def test_a_backend_that_ends_early_is_an_error_not_a_fast_row(tmp_path):
    short = SimpleNamespace(generate=lambda request, mark: (mark(), torch.ones(1, 1, dtype=torch.long))[1])
    with pytest.raises(RuntimeError, match="generated 1 tokens where 4"):
        timed(short, make_request(Batch([[5]], 4), CPU), World(CPU, tmp_path), 0)


def test_a_compiled_backend_warms_up_on_every_shape():
    requests = [make_request(Batch([[1] * length], 2), CPU) for length in (3, 5, 3, 7)]
    assert sorted(one.input_ids.shape[1] for one in warm_up_requests(requests, 0, compiled=True)) == [3, 5, 7]
    assert len(warm_up_requests(requests, 2, compiled=False)) == 2


def test_a_compiled_backend_warms_up_on_every_amount_of_padding():
    requests = [make_request(Batch([[1] * 60, [1] * length], 2), CPU) for length in (2, 59, 2)]
    assert sorted(int(one.attention_mask.sum()) for one in warm_up_requests(requests, 0, compiled=True)) == [62, 119]
