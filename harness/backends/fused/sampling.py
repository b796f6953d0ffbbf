"""Choosing tokens as transformers' `generate` does, so that the same seed gives the same tokens."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

# In the order in which transformers applies them: each option's processor, and the values that switch it off.
_PENALTIES = {
    "repetition_penalty": (transformers.RepetitionPenaltyLogitsProcessor, (None, 1.0)),
    "no_repeat_ngram_size": (transformers.NoRepeatNGramLogitsProcessor, (None, 0)),
}
_WARPERS = {
    "temperature": (transformers.TemperatureLogitsWarper, (None, 1.0)),
    "top_k": (transformers.TopKLogitsWarper, (None, 0)),
    "top_p": (transformers.TopPLogitsWarper, (None, 1.0)),
    "min_p": (transformers.MinPLogitsWarper, (None,)),
    "typical_p": (transformers.TypicalLogitsWarper, (None, 1.0)),
}
_DEFAULTS = {"top_k": 50}  # transformers' own


class Sampler:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._random = bool(options.get("do_sample"))
        options = {**_DEFAULTS, **options}
        known = _PENALTIES | _WARPERS if self._random else _PENALTIES
        self._processors = [make(options[key]) for key, (make, off) in known.items() if options.get(key) not in off]

    def __call__(self, history: Tensor, logits: Tensor) -> Tensor:
        """Each sequence's next token, computed where the logits are."""
        if self._processors or self._random or not logits.is_cuda:
            logits = logits.float()
        for processor in self._processors:
            logits = processor(history, logits)
        if self._random:
            return torch.multinomial(logits.softmax(-1), 1)[:, 0]
        # On a CPU, torch's argmax is not vectorised and NumPy's is.
        return logits.argmax(-1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(-1))
