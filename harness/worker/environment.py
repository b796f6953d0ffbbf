"""The software and hardware around a worker. Rows pool only if this is equal, so nothing in it may vary by run."""

import os
import platform
import re
import socket
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import harness

_PACKAGES = (
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "deepspeed",
    "bigdl-llm",
    "intel-extension-for-pytorch",
    "bitsandbytes",
    "triton",
    "numba",
)
_VARIABLES = re.compile(r"(OMP|GOMP|KMP|MKL|NCCL|ONEDNN|DNNL|MALLOC)_.*|LD_PRELOAD|ATEN_CPU_CAPABILITY|PYTORCH_.*CONF")


def describe_environment(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "versions": _versions(),
        "platform": platform.platform(),
        "hosts": [socket.gethostname()],
        "cpu": _cpu_name(),
        "cores": psutil.cpu_count(logical=False),
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "driver": _driver_version() if on_gpu else None,
        "variables": {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)},
    }


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu_line("flags|Features").split())


@cache
def nvml() -> Any:
    """NVIDIA's management library, or None where it cannot be used."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # it is absent, or has its own error classes for a missing driver
        return None
    return pynvml


def _driver_version() -> str | None:
    return nvml() and nvml().nvmlSystemGetDriverVersion()


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "harness": harness.__version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _cpu_name() -> str:
    name = _cpu_line("model name") or platform.processor() or platform.machine()
    # Virtual machines give one name to several generations of CPU.
    family, model = _cpu_line("cpu family"), _cpu_line("model")
    return f"{name} (family {family}, model {model})" if family else name


def _cpu_line(key: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{key})\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return ""
