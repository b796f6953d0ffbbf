import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import harness
from tests.analysis.tables import failed_row, make_row, rounds

STEADY = np.array([1.0, 1.002, 0.999, 1.001, 0.998])
DRIFTING = np.array([1.0, 1.3, 0.8, 1.6, 1.1])


@pytest.mark.parametrize("metric", ["tokens_per_s", "latency", "ttft_ms", "tpot"])
def test_half_the_time_is_twice_as_fast_by_every_metric(table, metric):
    path = table(rounds(STEADY) + rounds(STEADY / 2, backend="bigdl", kl=0.5, output_ids=[[0, 1, 9]]))
    (pair,) = harness.compare(path, baseline="backend=hf", metric=metric).itertuples()
    assert (pair.backend, pair.speedup, pair.verdict) == ("bigdl", approx(2), "faster")
    assert (pair.fidelity_after, pair.output, pair.tokens_before_difference) == ("degraded", "differs", 2)


def test_one_run_is_paired_by_round_and_two_runs_are_not(table):
    slower = DRIFTING * 1.1 * STEADY
    (within,) = harness.compare(
        table(rounds(DRIFTING) + rounds(slower, backend="ipex")), baseline="backend=hf"
    ).itertuples()
    expected = stats.ttest_rel(-np.log(slower), -np.log(DRIFTING)).confidence_interval()
    assert ((within.low, within.high), within.verdict) == (approx(np.exp(expected)), "slower")

    across = harness.compare(table(rounds(DRIFTING), "a"), table(rounds(slower, run="run-b"), "b"))
    expected = stats.ttest_ind(-np.log(slower), -np.log(DRIFTING), equal_var=False).confidence_interval()
    assert (across.low[0], across.high[0]) == approx(np.exp(expected))
    assert across.verdict[0] == "inconclusive"
    assert "drift between the runs" in " ".join(across.attrs["notes"])


def test_intervals_widen_with_the_number_of_pairs(table):
    rows = rounds(STEADY) + rounds(STEADY[::-1], backend="a") + rounds(STEADY[::-1], backend="b")
    expected = stats.ttest_rel(-np.log(STEADY[::-1]), -np.log(STEADY)).confidence_interval(0.975)
    assert list(harness.compare(table(rows), baseline="backend=hf").low) == approx([np.exp(expected.low)] * 2)


def test_one_round_is_never_a_verdict(table, command):
    done = command(
        "compare", table([make_row(1), make_row(0.1, backend="ipex")]), "--baseline", "backend=hf", "--format=json"
    )
    (pair,) = json.loads(done.out)
    assert (pair["speedup"], pair["low"], pair["high"], pair["verdict"]) == (approx(10), None, None, "inconclusive")
    assert "measure.rounds=5" in done.err


@pytest.mark.parametrize(
    ("key", "first", "second", "typed"),
    [
        ("dtype", "bfloat16", "float32", "dtype=bf16"),
        ("label", "old", "new", "label=old"),
        ("label", None, "new", "label=null"),
        ("python", "/a/python", "/b/python", "python=/a/python"),
        ("ranks", 1, 2, "ranks=1"),
        ("measure.warmup", 0, 2, "measure.warmup=0"),
        ("workload.chat", False, True, "workload.chat=false"),
        ("backend.quant", "sym_int4", "sym_int8", "backend.quant=sym_int4"),
        ("model.name", "org/a", "org/b", "model=org/a"),
    ],
)
def test_any_key_is_a_baseline_and_the_others_must_agree(table, key, first, second, typed):
    rows = []
    for prompt_tokens, gain in ((32, 2), (64, 3)):
        for value, latencies in ((first, STEADY * prompt_tokens), (second, STEADY * prompt_tokens / gain)):
            rows += rounds(latencies, settings={key: value, "workload.prompt_tokens": prompt_tokens})
    assert list(harness.compare(harness.load(table(rows)), baseline=typed).speedup) == approx([2, 3])


def test_rows_of_other_hardware_weights_or_versions_are_never_pooled(table, command):
    after = rounds(STEADY, run="b") + rounds(STEADY / 2, run="c", torch="2.14.0")
    after += rounds(STEADY / 3, run="d", cpu="Xeon") + rounds(STEADY / 4, run="e", revision="b" * 40)
    paths = table(rounds(STEADY), "before"), table(after, "after")
    result = harness.compare(*paths).sort_values("speedup")
    assert list(result.speedup) == approx([1, 2, 3, 4])
    assert [list(found) for found in result.differences] == [[], ["versions.torch"], ["cpu"], ["revision"]]
    assert "versions.torch: 2.13.0 → 2.14.0" in command("compare", *paths).out
    assert list(harness.compare(*paths, last=True).speedup) == approx([4])


