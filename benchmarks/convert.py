"""harness convert on a 4.4 GB .bin checkpoint, against from_pretrained + save_pretrained and against cp."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from footprint import footprint
from targets import HARNESS, Targets
from transformers import AutoModelForCausalLM, LlamaConfig

# TinyLlama-1.1B's shape
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
PEER = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
model.save_pretrained(sys.argv[2], max_shard_size="5GB")
"""


def make_checkpoint(folder):
    """Three float32 .bin shards. Returns the size of the largest tensor, in MB."""
    config = LlamaConfig(**SHAPE, architectures=["LlamaForCausalLM"], tie_word_embeddings=False)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}
    noise = torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes))
    homes = {name: f"pytorch_model-0000{1 + 3 * n // len(shapes)}-of-00003.bin" for n, name in enumerate(shapes)}
    for file in set(homes.values()):
        part = {
            name: noise[n:][: shape.numel()].view(shape).clone()
            for n, (name, shape) in enumerate(shapes.items())
            if homes[name] == file
        }
        torch.save(part, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return noise.nbytes / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="another dtype times a cast too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        largest_mb = make_checkpoint(source)
        os.sync()
        print(f"{sum(file.stat().st_size for file in source.iterdir()) / 1e9:.2f} GB, in the page cache")
        commands = {
            "convert": [*HARNESS, "convert", source, target, "--dtype", arguments.dtype],
            "transformers": [sys.executable, "-c", PEER, source, target, arguments.dtype],
            "cp": ["cp", "-r", source, target],
        }
        runs = {name: [] for name in commands}
        footprint(*commands["cp"])  # a virtual machine is slow to hand out memory for the first time
        shutil.rmtree(target)
        for _ in range(arguments.repeats):
            for name, command in commands.items():
                runs[name].append(footprint(*command))
                shutil.rmtree(target)
    seconds = {name: median(run.seconds for run in found) for name, found in runs.items()}
    private = {name: max(run.private_mb for run in found) for name, found in runs.items()}
    for name, found in runs.items():
        print(f"{name}: {', '.join(f'{run.seconds:.2f}' for run in found)} s, {private[name]:.0f} MB private")
    targets = Targets()
    gain, cost = seconds["transformers"] / seconds["convert"], seconds["convert"] / seconds["cp"]
    if cost <= 1.3:  # either is enough
        targets.at_most("time against cp", cost, 1.3, "x")
    else:
        targets.at_least(f"speed against transformers (the time is {cost:.2f}x cp's)", gain, 2, "x")
    targets.at_most("private memory", private["convert"], round(500 + 2 * largest_mb), " MB")
    targets.exit()
