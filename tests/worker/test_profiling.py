import gzip
import json
from types import SimpleNamespace

import torch
from torch.autograd import DeviceType

from harness.backends.engine import TransformersEngine
from harness.worker import bandwidth, profiling
from tests.backends.fused.tiny import make_request, tiny_cell, tiny_engine, tiny_model, tiny_world

CELL = tiny_cell("llama")


def calls(operators):
    return {operator["name"]: operator["calls"] for operator in operators}


def test_prefill_and_decode_are_counted_apart(tmp_path):
    found = profiling.profile(tiny_engine(CELL), make_request([9], 5), tiny_world(CELL), tmp_path)
    assert found["decode_steps"] == 4 and found["machine_gb_s"] > 0.1
    assert (calls(found["prefill"])["fused::gate_up_proj"], calls(found["decode"])["fused::gate_up_proj"]) == (2, 8)
    assert [path.name for path in tmp_path.iterdir()] == ["rank0.json.gz"]
    events = json.loads(gzip.decompress((tmp_path / "rank0.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "fused::attention" for event in events) == 10


def test_any_backend_is_profiled_and_one_token_has_no_decode(tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "TOP_OPERATORS", 1000)
    engine = TransformersEngine(tiny_model(CELL), None)
    found = profiling.profile(engine, make_request([9], 1), tiny_world(CELL), tmp_path)
    assert calls(found["prefill"])["aten::linear"] == 2 * 7 + 1 and found["decode"] == []
    times = [operator["ms"] for operator in found["prefill"]]
    assert times == sorted(times, reverse=True)


def test_overlapping_gpu_kernels_share_the_time_that_passed():
    def kernel(name, start, end):
        span = SimpleNamespace(start=start, end=end)
        return SimpleNamespace(name=name, time_range=span, device_type=DeviceType.CUDA, is_user_annotation=False)

    charged = profiling._kernels([kernel("waits", 12, 25), kernel("first", 10, 20), kernel("later", 30, 31)])
    assert [(name, microseconds) for name, _, microseconds in charged] == [("first", 10), ("waits", 5), ("later", 1)]


def test_bandwidth_is_the_buffers_bytes_over_the_best_pass(monkeypatch):
    clock = iter([0, 0.5, 1, 1.5, 2, 2.5, 3, 3.25, 4, 5, 6, 7])
    monkeypatch.setattr(bandwidth, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(bandwidth, "CPU_BYTES", 2**20)
    assert bandwidth.measure_bandwidth(torch.device("cpu")) == 2**20 / 0.25 / 1e9
