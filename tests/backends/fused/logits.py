"""Logits along fixed tokens, from an engine and from plain transformers."""

import torch

from tests.backends.fused.tiny import VOCABULARY


def forced_tokens(request):
    shape = (len(request.input_ids), request.new_tokens)
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(2))


def forced_logits(engine, request):
    """[batch, steps, vocabulary]"""
    seen = []
    with torch.no_grad():
        engine.force(request, forced_tokens(request), lambda logits: seen.append(logits.cpu().clone()))
    return torch.stack(seen, 1)


def plain_logits(model, request):
    """The same from plain transformers: each sequence alone, in one pass, with no cache and no padding."""
    logits = []
    for ids, mask, tokens in zip(request.input_ids, request.attention_mask, forced_tokens(request), strict=True):
        whole = torch.cat([ids[mask.bool()], tokens[:-1].to(ids.device)])
        logits.append(model(whole[None], use_cache=False).logits[0, -request.new_tokens :].float().cpu())
    return torch.stack(logits)


def relative_error(found, expected):
    """Of the worst position."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
