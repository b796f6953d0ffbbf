import pytest

from harness.supervising.rows import competing_cores


@pytest.mark.parametrize(
    ("busy_s", "others"),
    [
        ([10, 10] + [0] * 62, None),
        ([10, 10, 10] + [0] * 61, None),  # one stranger on a large machine, away from our cores
        ([10, 10] + [5] * 62, 31),
    ],
)
def test_a_machine_is_busy_when_others_take_much_of_it(busy_s, others):
    assert competing_cores([{"wall_s": 10, "busy_s": busy_s, "own_cpu_s": 20, "cores": [0, 1]}]) == others


def test_a_stranger_on_our_own_cores_counts_however_large_the_machine():
    assert competing_cores([{"wall_s": 10, "busy_s": [10, 10] + [0] * 62, "own_cpu_s": 15, "cores": [0, 1]}]) == 0.5
