"""Walking two captures in execution order, to tell the error that each module adds from the error that it inherits."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import torch

from harness.capture.distance import Error, measure
from harness.capture.layout import LOGITS, ROOT, Call
from harness.capture.reading import RankFile
from harness.capture.replay import choose_rows, replayed_error

# What rounding explains, in units of the coarser dtype's roundoff. benchmarks/capture.py prints the margins.
SMALLEST_ROUNDOFF = 1e-5  # long sums lose more than float32's one rounding, and float64 models do some steps in it
REPLAYED_ROUNDOFFS = 5
OWN_ROUNDOFFS = 8
# A module may enlarge the error that it is given by this much, and one whose insides we cannot see by more.
GROWTH, UNSEEN_GROWTH = 4, 8

_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_NOT_ACTIVATIONS = re.compile("mask|bias|position_ids", re.IGNORECASE)


@dataclass
class Finding:
    """One call of one module."""

    call: Call
    rank: int
    order: int = 0  # when its verdict was reached: as it returned, or at the first fault within it
    error: Error | None = None  # of its worst output, if any can be compared
    reason: str = ""  # why none can
    inherited: float = 0.0
    added: float = 0.0
    excess: float = 0.0  # the error ÷ what rounding explains. Above 1, it diverges.
    replayed: bool = False
    place: str = ""  # where a fault lies, if that is not simply in this module


@dataclass
class _Scope:
    """The code between a module's children, such as attention's softmax or a layer's residual sum."""

    finding: Finding | None
    seen: float = 0.0  # the worst error that it has been handed so far
    unseen: bool = False
    gain: float = 1.0
    blind: bool = False  # whether some of what ran in it could not be compared


