"""`harness setup ipex`: build IPEX's pinned environment in the user's cache folder."""

import argparse
import os
import platform
import subprocess
import sys
import venv

from harness.errors import Aborted, BadInput


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("harness setup", description="Build a backend's own environment (about 7 GB).")
    parser.add_argument("backend", choices=["ipex"])
    parser.parse_args(argv)
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14):
        raise BadInput("IPEX 2.8 runs only on Linux x86-64, with Python up to 3.13.")
    import fcntl

    from harness.backends.ipex import REQUIREMENTS, environment_folder, ready_marker

    folder = environment_folder()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready_marker().exists():
                print(f"Installing {' '.join(REQUIREMENTS)}", file=sys.stderr)
                venv.create(folder, clear=True, symlinks=True, with_pip=True)
                _run(folder / "bin" / "python", "-m", "pip", "install", *REQUIREMENTS)
                _run(folder / "bin" / "python", "-c", "import intel_extension_for_pytorch")
                ready_marker().touch()
    except (OSError, subprocess.CalledProcessError) as error:
        raise Aborted(
            f"IPEX's environment was not built: {error}\nMend the cause above, and run this again."
        ) from error
    print(f"backend=ipex is ready, in {folder}")
    return 0


def _run(*command: str | os.PathLike[str]) -> None:
    # With these, pip would count this environment's packages as installed in the new one.
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
