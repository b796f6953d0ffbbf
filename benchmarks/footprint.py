"""The time and memory that a command takes."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Footprint:
    seconds: float
    peak_mb: float  # the most that was resident, mapped files included
    private_mb: float  # the most anonymous memory seen, looking every 10 ms


def status_mb(field, pid="self"):
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def footprint(*command, expected_code=0):
    start, peak, private = time.perf_counter(), 0.0, 0.0
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            with contextlib.suppress(OSError):
                peak = max(peak, status_mb("VmHWM", process.pid))
                private = max(private, status_mb("RssAnon", process.pid))
            time.sleep(0.01)
        if process.returncode != expected_code:
            errors.seek(0)
            sys.exit(f"{command} exited with {process.returncode}:\n{errors.read()[-2000:]}")
    return Footprint(time.perf_counter() - start, peak, private)
