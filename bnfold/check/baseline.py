"""What checking needs of the original: how to feed it, how to run it, and how closely others must follow it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from bnfold.check.inputs.feeder import Feeder, Sample
from bnfold.check.properties import Tolerances, check_tolerance, properties_of
from bnfold.check.runtime import HALF_THE_CORES, LoadFailed, RunFailed, Runtime, Tensors
from bnfold.check.subgraphs import Program
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.errors import CheckFailed
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM
from bnfold.graph.operators import Tag, tagged

T = TypeVar("T")

_SMALL_BYTES = 2**27  # larger models do one thing at a time, to save memory
_AHEAD_NUMBERS = 2**25  # in the tensors that are computed ahead, over all samples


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
        self.is_small = self.file.size <= _SMALL_BYTES
        self._sampling: list[Future[list[Sample]]] = []
        self._ahead: Future[list[Tensors]] | None = None

    @cached_property
    def program(self) -> Program:
        return Program(self.file, self.runtime)

    def run_ahead(self) -> None:
        """Start running the original on another thread, while the caller rewrites the model."""
        if self.is_small:
            pool = ThreadPoolExecutor(1)
            self._sampling = [pool.submit(lambda: self._first_samples)]
            self._ahead = pool.submit(self._likely_tensors, self.program)
            pool.shutdown(wait=False)

    def known(self, samples: list[Sample]) -> list[Tensors]:
        """The tensors that `run_ahead` has computed for these samples, if any. They are handed over only once."""
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead and not ahead.exception() and samples is self._first_samples else []

    def on_samples(self, task: Callable[[list[Sample]], T]) -> T:
        """Do a task with samples that the original accepts."""
        wait(self._sampling)
        if not self._feeder.may_be_refused:
            with suppress(LoadFailed, RunFailed):
                return task(self._first_samples)
        samples = self._accepted_samples
        try:
            return task(samples)
        except RunFailed as failure:
            raise CheckFailed(f"{failure}, on inputs that the original accepts") from None

    @cached_property
    def _first_samples(self) -> list[Sample]:
        """Finding out which samples the original accepts takes an extra run, so a safe guess is tried without."""
        if self._feeder.may_be_refused:
            return self._accepted_samples
        return list(self._feeder.samples(None, self._thorough))

    @cached_property
    def _accepted_samples(self) -> list[Sample]:
        """Raises CouldNotVerify if the original does not load or run."""
        runtime = replace(self.runtime, threads=HALF_THE_CORES if self.is_small and not self._thorough else 0)
        return list(self._feeder.samples(runtime.open(self.file), self._thorough))

    def _likely_tensors(self, program: Program) -> list[Tensors]:
        """What checking is likely to need, as far as it fits in memory: the inputs and results of the first layers."""
        samples = [sample.feeds for sample in self._sampling[0].result()]
        nodes = program.subgraph(self.outputs).nodes
        layers = [node for node in nodes if node.op_type in tagged(Tag.LAYER) or node.op_type == BATCHNORM]
        results = {node.output[0] for node in layers}
        folded_away = {node.input[0] for node in layers if node.op_type == BATCHNORM} & results
        likely = ({node.input[0] for node in layers} | results) - folded_away | set(self.outputs)
        names, total = [], 0
        for name in (name for node in nodes for name in node.output if name in likely):
            if self.properties[name].is_array and self.properties[name].is_data:
                total += self.properties[name].numbers_in(samples)
                if total > _AHEAD_NUMBERS:
                    break
                names.append(name)
        return program.subgraph(names).run(samples, in_background=True)
