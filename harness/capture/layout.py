"""The stored form of a capture. Later releases must open it: add to it, and raise VERSION when a meaning changes."""

from dataclasses import dataclass, field

VERSION = 1
VERSION_KEY = "harness_capture"

ROOT = "(model)"  # the name of the outermost module, which torch leaves empty
LOGITS = "(logits)"  # recorded as a call, though the engine reports it and no module does


@dataclass
class Call:
    """One call of one module. A capture lists them in the order in which they began."""

    step: int
    module: str
    call: int  # counts this module's calls within the step, from 0
    parent: int | None  # the position in the list of the recorded call that made this one
    inputs: list[str] = field(default_factory=list)  # paths such as input/0 and input/position_embeddings/1
    outputs: list[str] = field(default_factory=list)  # paths such as output and output/logits

    def key(self, path: str) -> str:
        return f"step{self.step}/{self.module}/call{self.call}/{path}"


@dataclass
class ModuleFacts:
    kind: str  # the class's name, for people to read. It is never imported.
    opaque: bool  # whether it holds modules that were not recorded
    epsilon: float | None = None  # of a normalisation


def weight_key(name: str) -> str:
    return f"weights/{name}"


def file_name(rank: int) -> str:
    return f"rank{rank}.safetensors"
