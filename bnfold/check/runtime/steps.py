"""Running a model step by step, so that memory follows its widest place and not its depth."""

from collections.abc import Callable, Collection, Iterable, Sequence

from bnfold.check.runtime import Tensors
from bnfold.check.runtime.pieces import Piece, Program


class Steps:
    """Each step computes some tensors from what earlier ones have left, and from those that are `given`."""

    def __init__(
        self,
        program: Program,
        steps: Iterable[Collection[str]],
        can_carry: Callable[[str], bool],
        given: Collection[str] = (),
    ) -> None:
        self.pieces: list[Piece] = []
        self._carried: set[str] = set()
        self._last_use: dict[str, int] = {}
        self._kept: dict[int, Tensors] = {}  # by sample
        available = set(given)
        for step, names in enumerate(steps):
            self.pieces.append(piece := program.piece([n for n in names if n not in self._carried], available))
            self._carried.update(new := [name for name in piece.computed if name not in given and can_carry(name)])
            available.update(new)
            self._last_use.update(dict.fromkeys([*names, *piece.inputs], step))

    def run(self, step: int, samples: Sequence[Tensors], also: Iterable[str] = ()) -> list[Tensors]:
        """The samples with the step's tensors added. The steps must be run in order."""

        def is_kept(name: str) -> bool:
            return name in self._carried and self._last_use.get(name, step) > step

        piece = self.pieces[step]
        known = [sample | self._kept.get(number, {}) for number, sample in enumerate(samples)]
        results = piece.with_outputs([*also, *filter(is_kept, piece.computed)]).run(known)
        known = [old | new for old, new in zip(known, results, strict=True)]
        self._kept = {n: {name: each[name] for name in filter(is_kept, each)} for n, each in enumerate(known)}
        return known
