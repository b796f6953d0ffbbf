"""One library's `generate` under a stopwatch, with nothing of ours. It prints the fastest call's seconds, as JSON.

python bare_library.py MODEL BACKEND DTYPE BATCH_SIZE NEW_TOKENS REPEATS
"""

import json
import os
import sys
import time

import torch
import transformers


def load(name, backend, dtype):
    options = {"torch_dtype": dtype}  # the spelling that IPEX's transformers knows too
    if backend in ("hf-int8", "hf-nf4"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=backend == "hf-int8",
            load_in_4bit=backend == "hf-nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if backend == "deepspeed":
        import deepspeed

        ranks = int(os.environ.get("WORLD_SIZE", 1))
        return deepspeed.init_inference(model, tensor_parallel={"tp_size": ranks}, dtype=dtype).module
    if backend == "bigdl":
        from bigdl.llm import optimize_model

        return optimize_model(model, low_bit="sym_int4", optimize_llm=False)
    if backend == "ipex":
        import intel_extension_for_pytorch as ipex

        model.config.lm_head_generation = True  # the last position only, as in transformers
        return ipex.llm.optimize(model, dtype=dtype, inplace=True)
    return model


def seconds(model, ids, new_tokens):
    start = time.perf_counter()
    with torch.no_grad():
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, eos_token_id=None)
    return time.perf_counter() - start


if __name__ == "__main__":
    name, backend, dtype, *counts = sys.argv[1:]
    batch_size, new_tokens, repeats = map(int, counts)
    model, ids = load(name, backend, getattr(torch, dtype)), torch.randint(100, 10_000, (batch_size, 32))
    for _ in range(2):
        seconds(model, ids, new_tokens)
    times = [min(seconds(model, ids, count) for _ in range(repeats)) for count in (1, new_tokens)]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(times))
