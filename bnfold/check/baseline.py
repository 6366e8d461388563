"""What checking needs of the original: how to feed it, how to run it, and how closely others must follow it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from bnfold.check.inputs.feeder import Feeder, Sample
from bnfold.check.properties import Tolerances, check_tolerance, properties_of
from bnfold.check.runtime import LoadFailed, RunFailed, Runtime
from bnfold.check.subgraphs import Program
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import CheckFailed
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis

T = TypeVar("T")


@dataclass(frozen=True)
class Checking:
    """How the user wants a result checked."""

    tolerance: float | None
    input_shapes: ShapesLike
    inputs: ArraysLike
    seed: int
    runtime: Runtime

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)


class Baseline:
    """The original as it was before any edit. Nothing is run until it is asked for."""

    def __init__(
        self,
        document: Document,
        analysis: Analysis,
        checking: Checking,
        thorough: bool = False,
        more_thresholds: Mapping[str, Sequence[float]] = {},
    ) -> None:
        graph = document.model.graph
        self.file, self.runtime = document.file, checking.runtime
        self.outputs = list(dict.fromkeys(str(value.name) for value in graph.outputs))
        self.properties = properties_of(document.model, analysis)
        self.tolerances = Tolerances(self.properties, checking.tolerance)
        self._feeder = Feeder(graph, analysis, checking.input_shapes, checking.inputs, checking.seed, more_thresholds)
        self._thorough = thorough

    @cached_property
    def program(self) -> Program:
        return Program(self.file, self.runtime)

    @cached_property
    def _accepted_samples(self) -> list[Sample]:
        """Raises CouldNotVerify if the original does not load or run."""
        return list(self._feeder.samples(self.runtime.open(self.file), self._thorough))

    def on_samples(self, task: Callable[[list[Sample]], T]) -> T:
        """Do a task with samples that the original accepts.

        Finding out which it accepts takes an extra run. That is skipped if the first guess is likely to be right.
        """
        if not self._feeder.may_be_refused:
            with suppress(LoadFailed, RunFailed):
                return task(list(self._feeder.samples(None, self._thorough)))
        samples = self._accepted_samples
        try:
            return task(samples)
        except RunFailed as failure:
            raise CheckFailed(f"{failure}, on inputs that the original accepts") from None
