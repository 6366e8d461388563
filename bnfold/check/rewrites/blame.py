"""Which of several suspects is the cause of a fault."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bnfold.graph.editing.history import Rewrite


@dataclass(frozen=True)
class Fault:
    """A reason to leave rewrites out."""

    reason: str  # completes "it ..."
    suspects: Sequence[Rewrite]  # the likeliest first
    blames_all: bool = False  # or else one of them is the cause


def narrowed(faults: Sequence[Fault], faults_without: Callable[[list[Rewrite]], Iterable[Fault]]) -> list[Fault]:
    """The faults with one suspect each: the first one whose absence, with those before it, makes the fault go.

    All faults are bisected at once, since each try rewrites and checks the whole model.
    """
    certain = [rewrite for fault in faults if fault.blames_all for rewrite in fault.suspects]
    searched = [fault for fault in faults if fault.suspects and not fault.blames_all]
    spans = [range(len(fault.suspects)) for fault in searched]
    while any(len(span) > 1 for span in spans):
        cuts = [span.start + max(len(span) // 2, 1) for span in spans]
        absent = [rewrite for fault, cut in zip(searched, cuts, strict=True) for rewrite in fault.suspects[:cut]]
        left = {r.id for fault in faults_without(certain + absent) if not fault.blames_all for r in fault.suspects}
        for index, (fault, span, cut) in enumerate(zip(searched, spans, cuts, strict=True)):
            remains = any(rewrite.id in left for rewrite in fault.suspects[cut : span.stop])
            spans[index] = range(cut, span.stop) if remains else range(span.start, cut)
    found = [Fault(fault.reason, [fault.suspects[span.start]]) for fault, span in zip(searched, spans, strict=True)]
    return found + [fault for fault in faults if fault.blames_all]
