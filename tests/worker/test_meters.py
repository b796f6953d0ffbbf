import sys

import pytest
import torch

from harness.worker import meters
from harness.worker.world import World


def test_energy_is_the_packages_counters_even_when_one_wraps(tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "SHORTEST_ENERGY_S", 0)
    monkeypatch.setattr(meters, "MOST_WATTS", 0)

    def set_counters(*joules):
        for index, (name, value) in enumerate(zip(("package-0", "package-1", "psys"), joules, strict=True)):
            (zone := tmp_path / f"intel-rapl:{index}").mkdir(exist_ok=True)
            for file, text in (("name", name), ("energy_uj", value * 10**6), ("max_energy_range_uj", 100 * 10**6)):
                (zone / file).write_text(f"{text}\n")

    world = World(torch.device("cpu"), tmp_path)
    assert meters.Meters(world, tmp_path).read()["energy_j"] is None
    set_counters(10, 95, 0)
    running = meters.Meters(world, tmp_path)
    set_counters(90, 5, 90)
    running.poll(every_s=0)
    set_counters(30, 5, 90)
    assert running.read()["energy_j"] == pytest.approx(120 + 10)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_forgets_what_came_before(tmp_path):
    world = World(torch.device("cpu"), tmp_path)
    running = meters.Meters(world)
    torch.ones(300_000_000, dtype=torch.uint8)
    with_tensor = running.read()["peak_memory_bytes"]
    assert with_tensor - meters.Meters(world).read()["peak_memory_bytes"] == pytest.approx(300e6, rel=0.1)
