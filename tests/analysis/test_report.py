import html
import json
import os
import random
import re
import shutil
import subprocess

import pytest

from harness.analysis.charts import pareto_front
from tests.analysis.tables import failed_row, make_row, rounds, sweep

HOSTILE = "</script><script>document.title='ran'</script><a href='x.html'>link</a><img src=x>"


@pytest.fixture
def report(table, command, tmp_path):
    def write(rows):
        assert command("report", table(rows), "-o", tmp_path / "report.html").code == 0
        return tmp_path / "report.html"

    return write


def without_scripts(page):
    return re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)


def sections(page):
    return re.findall(r"<h2>(.*?)</h2>", without_scripts(page))


def answers(page):
    return [
        html.unescape(re.sub(r"\s*<.*?>\s*", " ", text))
        for text in re.findall(r'"answer.*?>(.*?)</div>', page, re.DOTALL)
    ]


def figure(page, title):
    """A chart's first view."""
    return json.loads(re.search(f'<h2>{title}</h2>.*?"application/json">(.*?)</script>', page, re.DOTALL)[1])[0]


@pytest.fixture
def browser(tmp_path):
    """`browser(path)` is the page once Chromium has run it, with no network."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        assert not os.environ.get("CI"), "CI must open the report in a browser"
        pytest.skip("Chromium is not installed")

    def render(path):
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-proxy-server"]
        options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}", *offline]
        command = [program, *options, "--enable-logging=stderr", "--dump-dom", path.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "CONSOLE" not in done.stderr
        return without_scripts(done.stdout)

    return render


def test_it_leads_with_the_fastest_faithful_config(report):
    rows = rounds([4, 4.01, 4]) + rounds([2, 2, 2.01], backend="ipex")
    rows += rounds([1, 1, 1], backend="bigdl", quant="sym_int4", kl=0.5)
    (answer,) = answers(report([*rows, failed_row(backend="fused")]).read_text())
    assert re.search(r"Fastest with faithful output: +backend=ipex +16.0 tokens/s", answer)
    assert "2.00x as fast as the next, backend=hf (95% interval" in answer
    assert "backend=bigdl quant=sym_int4 is 2.00x as fast, but its output is degraded" in answer


@pytest.mark.parametrize(
    ("shared", "remark"), [(1.6, "1.25x as fast as the next, backend=hf (95% interval 1.2"), (2.5, "lost the rounds")]
)
def test_the_lead_comes_from_the_same_rounds_as_its_interval(report, shared, remark):
    together = rounds([2, 2.01, 2]) + rounds([shared] * 3, backend="ipex")
    on_a_quiet_day = rounds([1] * 5, backend="ipex", run="run-b")
    assert remark in answers(report(together + on_a_quiet_day).read_text())[0]


def test_the_next_is_not_said_of_one_that_a_degraded_config_beats(report):
    rows = [make_row(4), make_row(2, backend="bigdl", kl=0.5), make_row(1, backend="ipex")]
    assert "4.00x as fast as the next that is faithful, backend=hf" in answers(report(rows).read_text())[0]


@pytest.mark.parametrize(
    ("row", "claim"),
    [
        (make_row(kl=None), "no output was scored"),
        (make_row(kl=3.0), "The fastest is broken"),
        (failed_row(), "No cell"),
    ],
)
def test_it_never_calls_unproven_output_faithful(report, row, claim):
    assert claim in answers(report([row]).read_text())[0]


def test_each_model_gets_its_own_answer(report):
    rows = [make_row(1, settings={"model.name": "small"}), make_row(9, settings={"model.name": "large"})]
    assert [re.search(r"model=(\w+)", answer)[1] for answer in answers(report(rows).read_text())] == ["small", "large"]


def test_a_chart_with_nothing_to_show_is_left_out(report):
    page = report([make_row(kl=None), make_row(backend="ipex", kl=None, outputs=None)]).read_text()
    assert sections(page)[:4] == ["Throughput", "Gaps between tokens", "Memory", "Cells, fastest first"]


def test_the_page_says_how_many_models_it_leaves_out(report):
    page = report([make_row(settings={"model.name": f"m{index}"}) for index in range(14)]).read_text()
    assert (len(answers(page)), "2 more models are left out" in page) == (12, True)


def test_bars_whose_names_differ_only_at_the_end_keep_their_own(report):
    long = {"model.name": "org/" + "m" * 50}
    rows = [make_row(settings=long | {"label": label, "dtype": "bfloat16"}, cpu="c" * 40) for label in ("old", "new")]
    labels = figure(report([*rows, make_row()]).read_text(), "Throughput")["layout"]["yaxis"]["ticktext"]
    assert len(set(labels)) == 3


@pytest.mark.parametrize(
    ("key", "environments"),
    [
        ("versions.torch", [{"versions": {"torch": version}} for version in "12"]),
        ("variables.LD_PRELOAD", [{"variables": {"LD_PRELOAD": library}} for library in "12"]),
    ],
)
def test_each_environment_has_its_own_line_and_name(report, key, environments):
    rows = [
        make_row(latency, settings={"ranks": ranks}, environment=json.dumps(environment | {"local_ranks": ranks}))
        for latency, environment in enumerate(environments, 1)
        for ranks in (1, 2)
    ]
    lines = figure(report(rows).read_text(), "Rank scaling")["data"]
    assert [(line["name"], line["y"]) for line in lines] == [
        (f"backend=hf {key}=1 (tensor)", [32, 32]),
        (f"backend=hf {key}=2 (tensor)", [16, 16]),
    ]


def test_a_repeated_prompt_names_its_writer_once(report):
    page = report([make_row(settings={"workload.batch_size": 2}, prompts=["same"] * 2)]).read_text()
    assert page.partition("Outputs side by side")[2].count("backend=hf<br>") == 1


def test_the_pareto_front_holds_exactly_the_unbeaten_points():
    generator = random.Random(0)
    for _ in range(50):
        points = {(generator.randrange(8), generator.randrange(8)) for _ in range(12)}
        unbeaten = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)}
        assert pareto_front(list(points)) == sorted(unbeaten)


def test_a_browser_draws_every_chart_of_200_rows_offline(report, browser):
    page = browser(report(sweep(100, 2, random.Random(0))))
    drawn = [re.search("<h2>(.*?)<", part)[1] for part in page.split("<section")[1:] if 'class="trace ' in part]
    assert drawn == [
        "Throughput",
        "Speed against fidelity",
        "Latency against throughput",
        "Rank scaling",
        "Gaps between tokens",
        "Memory",
    ]


def test_a_browser_shows_hostile_text_as_text(report, browser):
    marked = make_row(settings={"label": "<a href='x.html'>link</a>"}, prompts=[HOSTILE], outputs=[HOSTILE])
    page = browser(report([make_row(), marked, failed_row(settings={"label": HOSTILE}) | {"error": HOSTILE}]))
    assert "<title>Inference benchmark</title>" in page
    assert not re.search(r"<img|<a\s[^>]*href", re.sub(r'data-unformatted="[^"]*"', "", page))
    assert html.escape(HOSTILE, quote=False) in page
    assert re.search(r"<text [^>]*>label=&lt;a href='x.html'&gt;link", page)


def test_it_overwrites_only_html(table, command):
    path = table([make_row()])
    assert command("report", path, "-o", f"{path}/rows-0000.parquet").code == 2
    assert command("show", path).code == 0
