"""The decode loop, which is the same on every device and with every switch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.backends.base import Facts, Request
from harness.backends.fused.sampling import Sampler
from harness.backends.fused.steps import Steps


@dataclass
class FusedEngine:
    model: nn.Module
    facts: Facts
    steps: Steps
    device_sampling: bool = True
    run_ahead: bool = True

    def generate(self, request: Request, mark: Callable[[], None]) -> Tensor:
        device, width = request.input_ids.device, request.input_ids.shape[1]
        home = device if self.device_sampling else torch.device("cpu")
        history = nn.functional.pad(request.input_ids.to(home), (0, request.new_tokens))
        sample = Sampler(request.sampling)
        stops = _Stops(request, home) if request.stop_ids else None
        ahead = self.run_ahead and home.type == "cuda"

        logits = self.steps.prefill(request)
        for length in range(width, width + request.new_tokens):
            tokens = sample(history[:, :length], logits.to(home))
            history[:, length] = tokens
            mark()
            if stops:
                stops.note(tokens)
            if home.type == "cuda" and not ahead:
                torch.cuda.current_stream().synchronize()
            if length + 1 == history.shape[1] or (stops and not ahead and stops.all_ended()):
                break
            logits = self.steps.decode(tokens.to(device))
            # Asked after the next step is queued, so the GPU never idles. At the end that one step is wasted.
            if stops and ahead and stops.all_ended():
                break
        return history[:, width : length + 1].to(device)

    def force(self, request: Request, tokens: Tensor, observe: Callable[[Tensor], None]) -> None:
        observe(self.steps.prefill(request).float())
        for column in tokens.to(request.input_ids.device).unbind(1)[:-1]:
            observe(self.steps.decode(column).float())


class _Stops:
    """Whether every sequence has met a stop id. Asking waits for the last `note`, and for no later work."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self._ids = torch.tensor(request.stop_ids, device=device)
        self._ended = torch.zeros(len(request.input_ids), dtype=torch.bool, device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._answer = torch.zeros((), dtype=torch.bool, pin_memory=device.type == "cuda")

    def note(self, tokens: Tensor) -> None:
        self._ended |= (tokens[:, None] == self._ids).any(1)
        self._answer.copy_(self._ended.all(), non_blocking=True)
        if self._copied:
            self._copied.record()

    def all_ended(self) -> bool:
        if self._copied:
            self._copied.synchronize()
        return bool(self._answer)
