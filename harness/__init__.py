"""Which way of running this model is fastest on my hardware, and is its output still right?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import Aborted, BadInput

if TYPE_CHECKING:
    from harness.analysis.comparison import compare
    from harness.analysis.loading import load
    from harness.cli.run import run
    from harness.pipeline import Pipeline

__all__ = ["Aborted", "BadInput", "Pipeline", "compare", "load", "run"]
__version__ = "0.1.2"

# Imported on first use, because workers import this package too and must not load Hydra or pandas.
_HOMES = {
    "compare": "harness.analysis.comparison",
    "load": "harness.analysis.loading",
    "Pipeline": "harness.pipeline",
    "run": "harness.cli.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
