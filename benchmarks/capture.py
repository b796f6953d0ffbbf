"""What a 2 GB capture and its diff cost, and whether diff names a planted fault 20 times in 20."""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from footprint import footprint, status_mb
from safetensors import safe_open
from targets import HARNESS, Targets
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness.backends.base import Facts, Request
from harness.backends.engine import TransformersEngine
from harness.capture.verdict import diff
from harness.texts import builtin

sys.path.append(str(Path(__file__).parents[1]))
from tests.capture.captures import FORCED, capture, random_linears, scaled

SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
TRIALS = 20


def prompt_ids(name, length):
    return AutoTokenizer.from_pretrained(name)(builtin("prompts")[: 10 * length], return_tensors="pt").input_ids[
        :, :length
    ]


def time_and_peak(work):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, status_mb("VmHWM")


@torch.no_grad()
def cost(scratch, targets):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = prompt_ids(SMOLLM, 1200).view(4, 300)
    engine, request = TransformersEngine(model, Facts("float32", 0, 0, 0)), Request(ids, torch.ones_like(ids), 2)
    file, block = scratch / "a" / "rank0.safetensors", os.urandom(2**22)

    def write_plainly():
        with (scratch / "plain").open("wb") as plain:
            for _ in range(file.stat().st_size // len(block)):
                plain.write(block)

    work = {
        "uncaptured": lambda: engine.force(request, torch.tensor([FORCED[:2]] * len(ids)), lambda logits: None),
        "captured": lambda: capture(model, file.parent, ids),
        "plain write": write_plainly,
    }
    runs = {name: [] for name in work}
    for _ in range(3):
        file.unlink(missing_ok=True)
        for name, one in work.items():
            runs[name].append(time_and_peak(one))
        (scratch / "plain").unlink()
    seconds, peaks = ({name: median(run[n] for run in found) for name, found in runs.items()} for n in (0, 1))
    with safe_open(file, "pt") as stored:
        largest = max(stored.get_tensor(name).nbytes for name in stored.offset_keys()) / 1e6
    print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
    targets.at_least("capture", file.stat().st_size / 1e9, 2, " GB")
    targets.at_most(
        "time against both", seconds["captured"] / (seconds["uncaptured"] + seconds["plain write"]), 1.5, "x"
    )
    # Against the first pass, since later ones may inherit memory that a capture made the allocator keep.
    added = max(peak for _, peak in runs["captured"]) - min(peaks["uncaptured"], runs["uncaptured"][0][1])
    targets.at_most("peak memory added", added, round(200 + largest), " MB")

    with scaled(model, "model.layers.3.mlp.up_proj"):
        other = capture(model, scratch / "b", ids, weights=True)
    used = footprint(*HARNESS, "diff", file.parent, other, expected_code=1)
    targets.at_most(f"diff, with replay, in {used.seconds:.1f} s", used.peak_mb, 1000, " MB")


def planted_faults(title, name, weights, scratch, targets):
    truth = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    ids = prompt_ids(name if isinstance(name, str) else SMOLLM, 32) % truth.config.vocab_size
    reference = capture(truth, scratch / "reference", ids, weights=weights)
    for seed, dtype in enumerate((torch.float32, torch.bfloat16)):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        clean = diff(reference, capture(model, scratch / "subject", ids))
        named, margins = 0, []
        for module in random_linears(model, TRIALS, seed):
            with scaled(model, module):
                result = diff(reference, capture(model, scratch / "subject", ids))
            named += result["first_divergence"] == module
            margins += [record["excess"] for record in result["modules"] if record["module"] == module]
        targets.at_least(f"{title}, {dtype}: named (weakest at {min(margins):.3g}x the limit)", named, TRIALS)
        targets.at_most("    with no fault, the worst module", max(m["excess"] or 0 for m in clean["modules"]), 1, "x")


def tiny_faults(scratch, targets):
    for family, shape in (("qwen3", {"num_key_value_heads": 2}), ("gpt_neox", {})):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY, **shape, vocab_size=512))
        model.save_pretrained(scratch / family)
        planted_faults(f"tiny {family}", scratch / family, False, scratch, targets)


if __name__ == "__main__":
    parts = {
        "cost": cost,
        "tiny": tiny_faults,
        "smollm": partial(planted_faults, "SmolLM2-135M", SMOLLM, False),
        "pythia": partial(planted_faults, "pythia-70m, capture=full", PYTHIA, True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only, targets = parser.parse_args().only, Targets()
    for part in [parts[only]] if only else parts.values():
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch), targets)
    targets.exit()
