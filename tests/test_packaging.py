import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pandas as pd

from tests.conftest import QUICK, ROOT


def test_the_wheel_is_whole_and_runs_the_main_job_outside_the_checkout(tmp_path):
    source, environment, empty = tmp_path / "source", tmp_path / "env", tmp_path / "empty"
    for name in ("harness", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    shipped = {path.relative_to(source).as_posix() for path in source.glob("*/**/*") if path.is_file()}
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.replace("conf/", "harness/conf/") for name in shipped} <= set(zipfile.ZipFile(wheel).namelist())

    venv.create(environment, symlinks=True)
    subprocess.run([*pip, "--python", environment / "bin" / "python", "install", "--no-deps", wheel], check=True)
    # The dependencies are borrowed. A path in a .pth file brings no editable install with it.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    empty.mkdir()
    where = [environment / "bin" / "python", "-c", "import harness.conf; print(harness.conf.__file__)"]
    assert subprocess.check_output(where, cwd=empty, text=True).startswith(str(environment))

    subprocess.run([environment / "bin" / "harness", *QUICK, "workload.batch_size=4"], cwd=empty, check=True)
    (row,) = pd.read_parquet(empty / "results" / "runs").to_dict("records")
    assert (row["status"], row["model"]) == ("ok", "HuggingFaceTB/SmolLM2-135M-Instruct") and row["kl"] < 1e-6
