"""Long bfloat16 prefills on processors that multiply bfloat16 with AMX or Arm's BF16.

There, our tiles multiply in float32. That costs nothing while memory is the limit, but with many rows it would waste
those units, so the products go to torch's own library.
"""

import torch
from torch.nn import functional

from harness.backends.fused.cpu.packing import from_panels
from harness.backends.fused.instructions import GATES, Instruction, Project

LEAST_ROWS = 512  # enough to pay for unpacking the weights
MOST_ROWS = 2048


def suits_library(step: Instruction) -> bool:
    return isinstance(step, Project) and step.projection.weight.dtype == torch.bfloat16


def project_with_library(step: Project, count: int) -> None:
    layer, inputs = step.projection, step.source[:count]
    if step.norm:
        inputs = functional.rms_norm(inputs, [layer.inputs], step.norm.gain, step.norm.epsilon)
    outputs = inputs.bfloat16() @ from_panels(layer.weight, layer.outputs, layer.gated)
    if layer.bias is not None:
        outputs += layer.bias
    if step.gate:
        gate, up = outputs.chunk(2, 1)
        outputs = GATES[step.gate](gate).mul_(up)
    if step.accumulate:
        step.target[:count] += outputs
    else:
        step.target[:count] = outputs
