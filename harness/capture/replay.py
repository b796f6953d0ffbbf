"""Running a module again in float64, on the input that it really had, from a reference capture's weights.

A capture names no code. Each formula here is tried, and one is used only if it reproduces the reference's own output.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.capture.distance import measure
from harness.capture.layout import Call
from harness.capture.reading import RankFile

MOST_ROWS = 128

Formula = Callable[[Tensor], Tensor]
_ACTIVATIONS: tuple[Formula, ...] = (F.silu, F.gelu, partial(F.gelu, approximate="tanh"), F.relu)


def replayed_error(
    reference: RankFile, subject: RankFile, calls: tuple[Call, Call], rows: Tensor, tolerance: float
) -> float | None:
    """The error that the subject's module adds to these rows, or None if we cannot replay it.

    `tolerance` is how closely a formula must give the reference's output.
    """
    files = (reference, subject)
    if any(not call.inputs or len(call.outputs) != 1 for call in calls):
        return None
    inputs, outputs = ([call.key(getattr(call, side)[0]) for call in calls] for side in ("inputs", "outputs"))
    (count, in_width), (out_count, out_width) = reference.size(inputs[0]), reference.size(outputs[0])
    if count != out_count or subject.size(inputs[1]) != (count, in_width):
        return None
    formulas = list(_formulas(reference, calls[0].module, in_width, out_width))
    if not formulas:
        return None
    given = torch.cat([file.rows(key, rows) for file, key in zip(files, inputs, strict=True)])
    returned = [file.rows(key, rows) for file, key in zip(files, outputs, strict=True)]
    for formula in formulas:
        for_reference, for_subject = formula(given).chunk(2)
        if measure([(returned[0], for_reference)]).typical <= tolerance:
            return measure([(for_subject, returned[1])]).typical
    return None


def choose_rows(errors: Tensor, real_rows: Tensor | None) -> Tensor:
    """The rows with the largest errors, and as many spread evenly, so that replay costs the same for any prompt."""
    places = torch.arange(len(errors)) if real_rows is None else real_rows.nonzero().flatten()
    if len(errors) <= MOST_ROWS:
        return places
    spread = torch.linspace(0, len(errors) - 1, MOST_ROWS // 2).long()
    return places[torch.cat([errors.topk(MOST_ROWS // 2).indices, spread]).unique()]


def _formulas(reference: RankFile, module: str, in_width: int, out_width: int) -> Iterator[Formula]:
    weight, bias_key = (reference.weights.get(f"{module}.{leaf}") for leaf in ("weight", "bias"))
    if weight is None:
        yield from _ACTIVATIONS if in_width == out_width else ()
        return
    if not reference.tensors.dtype(weight).is_floating_point:
        return
    has_bias = bias_key is not None and reference.tensors.shape(bias_key) == (out_width,)
    bias = reference.tensors.read(bias_key).double() if bias_key and has_bias else 0.0
    shape = reference.tensors.shape(weight)
    if shape == (out_width, in_width):
        yield lambda x: torch.cat([x @ chunk.T for chunk in reference.chunks(weight)], 1) + bias
    if shape == (in_width, out_width):  # GPT-2's Conv1D
        yield lambda x: _times_rows(x, reference.chunks(weight)) + bias
    epsilon = reference.modules[module].epsilon if module in reference.modules else None
    if shape == (in_width,) == (out_width,) and epsilon is not None:
        gain = reference.tensors.read(weight).double()
        yield lambda x: F.rms_norm(x, shape, gain, epsilon) + bias
        yield lambda x: F.layer_norm(x, shape, gain, eps=epsilon) + bias
        yield lambda x: F.rms_norm(x, shape, 1 + gain, epsilon)  # Gemma's


def _times_rows(x: Tensor, chunks: Iterator[Tensor]) -> Tensor:
    product, start = torch.zeros((), dtype=x.dtype), 0
    for chunk in chunks:
        product = product + x[:, start : start + len(chunk)] @ chunk
        start += len(chunk)
    return product
