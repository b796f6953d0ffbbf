"""Each command and Python entry point, on a small input and on one that is ten times the usual or more.

The target is that time grows no faster than the input does.
"""

import argparse
import json
import random
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from footprint import footprint
from targets import HARNESS, Targets

import harness
from harness.texts import builtin

sys.path.append(str(Path(__file__).parents[1]))
from tests.analysis.tables import sweep, write_table

NAME = "distilbert/distilgpt2"
MODEL = f"model={NAME}"
PEER = """import transformers
generate = transformers.pipeline("text-generation", {name!r})
generate.tokenizer.padding_side, generate.tokenizer.pad_token = "left", generate.tokenizer.eos_token
generate({inputs!r}, batch_size=8, max_new_tokens=8, do_sample=False)
"""
ONCE = ["measure.warmup=0", "measure.repeats=1", "fidelity.enabled=false"]
# So little work that the harness's own is what is timed.
TINY = ["model.weights=random", "device=cpu", "threads=1", "workload.new_tokens=2", *ONCE]
TINY += [f"+model.config.{pair}" for pair in ("hidden_size=72", "intermediate_size=64", "num_hidden_layers=1")]


def python(code):
    return [sys.executable, "-c", f"import harness; {code}"]


def run(*words):
    return {"command": [*HARNESS, "-m", *words], "Python": python(f"harness.run(*{words!r})")}


def prompts(count):
    words, chance = builtin("prompts").split(), random.Random(count)
    return [" ".join(chance.choices(words, k=chance.randint(4, 40))) for _ in range(count)]


def prompt_file(count):
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"inputs": text}) for text in prompts(count)))
    return "workload.file=prompts.jsonl"


def table(rows, name="table"):
    return write_table(Path(name), [row | {"run_id": name} for row in sweep(rows // 5, 5, random.Random(rows))])


def grid(cells):
    return f"workload.batch_size=range(1,{cells // 10 + 1})", "workload.prompt_tokens=range(1,11)"


def one_cell(tokens):
    return run(MODEL, f"workload.new_tokens={tokens}")


def shared_load(cells):
    return run(*TINY, "+model.config.vocab_size=256", *grid(cells))


def fresh_workers(rounds):
    return run(*TINY, "+model.config.vocab_size=256", f"measure.rounds={rounds}")


def dry_run(cells):
    return run(MODEL, "dry_run=true", f"seed=range(0,{cells // 10})", "workload.prompt_tokens=range(1,11)")


def cfg(cells):
    return {"command": [*HARNESS, "-m", "--cfg", "job", *grid(cells)]}


def prompts_from_a_file(count):
    return run(*TINY, "workload.batch_size=100", prompt_file(count))


def resume(cells):
    commands = run(*TINY, "+model.config.vocab_size=256", *grid(cells), "resume=true")
    footprint(*commands["command"])
    return commands


def rerun(rows):
    footprint(*HARNESS, *TINY, f"output={table(rows)}")
    cell_id = harness.load("table", where="weights == 'random'").cell_id[0]
    return {"command": [*HARNESS, "rerun", "table", cell_id]}


def show(rows):
    return {"command": [*HARNESS, "show", table(rows)], "Python": python("harness.load('table')")}


def compare(rows):
    names = table(rows, "before"), table(rows, "after")
    return {"command": [*HARNESS, "compare", *names], "Python": python(f"harness.compare(*{names!r})")}


def report(rows):
    return {"command": [*HARNESS, "report", table(rows)]}


def capture(tokens):
    return run(MODEL, *ONCE, "capture=full", "workload.new_tokens=2", f"workload.prompt_tokens={tokens}")


def diff(tokens):
    footprint(*capture(tokens)["command"], "dtype=float32,float64")
    return {"command": [*HARNESS, "diff", *Path("results/runs/_captures").iterdir()]}


def convert(shards):
    return {"command": [*HARNESS, "convert", NAME, "target", "--shards", shards, "--dtype", "bf16"]}


def pipeline(count):
    request = {"inputs": prompts(count), "parameters": {"max_new_tokens": 8}}
    return {
        "Python": python(f"harness.Pipeline({MODEL!r}, 'workload.batch_size=8')({request!r})"),
        "transformers' own": python(PEER.format(name=NAME, inputs=request["inputs"])),
    }


CASES = {
    one_cell: ("new tokens", 8, 320),
    shared_load: ("cells", 10, 500),
    fresh_workers: ("rounds", 2, 100),
    dry_run: ("cells", 10, 2000),
    cfg: ("cells", 10, 2000),
    prompts_from_a_file: ("prompts", 100, 20_000),
    resume: ("cells", 10, 500),
    rerun: ("rows", 50, 50_000),
    show: ("rows", 50, 50_000),
    compare: ("rows", 50, 50_000),
    report: ("rows", 50, 50_000),
    capture: ("prompt tokens", 8, 1000),
    diff: ("prompt tokens", 8, 1000),
    convert: ("shards", 1, 70),
    pipeline: ("prompts", 4, 320),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case in CASES])
    only, targets = parser.parse_args().only, Targets()
    for case, (unit, small, large) in CASES.items():
        if only and case.__name__ not in only:
            continue
        used = {}
        for size in (small, large):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                for interface, command in case(size).items():
                    used.setdefault(interface, []).append(footprint(*command))
        for interface, (first, second) in used.items():
            print(
                f"{case.__name__}, {interface}: {small:,} {unit} {first.seconds:.1f} s and {first.peak_mb:.0f} MB, "
                f"{large:,} {unit} {second.seconds:.1f} s and {second.peak_mb:.0f} MB"
            )
            targets.at_most("    growth in time", second.seconds / first.seconds, large / small, "x")
    targets.exit()
