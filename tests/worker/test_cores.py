import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.worker.cores import Core, bind, divide
from harness.worker.job import Seat


def machine(sockets, cores):
    return [Core(cpu // cores, cpu) for cpu in range(sockets * cores)]


def test_a_rank_stays_within_one_socket_where_it_fits():
    assert divide(machine(2, 6), ranks=2, threads=4) == [[0, 1, 2, 3], [6, 7, 8, 9]]
    assert divide(machine(2, 6), ranks=3, threads=4)[1] == [4, 5, 6, 7]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 8), st.integers(1, 16))
def test_ranks_get_disjoint_cores_or_none(sockets, cores, ranks, threads):
    shares = divide(machine(sockets, cores), ranks, threads)
    if ranks * threads > sockets * cores:
        assert shares is None
    else:
        assert [len(share) for share in shares] == [threads] * ranks
        assert len({cpu for share in shares for cpu in share}) == ranks * threads


@pytest.mark.parametrize(("quota", "expected"), [(8, (4, [4, 5, 6, 7], False)), (4, (2, None, False))])
def test_ranks_share_a_containers_quota_and_are_not_bound_under_it(monkeypatch, quota, expected):
    bound = []
    monkeypatch.setattr("harness.worker.cores.physical_cores", lambda: machine(1, 8))
    monkeypatch.setattr("harness.worker.cores.cpu_quota", lambda: quota)
    monkeypatch.setattr("os.sched_setaffinity", lambda _, cpus: bound.append(cpus))
    assert bind(Seat(rank=1, size=2, local_rank=1, local_size=2), None) == expected
    assert bound == ([expected[1]] if expected[1] else [])
