"""Runs one of our modules under any interpreter: `python boot.py MODULE ARGUMENT...`.

It makes this package importable without the folder around it, which may be another environment's site-packages.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    package = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package]
    spec = importlib.util.spec_from_file_location("harness", package / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["harness"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["harness"])
    sys.exit(importlib.import_module(sys.argv[1]).main(sys.argv[2:]))
