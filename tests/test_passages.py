import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import BadInput
from harness.passages import SCORED_POSITIONS, cut_passages, cut_prompts
from harness.texts import builtin


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(2, 500), st.sampled_from([[], [-1]]))
def test_prompts_are_exact_and_differ(count, length, prefix):
    prompts = cut_prompts(list(range(100)), [0, 40], prefix, count, length)
    assert [len(prompt) for prompt in prompts] == [length] * count
    assert len(set(map(tuple, prompts))) == count
    assert all(prompt[: len(prefix)] == prefix for prompt in prompts)


@settings(derandomize=True, deadline=None)
@given(st.integers(176, 2000), st.sampled_from([None, 40, 2048]))
def test_passages_score_128_different_positions_within_the_window(tokens, window):
    passages = cut_passages(list(range(tokens)), [], window)
    assert len({token for passage in passages for token in passage[-SCORED_POSITIONS:]}) == 128
    assert {len(passage) for passage in passages} == {min(80, window or 80)}


def test_a_short_text_is_refused():
    with pytest.raises(BadInput, match="at least 176"):
        cut_passages(list(range(175)), [], None)


def test_nothing_is_scored_on_what_it_was_calibrated_on():
    scoring, calibration = builtin("scoring").split(), builtin("calibration")
    assert not any(" ".join(scoring[at : at + 6]) in calibration for at in range(len(scoring) - 6))
