"""Expected values, from plain transformers and nothing of ours."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def greedy(name, prompts, new_tokens):
    """Each prompt alone, with no cache, no padding and no `generate`."""
    model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    results = []
    for prompt in prompts:
        ids = tokenizer(prompt)["input_ids"]
        for _ in range(new_tokens):
            with torch.no_grad():
                ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        results.append(ids[-new_tokens:])
    return results


def kl(reference_logits, logits):
    """KL(reference ‖ other) at each position."""
    pair = [torch.distributions.Categorical(logits=side.double()) for side in (reference_logits, logits)]
    return torch.distributions.kl_divergence(*pair)


def token_lists(row):
    return [list(ids) for ids in row["output_ids"]]
