"""How far one tensor lies from another, a chunk at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Error:
    """Over the elements that are finite in both."""

    absolute: float | None  # the largest difference, or None if there is no such element
    relative: float | None  # ‖difference‖ ÷ ‖reference‖
    cosine: float | None
    nan: int
    inf: int
    reference_nan: int
    reference_inf: int
    mismatched: int  # NaNs and infinities that the other lacks
    by_row: Tensor  # the relative error of each token's vector
    mean_square: float  # of the reference

    @property
    def typical(self) -> float:
        """The root mean square of the rows' errors. One huge activation would dominate `relative`, but not this."""
        return float(self.by_row.square().mean().sqrt())


def measure(chunks: Iterable[tuple[Tensor, Tensor]], real_rows: Tensor | None = None) -> Error:
    """The error of a tensor that has some rows, from float64 chunks of the reference's rows and its own."""
    parts, width = [], 1
    for reference, subject in chunks:
        width = reference.shape[1]
        counts = torch.zeros(len(reference), 6, dtype=torch.float64)
        if not (reference.sum() + subject.sum()).isfinite():
            finite = reference.isfinite() & subject.isfinite()
            unlike = ~finite & ~reference.isclose(subject, equal_nan=True)
            kinds = (subject.isnan(), subject.isinf(), reference.isnan(), reference.isinf(), unlike, ~finite)
            counts = torch.stack([kind.sum(1) for kind in kinds], 1).double()
            reference, subject = reference.where(finite, 0), subject.where(finite, 0)
        difference = subject - reference
        norms = [torch.linalg.vector_norm(values, dim=1) for values in (reference, subject, difference)]
        parts.append(torch.column_stack([*norms, difference.abs_().amax(1), counts]))
    rows = torch.cat(parts)
    if real_rows is not None:
        rows = rows[real_rows]
    references, subjects, differences = rows[:, :3].square().sum(0).tolist()
    nan, inf, reference_nan, reference_inf, mismatched, left_out = rows[:, 4:].sum(0).long().tolist()
    any_finite = left_out < len(rows) * width
    relative = math.sqrt(differences / references) if references else math.inf if differences else 0.0
    # A row of nearly nothing has no meaningful error of its own.
    floor = max(float(rows[:, 0].median()) / 100, 1e-30)
    product = math.sqrt(references) * math.sqrt(subjects)
    return Error(
        absolute=float(rows[:, 3].max()) if any_finite else None,
        relative=relative if any_finite else None,
        cosine=max(-1.0, min(1.0, (references + subjects - differences) / 2 / product)) if product else None,
        nan=nan,
        inf=inf,
        reference_nan=reference_nan,
        reference_inf=reference_inf,
        mismatched=mismatched,
        by_row=rows[:, 2] / rows[:, 0].clamp(min=floor),
        mean_square=references / (len(rows) * width),
    )
