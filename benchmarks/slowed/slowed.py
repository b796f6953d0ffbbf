"""The hf backend with a planted slowdown, for self_comparison.py."""

import time
from dataclasses import dataclass

from harness.backends.hf import HF


@dataclass(frozen=True)
class Slowed(HF):
    def prepare(self, model, cell, world):
        engine = super().prepare(model, cell, world)
        generate = engine.generate

        def slower(request, mark):
            start = time.perf_counter()
            tokens = generate(request, mark)
            end = start + 1.1 * (time.perf_counter() - start)
            while time.perf_counter() < end:
                pass
            return tokens

        engine.generate = slower
        return engine
