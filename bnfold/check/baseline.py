"""What checking needs of the original: how to feed it, how to run it, and how closely others must follow it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from bnfold.check.inputs.feeder import Feeder, Sample
from bnfold.check.properties import Tolerances, check_tolerance, properties_of
from bnfold.check.runtime import Feeds, LoadFailed, RunFailed, Runtime, Tensors
from bnfold.check.subgraphs import Program, Subgraph
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.check.workers import HALF_THE_CORES, SMALL_MODEL_BYTES, Workers
from bnfold.errors import CheckFailed
from bnfold.files.load import Document
from bnfold.graph.analysis import Analysis
from bnfold.graph.nodes import BATCHNORM
from bnfold.graph.operators import Tag, tagged

T = TypeVar("T")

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
        self._thorough, self._extent = thorough, self._feeder.extent(document.model, analysis)
        self.is_small = self.file.size <= SMALL_MODEL_BYTES
        # Finding out which samples the original accepts takes a session and a run more, so a guess is tried without.
        self._trusts_guess = not self._feeder.may_be_refused
        self._starting: Future[None] | None = None
        self._ahead: Callable[[], list[Tensors]] = list

    @cached_property
    def program(self) -> Program:
        return Program(self.file, self.runtime)

    @contextmanager
    def running_ahead(self) -> Iterator[None]:
        """Run the original on another thread, while the caller rewrites the model."""
        self._trusts_guess = True
        with Workers(1) as workers:
            if self.is_small:
                self._starting = workers.submit(self._run_ahead, self.program, workers)
            yield
        self._ahead = list  # whatever is left of it has been stopped

    def known(self) -> list[Tensors]:
        """The tensors that were computed ahead for each sample, if any. They are handed over only once."""
        ahead, self._ahead = self._ahead, list
        return ahead()

    def on_samples(self, task: Callable[[list[Sample]], T]) -> T:
        """Do a task with samples that the original accepts."""
        if self._starting:
            self._starting.result()
        if self._trusts_guess:
            with suppress(LoadFailed, RunFailed):
                return task(self._guessed_samples)
            self._trusts_guess, self._ahead = False, list
        samples = self._accepted_samples
        try:
            return task(samples)
        except RunFailed as failure:
            raise CheckFailed(f"{failure}, on inputs that the original accepts") from None

    @cached_property
    def _guessed_samples(self) -> list[Sample]:
        return list(self._feeder.samples(None, self._thorough, self._extent))

    @cached_property
    def _accepted_samples(self) -> list[Sample]:
        """Raises CouldNotVerify if the original does not load or run."""
        runtime = replace(self.runtime, threads=HALF_THE_CORES if self.is_small and not self._thorough else 0)
        return list(self._feeder.samples(runtime.open(self.file), self._thorough, self._extent))

    def _run_ahead(self, program: Program, workers: Workers) -> None:
        if self._feeder.may_be_refused and self._runs_to_the_end(program):
            return
        self._trusts_guess = not self._feeder.may_be_refused
        samples = [sample.feeds for sample in (self._guessed_samples if self._trusts_guess else self._accepted_samples)]
        with suppress(LoadFailed):  # checking will meet it again
            self._ahead = workers.map_later(
                self._likely_needed(program, samples).open(samples, HALF_THE_CORES), samples
            )

    def _runs_to_the_end(self, program: Program) -> bool:
        """Whether running ahead reaches the outputs on the guessed samples, which shows that they are accepted."""
        samples = [sample.feeds for sample in self._guessed_samples]
        subgraph = self._likely_needed(program, samples)
        if not set(self.outputs) <= set(subgraph.outputs):
            return False
        try:
            # The last samples have the odd sizes, so a refusal comes early.
            results = list(map(subgraph.open(samples, HALF_THE_CORES), reversed(samples)))
        except (LoadFailed, RunFailed):
            return False
        self._ahead = lambda: results[::-1]
        return True

    def _likely_needed(self, program: Program, samples: list[Feeds]) -> Subgraph:
        """What checking is likely to need, as far as it fits in memory: the inputs and results of the first layers."""
        nodes = program.subgraph(self.outputs).nodes
        layers = [node for node in nodes if node.op_type in tagged(Tag.LAYER) or node.op_type == BATCHNORM]
        results = {node.output[0] for node in layers}
        folded_away = {node.input[0] for node in layers if node.op_type == BATCHNORM} & results
        inputs = {program.activations.get(node.input[0], node.input[0]) for node in layers}
        likely = (inputs | results) - folded_away | set(self.outputs)
        names, total = [], 0
        for name in (name for node in nodes for name in node.output if name in likely):
            if self.properties[name].is_array and self.properties[name].is_data:
                total += self.properties[name].numbers_in(samples)
                if total > _AHEAD_NUMBERS:
                    break
                names.append(name)
        return program.subgraph(names)