class Walk:
    """Compares one rank's file of the reference with one of the subject.

    `others` are further ranks of either, given when the two are sharded differently.
    """

    def __init__(self, reference: RankFile, subject: RankFile, others: list[tuple[RankFile, RankFile]]) -> None:
        self.reference, self.subject, self._others = reference, subject, others
        self.roundoff = max(reference.roundoff, subject.roundoff, SMALLEST_ROUNDOFF)
        self.findings: list[Finding] = []
        self._partners = {(call.step, call.module, call.call): call for call in subject.calls}
        self._children: dict[int | None, list[int]] = defaultdict(list)
        for index, call in enumerate(reference.calls):
            self._children[call.parent].append(index)
        self._cached: dict[str, tuple[float, float]] = {}  # attention reads earlier steps' keys and values
        self._clock = count()

    def run(self) -> list[Finding]:
        steps = min(self.reference.tokens.shape[1], self.subject.tokens.shape[1])
        outside = _Scope(None, unseen=True, blind=ROOT not in self.reference.modules)
        for index in self._children[None]:
            if self.reference.calls[index].step < steps:
                self._visit(index, outside)
        return self.findings

    def _visit(self, index: int, outer: _Scope) -> None:
        call = self.reference.calls[index]
        partner = self._partners.get((call.step, call.module, call.call))
        finding = Finding(call, self.subject.rank)
        given = self._compare(call, partner, "inputs")
        if given:
            finding.inherited = max(map(_carried, given))
            before = f"before {call.module}" + ", maybe in what could not be compared" * outer.blind
            self._judge(outer.finding or finding, given, outer, before if outer.finding else "before it")
        inputs_unknown = not given and bool(self._activations(call, "inputs") or call.module == LOGITS)
        scope = self._open_scope(finding, outer, inputs_unknown)
        for child in self._children[index]:
            self._visit(child, scope)

        returned = self._compare(call, partner, "outputs")
        if returned:
            finding.error = max(returned, key=lambda error: (error.mismatched, error.typical))
            if not self._replay(finding, partner, index, given):
                self._judge(finding, returned, scope, "in it, or in what could not be compared before it" * scope.blind)
            outer.seen = max(outer.seen, *map(_carried, returned))
            if outer.finding is None or outer.finding.call.module == ROOT:
                # The head gets one position, maybe the worst.
                outer.seen = max(outer.seen, *(float(error.by_row.max()) for error in returned))
        else:
            finding.reason = self._why_not(call, partner)
            outer.seen = max(outer.seen, scope.seen)
            outer.blind |= bool(self._activations(call, "outputs"))
        if finding.excess <= 1:
            finding.order = next(self._clock)
        self.findings.append(finding)
        self._note_scale(call, outer, returned)
        if self._is_attention(call.module):
            self._cached[call.module] = (scope.seen, scope.gain)

    def _open_scope(self, finding: Finding, outer: _Scope, inputs_unknown: bool) -> _Scope:
        module = finding.call.module
        unseen = any(module in file.modules and file.modules[module].opaque for file in (self.reference, self.subject))
        if inputs_unknown:  # then it answers for the code that made them, too
            finding.inherited = outer.seen
            return _Scope(finding, outer.seen, unseen or outer.unseen or outer.blind, outer.gain, outer.blind)
        seen, gain = self._cached.get(module, (0.0, 1.0))
        return _Scope(finding, max(finding.inherited, seen), unseen, gain)

    def _note_scale(self, call: Call, outer: _Scope, returned: list[Error]) -> None:
        """Softmax turns a relative error in queries and keys into one that is larger by the size of their product."""
        if outer.finding and self._is_attention(outer.finding.call.module):
            keys = [call.key(path) for path in self._activations(call, "outputs")]
            errors = returned or [measure((chunk, chunk) for chunk in self.reference.chunks(key)) for key in keys]
            outer.gain = max([outer.gain, *(error.mean_square for error in errors)])

    def _is_attention(self, module: str) -> bool:
        return module in self.reference.modules and bool(_ATTENTION.search(self.reference.modules[module].kind))

    def _judge(self, finding: Finding, errors: list[Error], scope: _Scope, place: str) -> None:
        """Hold a module to account for tensors that its own code made from what it had been handed."""
        worst = max(map(_carried, errors))
        explained = (OWN_ROUNDOFFS * self.roundoff + GROWTH * scope.seen) * scope.gain
        if scope.unseen:
            explained *= UNSEEN_GROWTH
        if scope.seen < torch.inf:
            self._charge(finding, worst - scope.seen, worst / explained, place)
        scope.seen = max(scope.seen, worst)

    def _charge(self, finding: Finding, added: float, excess: float, place: str) -> None:
        if excess > 1 >= finding.excess:
            finding.order, finding.place = next(self._clock), place
        finding.added, finding.excess = max(finding.added, added), max(finding.excess, excess)

    def _replay(self, finding: Finding, partner: Call | None, index: int, given: list[Error]) -> bool:
        call, error = finding.call, finding.error
        if not (self.reference.weights and partner and error and given) or self._children[index] or error.mismatched:
            return False
        added: float | None = 0.0
        if error.absolute or any(each.absolute for each in given):
            rows = choose_rows(error.by_row, self.reference.real_rows(call.key(call.outputs[0]), call.step))
            tolerance = REPLAYED_ROUNDOFFS * max(self.reference.roundoff, SMALLEST_ROUNDOFF)
            added = replayed_error(self.reference, self.subject, (call, partner), rows, tolerance)
            finding.replayed = added is not None
        if added is not None:
            self._charge(finding, added, added / (REPLAYED_ROUNDOFFS * self.roundoff), "")
        return added is not None

    def _activations(self, call: Call, side: str) -> list[str]:
        """The paths of a call's floating-point tensors, without masks."""
        return [
            path
            for path in getattr(call, side)
            if self.reference.tensors.dtype(call.key(path)).is_floating_point
            and all(self.reference.size(call.key(path)))
            and not _NOT_ACTIVATIONS.search(path)
        ]

    def _compare(self, call: Call, partner: Call | None, side: str) -> list[Error]:
        errors = []
        for path in self._activations(call, side) if partner else ():
            key, other = call.key(path), _counterpart(call, partner or call, side, path)
            if not other or not _same_layout(self.reference.tensors.shape(key), self.subject.tensors.shape(other)):
                continue
            if not self._is_shard(call, key, other):
                chunks = zip(self.reference.chunks(key), self.subject.chunks(other), strict=True)
                errors.append(measure(chunks, self.reference.real_rows(key, call.step)))
        return errors

    def _is_shard(self, call: Call, reference_key: str, subject_key: str) -> bool:
        """A slice or a partial sum can have the whole tensor's shape. It gives itself away by differing by rank."""
        if call.module in (ROOT, LOGITS) or call.module.rpartition(".")[2].isdigit():
            return False  # between layers every rank must hold the whole, so a difference there is a fault
        for first, other in self._others:
            key = reference_key if first is self.reference else subject_key
            if key not in other.tensors or first.tensors.shape(key) != other.tensors.shape(key):
                return True
            chunks = zip(first.chunks(key), other.chunks(key), strict=True)
            if measure(chunks, first.real_rows(key, call.step)).typical > OWN_ROUNDOFFS * self.roundoff:
                return True
        return False

    def _why_not(self, call: Call, partner: Call | None) -> str:
        if partner is None:
            return "in one capture only"
        if not self._activations(call, "outputs"):
            return "no floating-point output"
        return "sharded differently" if self._others else "outputs of different shapes"


def _same_layout(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Some engines merge the batch and position dimensions, which leaves the rows in the same order."""
    return first == second or any(
        len(apart) == 3 and merged in ((apart[0] * apart[1], apart[2]), (1, apart[0] * apart[1], apart[2]))
        for apart, merged in ((first, second), (second, first))
    )


def _carried(error: Error) -> float:
    return torch.inf if error.mismatched else error.typical


def _counterpart(call: Call, partner: Call, side: str, path: str) -> str | None:
    """Versions of transformers differ in whether a module's main tensor is named, bare or the first of a tuple."""
    paths = getattr(partner, side)
    if path in paths:
        return partner.key(path)
    main = ("output", "output/0", "input/0", "input/hidden_states")
    return next((partner.key(other) for other in paths if other in main), None) if path in main else None
