import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from pytest import approx

import harness
from harness.analysis.quality import fidelity_word
from harness.analysis.summary import print_summary
from tests.analysis.tables import failed_row, make_row, rounds

HOSTILE = "=1+1|<b>*x*</b> [a](b) `c`\x1b[2J\n# d"


def headings(text):
    lines = text.splitlines()
    rule = next(index for index, line in enumerate(lines) if line.startswith("---"))
    return re.split(r"\s{2,}", lines[rule - 1].strip())


def test_a_run_ends_with_what_varies_the_numbers_the_text_and_the_failures(table, capsys):
    rows = rounds([1.0, 2.0, 4.0]) + rounds(
        [0.5] * 3, backend="bigdl", quant="sym_int4", kl=0.5, outputs=[" loop loop"], warnings=["busy"]
    )
    path = table([*rows, failed_row(backend="ipex")])
    print_summary(harness.load(path))
    text = capsys.readouterr().out
    assert headings(text)[:4] == ["backend", "quant", "status", "tokens/s"]
    assert re.findall(r"^(hf|bigdl|ipex) ", text, re.MULTILINE) == ["hf", "bigdl", "ipex"]
    speeds = pd.Series([32, 16, 8])
    assert re.search(rf"hf +ok +16.0 ±{speeds.std() / speeds.mean():.1%} +2.00 .* faithful +3", text)
    assert re.search(r"bigdl +sym_int4 +ok +64.0 .* degraded", text)
    assert 'backend=bigdl quant=sym_int4: " loop loop"' in text
    assert f"backend=ipex: failed (oom): Rank 0 ran out of memory. Log: {path}/_logs/x.log" in text
    assert "backend=bigdl quant=sym_int4: busy" in text


def test_one_round_takes_its_spread_from_its_samples(table, command):
    text = command("show", table([make_row(1.0, ttfts_ms=[100.0, 200.0, 300.0], weights="random")])).out
    assert "200 ±50.0%" in text
    assert "samples of one round" in text
    assert "weights=random" in text


def test_batches_of_unequal_work_are_not_noise(table, command):
    row = make_row(1.0, latencies_s=[0.5, 1.5] * 5, ttfts_ms=[100.0, 300.0] * 5)
    assert re.findall("±(.*?)%", command("show", table([row])).out) == ["0.0"] * 3


@pytest.mark.parametrize(
    ("other", "column"),
    [
        ({"torch": "2.14.0"}, "environment"),
        ({"cpu": "Xeon"}, "device_name"),
        ({"revision": "b" * 40}, "revision"),
        ({"settings": {"label": "x"}}, "label"),
        ({"settings": {"backend.hf_option": 2}}, "backend.hf_option"),
        ({"settings": {"workload.generate": {"do_sample": True}}}, "workload.generate.do_sample"),
    ],
)
def test_rows_that_differ_are_kept_apart_and_told_apart(table, command, other, column):
    path = table([make_row(1), make_row(2, **other)])
    assert sorted(record["latency_s"] for record in json.loads(command("show", path, "--format=json").out)) == [1, 2]
    assert headings(command("show", path).out)[:2] == [column, "tokens/s"]


@pytest.mark.parametrize(
    ("kl", "kl_max", "word"),
    [
        (0.05, 2, "faithful"),
        (0.051, 1, "degraded"),
        (0.01, 2.1, "degraded"),
        (17, 30, "broken"),
        (float("inf"), float("inf"), "broken"),
        (None, None, "not scored"),
    ],
)
def test_fidelity_words(kl, kl_max, word):
    assert fidelity_word(kl, kl_max) == word


def test_one_bad_round_marks_the_cell(table, command):
    path = table([make_row(), make_row(round=2, kl=float("inf")), make_row(round=3)])
    (record,) = json.loads(command("show", path, "--format=json").out, parse_constant=pytest.fail)
    assert record["fidelity"] == "broken"
    each = json.loads(command("show", path, "--format=json", "--each-round").out)
    assert [(record["round"], record["fidelity"]) for record in each] == [
        (1, "faithful"),
        (2, "broken"),
        (3, "faithful"),
    ]


@pytest.fixture
def mixed(table):
    bigdl = make_row(0.5, backend="bigdl", kl=0.5, settings={"label": "new one", "workload.batch_size": 4})
    return table(
        [make_row(2.0), bigdl, make_row(1.0, backend="fused", run="run-b"), failed_row(backend="ipex", run="run-b")]
    )


@pytest.mark.parametrize(
    ("words", "backends"),
    [
        (["--where", "tpot_ms < 30"], "bigdl fused"),
        (["--where", "0.5 < latency_s <= 2 and not backend == 'hf'"], "fused"),
        (["--where", "backend in ['hf', 'ipex'] or workload.batch_size > 1"], "bigdl hf ipex"),
        (["--where", "fidelity == 'faithful' and dtype == 'fp32'"], "fused hf"),
        (["--where", "kl == None"], "ipex"),
        (["--where", "'new' in label"], "bigdl"),
        (["--where", "tokens_per_s / batch_size > 2 * 20"], "bigdl"),
        (["--last"], "fused ipex"),
        (["--sort", "tokens_per_s"], "hf fused bigdl ipex"),
        (["--sort", "tokens_per_s", "--descending"], "bigdl fused hf ipex"),
    ],
)
def test_selecting_and_sorting(mixed, command, words, backends):
    done = command("show", mixed, "--format=csv", *words)
    assert " ".join(pd.read_csv(io.StringIO(done.out)).backend) == backends