def test_each_machine_is_compared_with_its_own_baseline(table):
    rows = []
    for cpu, scale, gain in (("EPYC", 1, 2), ("Xeon", 10, 3)):
        rows += rounds(STEADY * scale, run=cpu, cpu=cpu) + rounds(
            STEADY * scale / gain, run=cpu, cpu=cpu, backend="ipex"
        )
    assert list(harness.compare(table(rows), baseline="backend=hf").speedup) == approx([2, 3])


def test_a_changed_prompt_file_is_no_partner(table):
    settings = {"workload.file": "p.txt"}
    rows = rounds(STEADY, settings=settings) + rounds(STEADY, settings=settings, backend="a")
    result = harness.compare(
        table(rows + rounds(STEADY, settings=settings, backend="b", prompts=["x"])), baseline="backend=hf"
    )
    assert list(result.backend) == ["a"]
    assert "other prompts" in result.attrs["no_partner"][0]


def later(latencies=STEADY, **options):
    return rounds(latencies, run="run-b", **options)


@pytest.mark.parametrize(
    ("after", "gates", "code", "message"),
    [
        (later(), "slower,output,fidelity", 0, ""),
        (later(STEADY / 2), "slower", 0, ""),
        (later() + later(backend="new"), "slower", 0, ""),
        (later(STEADY * 1.1), "slower", 1, "slower, at 0.909x"),
        (later(STEADY * 1.1), "output", 0, ""),
        (later(output_ids=[[0, 5]]), "output", 1, "differs at token 2"),
        (later(output_ids=[[0, 1]]), "output", 1, "differs at token 3"),
        (later(kl=0.04), "fidelity", 1, "fidelity fell"),
        (later(kl_max=9.0), "fidelity", 1, "faithful → degraded"),
        (later(kl=float("inf")), "fidelity", 1, "broken"),
        ([failed_row(run="run-b")], "slower", 1, "newly failed"),
        ([*later(), failed_row(run="run-b", round=6)], "slower", 1, "newly failed"),
        (later([1.0]), "slower", 2, "too few rounds"),
        (later([1.2, 1.9]), "slower", 2, "too few rounds"),
        (later(kl=None), "fidelity", 2, "not scored"),
        (later(output_ids=None), "output", 2, "cannot be compared"),
        (later(backend="other"), "slower", 2, "no pairs"),
        (later(), "slowr", 2, "Did you mean slower"),
    ],
)
def test_the_gate_cannot_pass_by_accident(table, command, after, gates, code, message):
    done = command("compare", table(rounds(STEADY), "before"), table(after, "after"), "--fail-on", gates)
    assert done.code == code
    assert message in done.err


def test_a_failed_round_that_was_resumed_trips_no_gate(table, command):
    after = [failed_row(run="run-c", round=5) | {"revision": "a" * 40}, *later()]
    done = command("compare", table(rounds(STEADY), "before"), table(after, "after"), "--fail-on=slower")
    assert (done.code, done.err) == (0, "")


def test_a_missing_cell_is_listed_and_trips_the_gate(table, command):
    paths = table(rounds(STEADY) + rounds(STEADY, backend="ipex"), "before"), table(later(), "after")
    assert "backend=ipex: missing from AFTER" in command("compare", *paths).out
    assert [command("compare", *paths, *gate).code for gate in ([], ["--fail-on=slower"])] == [0, 1]


def test_copied_rows_are_no_evidence(table, command):
    rows = rounds(STEADY)
    before = table(rows, "before")
    assert command("compare", before, table(rows, "copy"), "--fail-on=slower").code == 2
    assert command("compare", before, table(rows + later(STEADY * 1.2), "grown"), "--fail-on=slower").code == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--baseline backend=vllm", "The table has: hf, ipex"),
        ("--baseline bakend=hf", "Did you mean backend"),
        ("--baseline hf", "key=value"),
        ("--baseline seed=0", "Every row has seed=0"),
        ("--baseline backend=hf", "add --baseline dtype=float32"),
        ("--baseline backend=hf --metric speed", "metric=speed"),
        ("--baseline backend=hf --tolerance 3", "0.03 for 3%"),
        ("", "either two tables"),
    ],
)
def test_bad_input(table, command, words, message):
    path = table(rounds(STEADY) + rounds(STEADY, backend="ipex", settings={"dtype": "bfloat16"}))
    done = command("compare", path, *words.split())
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_a_baseline_may_name_several_keys(table):
    path = table(rounds(STEADY) + rounds(STEADY / 2, backend="ipex", settings={"dtype": "bfloat16"}))
    assert list(harness.compare(path, baseline={"backend": "hf", "dtype": "fp32"}).speedup) == approx([2])
