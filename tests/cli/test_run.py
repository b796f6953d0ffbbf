import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from harness.cli.main import main
from harness.config import Cell, describe
from harness.worker.cores import cpu_quota, physical_cores
from tests.conftest import PLUGINS, QUICK

HEAVY = "('torch', 'transformers', 'pandas', 'hydra')"


def python(code, cwd=None):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=cwd).stdout


def test_help_lists_every_key_and_imports_nothing_heavy():
    printed = python(
        f"import sys, harness.cli.main as m; m.main(['--help']); print([n for n in {HEAVY} if n in sys.modules])"
    )
    assert all(key in printed for key, _, _ in describe(Cell())) and printed.endswith("\n[]\n")


def test_cfg_prints_the_config_with_the_backends_keys(capsys):
    assert main(["--local_rank=0", "--cfg", "job", "backend=bigdl", "workload=chat"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["backend"]["quant"], config["workload"]["prompt_tokens"]) == ("sym_int4", 512)


def test_bad_input_is_a_few_lines_and_exit_2(cli, tmp_path):
    done = cli("workload.new_token=4", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: workload.new_token is not a config key.\n       Did you mean workload.new_tokens?\n"
    assert not list(tmp_path.iterdir())


def test_a_sweep_prints_results_on_stdout_and_progress_on_stderr(cli, tiny, tmp_path):
    words = ("-m", "backend=hf,ipex", f"model={tiny()}", "profile=true", "capture=activations", *QUICK)
    done = cli(*words, cwd=tmp_path, env={"HARNESS_CACHE": str(tmp_path / "cache")})
    rows = pd.read_parquet(tmp_path / "results" / "runs")
    assert done.returncode == 0 and list(rows["status"]) == ["ok", "unsupported"]
    expected = (
        "tokens/s",
        "faithful",
        "harness setup ipex",
        "decode operator",
        rows["capture"][0],
        "Table: results/runs",
    )
    assert [text for text in expected if text not in done.stdout] == []
    assert all(f"backend=hf: {phase}" in done.stderr for phase in ("load", "timing", "scoring"))


def test_run_works_in_a_script_with_no_main_guard_and_never_imports_torch(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys, harness\nrows = harness.run('model={tiny()}', *{QUICK}, 'workload.batch_size=1,2')\n"
        "print(list(rows.batch_size), len(harness.load('results/runs')), 'torch' in sys.modules)"
    )
    assert python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", tmp_path) == "[1, 2] 2 False\n"


def test_rerun_repeats_a_stored_cell_until_its_weights_change(sweep, tiny, tmp_path, capsys):
    folder, table = shutil.copytree(tiny(), tmp_path / "model"), str(tmp_path / "table")
    cell_id = sweep(f"model={folder}", f"output={table}", "workload.prompt=${a}, b")["cell_id"][0]
    assert main(["rerun", table, cell_id[:6], "label=again"]) == 0
    first, again = pd.read_parquet(table).sort_values("started_at").to_dict("records")
    assert (again["cell_id"], again["label"], list(again["outputs"])) == (cell_id, "again", list(first["outputs"]))
    assert json.loads(again["config"])["workload"]["prompt"] == "${a}, b"

    shutil.copy(tiny(initializer_range=0.05) / "model.safetensors", folder)
    assert main(["rerun", table, cell_id]) == 2 and "has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("backend=faulty", "backend._target_"),
        ("model.trust_remote_code=true",) * 2,
        (f"python={sys.executable}", "python"),
    ],
)
def test_rerun_never_runs_code_that_a_table_names(sweep, tiny, tmp_path, capsys, override, key):
    cell_id = sweep(f"model={tiny()}", f"output={tmp_path}", "fidelity.enabled=false", override)["cell_id"][0]
    assert main(["rerun", str(tmp_path), cell_id, "--config-dir", str(PLUGINS)]) == 2
    assert f"has {key}" in capsys.readouterr().err


def test_doctor_says_what_loads_and_how_to_get_the_rest(cli, tmp_path):
    done = cli("doctor", env={"HARNESS_CACHE": str(tmp_path)})
    lines = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert done.returncode == 0 and float(lines["cpu"].split()[-1]) > 0
    assert all(lines[name].endswith("loads") for name in ("hf", "deepspeed", "bigdl"))
    assert lines["ipex"].endswith("harness setup ipex")


def test_openmps_own_binding_keeps_every_core_and_changed_options_are_shown(cli, tiny, tmp_path):
    words = (f"model={tiny()}", f"output={tmp_path}", "backend.attention=eager", "fidelity.enabled=false", *QUICK)
    done = cli(*words, env={"OMP_PROC_BIND": "close"})
    assert pd.read_parquet(tmp_path)["threads"][0] == min(len(physical_cores()), cpu_quota())
    assert "backend.attention=eager" in done.stdout


def test_a_misspelt_command_is_not_taken_for_a_run(cli):
    done = cli("compair", "results/runs")
    assert done.returncode == 2 and "Did you mean compare?" in done.stderr