@pytest.mark.parametrize(
    "condition",
    [
        "__import__('pathlib').Path('{0}').touch()",
        "backend.to_csv('{0}') == 1",
        "backend.__class__ == 1",
        "[x for x in backend]",
        "backend * 9999999999 == 1",
        "2 ** 99999999 > kl",
        "backend = 'hf'",
        "backend == hf",
        "backend < 3",
        "kl",
        "1 < 2",
        "kl > 99",
    ],
)
def test_where_runs_nothing_and_explains_itself(mixed, command, tmp_path, condition):
    done = command("show", mixed, "--where", condition.format(tmp_path / "ran"))
    assert (done.code, done.out, done.err[:7]) == (2, "", "error: ")
    assert not (tmp_path / "ran").exists()


def test_choosing_rounds_by_their_speed_is_warned_of(table, command):
    assert "biased" in command("show", table(rounds([1, 2, 3])), "--where", "latency_s < 2.5").err


def test_text_stays_text(table, command):
    path = table([make_row(), make_row(settings={"label": HOSTILE}, outputs=[HOSTILE], warnings=[HOSTILE])])
    spelt = HOSTILE.replace("\x1b", "\\x1b")
    for words in (["show", path], ["compare", path, "--baseline", "label=null"]):
        assert spelt.replace("\n", "\\n") in command(*words).out
        page = MarkdownIt("commonmark").enable("table").render(command(*words, "--format=md").out)
        assert set(re.findall(r"<(\w+)", page)) == {"p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
        assert "=1+1|&lt;b&gt;*x*&lt;/b&gt; [a](b) `c`\\x1b[2J\\n# d</td>" in page
        assert list(csv.DictReader(io.StringIO(command(*words, "--format=csv").out)))[-1]["label"] == f"'{spelt}"
        assert json.loads(command(*words, "--format=json").out)[-1]["label"] == HOSTILE


@pytest.mark.parametrize("words", [["show"], ["report", "-o", "{}/r.html"], ["compare", "--baseline", "backend=hf"]])
def test_tables_that_cannot_be_read_get_a_message(table, command, tmp_path, words):
    words = [word.format(tmp_path) for word in words]
    (tmp_path / "empty").mkdir()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "foreign.parquet")
    cases = {
        tmp_path / "absent": "no table",
        tmp_path / "empty": "no rows",
        tmp_path / "foreign.parquet": "not one that harness wrote",
        table([make_row(schema_version=99)], "newer"): "Upgrade",
        table([make_row(config="[1")], "garbled"): "not a JSON object",
    }
    for path, message in cases.items():
        done = command(*words, path)
        assert (done.code, message in done.err) == (2, True), done.err
    damaged = table([make_row(), make_row(backend="ipex")], "damaged")
    Path(damaged, "cut.parquet").write_bytes(b"PAR1")
    done = command(*words, damaged)
    assert (done.code, "cut.parquet is damaged" in done.err) == (0, True)


def test_a_row_in_two_tables_counts_once(table):
    rows = rounds([1, 2])
    loaded = harness.load(table(rows, "a"), table([*rows, make_row(3, run="run-b")], "b"))
    assert list(loaded.latency_s) == approx([1, 2, 3])


def test_analysis_never_imports_torch(mixed, tmp_path):
    commands = [["show", mixed], ["compare", mixed, mixed], ["report", mixed, "-o", str(tmp_path / "r.html")]]
    script = (
        f"import sys; from harness.cli.main import main; print([main(c) for c in {commands}], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[0, 0, 0] False\n")


def test_the_pandas_recipes_run(table, tmp_path, monkeypatch):
    rows = []
    for batch in (1, 8):
        settings = {"workload.batch_size": batch}
        rows += rounds([2, 2, 2], settings=settings) + rounds([1, 1, 1], backend="bigdl", settings=settings, kl=0.5)
    table([*rows, failed_row(backend="ipex")], "results/runs")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "pandas.md").read_text()
    names = {}
    for recipe in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(recipe, names)
    assert names["by_batch"].loc[8].to_dict() == {"bigdl": 256, "hf": 128}
    assert list(names["best"].backend) == ["hf", "hf"]
    assert list(names["verdicts"].speedup) == approx([2, 2])
    assert len(names["samples"]) == 12 * 5
    assert len(names["texts"]) == 3 * 2 * 9


def test_a_quantised_preset_that_was_told_not_to_quantise_says_so(table, command):
    assert "backend=hf-int8 quant=none" in command("show", table([make_row(backend="hf-int8")])).out
