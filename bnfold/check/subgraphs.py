"""Cutting subgraphs out of a model's file, and running them."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bnfold.check.properties import TensorProperties
from bnfold.check.runtime import Feeds, Runtime, Tensors
from bnfold.check.workers import HALF_THE_CORES, two_at_a_time
from bnfold.files import wire
from bnfold.files.load import ModelFile
from bnfold.files.structure import Body, graphs_of
from bnfold.graph.operators import Tag, tagged

Edit = Callable[[onnx.ModelProto], Feeds]  # changes a subgraph's model, and returns the inputs that it has added

_FIRST_IR_WITH_HIDDEN_WEIGHTS = 4


class Program:
    """A model's file, parsed once, from which subgraphs are cut."""

    def __init__(self, file: ModelFile, runtime: Runtime) -> None:
        self.file, self.runtime = file, replace(runtime, pools_memory=False)
        # Mapping a file is much quicker than filling new memory with it.
        self.parsed = wire.parse(np.memmap(file.source, mode="r").data if isinstance(file.source, Path) else file.data)
        self.is_random, graph = _seed(self.parsed.proto), self.parsed.proto.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name for value in graph.input} - self.weights.keys()
        self._nodes = list(graph.node)
        self._reads = list(map(_reads, self._nodes))
        self._makers = {name: index for index, node in enumerate(self._nodes) for name in node.output if name}

    @property
    def opset(self) -> int | None:
        imports = self.parsed.proto.opset_import
        return next((each.version for each in imports if each.domain in ("", "ai.onnx")), None)

    @property
    def computed(self) -> Collection[str]:
        return self._makers.keys()

    @cached_property
    def activations(self) -> dict[str, str]:
        """The results of Relus and the like, each with its input. They take less time to compute again than to keep."""
        quick = tagged(Tag.RECTIFIER) | {"Clip", "HardSwish"}
        return {node.output[0]: node.input[0] for node in self._nodes if node.op_type in quick and node.input}

    def subgraph(self, outputs: Collection[str], given: Container[str] = ()) -> "Subgraph":
        """The nodes that compute `outputs` from the model's inputs and the tensors `given`."""
        chosen: set[int] = set()
        sources: dict[str, None] = {}
        waiting = list(outputs)
        while waiting:
            name = waiting.pop()
            index = self._makers.get(name)
            if index is None:
                sources[name] = None
            elif index not in chosen:
                chosen.add(index)
                reads = self._reads[index]
                sources.update(dict.fromkeys(name for name in reads if name in given))
                waiting += (name for name in reads if name not in given)
        inputs = [name for name in sources if name in self._inputs or name in self._makers]
        weights = [name for name in sources if name in self.weights]
        return Subgraph(self, [self._nodes[index] for index in sorted(chosen)], inputs, weights, list(outputs))


@dataclass(frozen=True)
class Subgraph:
    program: Program
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    weights: list[str]
    outputs: list[str]

    @cached_property
    def computed(self) -> list[str]:
        return [name for node in self.nodes for name in node.output if name]

    def run(self, samples: Sequence[Tensors], edit: Edit | None = None) -> list[Tensors]:
        """The outputs on each sample. A tensor that is both an input and computed is read from the sample."""
        return two_at_a_time(self.open(samples, HALF_THE_CORES if len(samples) > 1 else 0, edit), samples)

    def open(self, samples: Sequence[Tensors], threads: int, edit: Edit | None = None) -> Callable[[Tensors], Tensors]:
        """A function that runs the subgraph on any of these samples."""
        if not self.outputs:
            return lambda _sample: {}
        if self._is_random():  # each sample gets a new session, which restarts the seeds
            return lambda sample: self._open([sample], edit, threads)(sample)
        return self._open(samples, edit, threads)

    def _is_random(self) -> bool:
        functions = self.program.parsed.proto.functions
        return self.program.is_random and bool(_random_nodes(onnx.GraphProto(node=self.nodes), *functions))

    def _open(self, samples: Sequence[Tensors], edit: Edit | None, threads: int) -> Callable[[Tensors], Tensors]:
        program = self.program
        # Large weights are fed like inputs. As initializers, they would be copied three times on the way to a session.
        source, large = program.parsed
        fed = {name: np.require(large[name], requirements="A") for name in self.weights if name in large}
        renamed = {name: f"{name} (computed)" for name in set(self.inputs).intersection(self.computed)}
        names = [renamed.get(name, name) for name in self.outputs]
        model = onnx.ModelProto(
            ir_version=max(source.ir_version, _FIRST_IR_WITH_HIDDEN_WEIGHTS),
            opset_import=source.opset_import,
            functions=source.functions,
        )
        model.graph.node.extend(self.nodes)
        for node in model.graph.node if renamed else ():
            node.output[:] = [renamed.get(name, name) for name in node.output]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        model.graph.initializer.extend(program.weights[name] for name in self.weights if name not in fed)
        model.graph.sparse_initializer.extend(source.graph.sparse_initializer)
        fed |= edit(model) if edit else {}
        model.graph.input.extend(_declare(name, samples) for name in self.inputs)
        model.graph.input.extend(_declare(name, [fed]) for name in fed)
        runtime = replace(program.runtime, threads=threads)
        session = runtime.open(replace(program.file, source=model.SerializeToString()))

        def run(sample: Tensors) -> Tensors:
            results = session.run({name: sample[name] for name in self.inputs} | fed, names)
            return dict(zip(self.outputs, results.values(), strict=True))

        return run


def _declare(name: str, samples: Sequence[Tensors]) -> onnx.ValueInfoProto:
    """Declare an input with each dimension that is the same in all samples, as shape inference may need those."""
    shapes = {sample[name].shape for sample in samples}
    dims = [first if set(rest) <= {first} else None for first, *rest in zip(*shapes, strict=False)]
    kind = helper.np_dtype_to_tensor_dtype(samples[0][name].dtype)
    return helper.make_tensor_value_info(name, kind, dims if len(set(map(len, shapes))) == 1 else None)


def _reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the tensors that its subgraphs take from outside."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += (name for name in used if name not in own)
    return [name for name in names if name]


def _random_nodes(*bodies: Body) -> list[onnx.NodeProto]:
    nodes = (node for body in graphs_of(*bodies) for node in body.node)
    drawing = tagged(Tag.RANDOM)
    return [node for node in nodes if node.op_type in drawing or (node.op_type == "Dropout" and node.input[2:])]


def _seed(model: onnx.ModelProto) -> bool:
    """Give every random node a seed, so that two models draw the same numbers. Returns whether there are any."""
    drawing = _random_nodes(model.graph, *model.functions)
    for node in drawing:
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0))
    return bool(drawing)


class Partitions:
    """A model as a series of subgraphs, so that memory follows its widest place and not its depth.

    Each computes its `targets` from the tensors that earlier ones have left, and from those that are `given`.
    Tensors that are already `known`, for each sample, are not computed again.
    """

    def __init__(
        self,
        program: Program,
        targets: Iterable[Collection[str]],
        properties: Mapping[str, TensorProperties],
        given: Collection[str] = (),
        known: Sequence[Tensors] = (),
    ) -> None:
        self.subgraphs: list[Subgraph] = []
        self._kept = dict(enumerate(known))  # by sample
        self.known = frozenset(self._kept.get(0, ()))
        self._carried = set(self.known)  # the tensors that can be handed on to later subgraphs
        self._targets = list(targets)
        self._last_use: dict[str, int] = {}
        available = {*given, *self._carried}
        for index, names in enumerate(self._targets):
            subgraph = program.subgraph([name for name in names if name not in self._carried], available)
            self.subgraphs.append(subgraph)
            new = [name for name in subgraph.computed if name not in given and properties[name].is_array]
            self._carried.update(new)
            available.update(new)
            self._last_use.update(dict.fromkeys([*names, *subgraph.inputs], index))

    def run(self, index: int, samples: Sequence[Tensors], also: Iterable[str] = ()) -> list[Tensors]:
        """The samples with one subgraph's tensors added. The subgraphs must be run in order."""
        subgraph = self.subgraphs[index]
        later = {name for name, last in self._last_use.items() if last > index and name in self._carried}
        outputs = dict.fromkeys([*subgraph.outputs, *also, *(name for name in subgraph.computed if name in later)])
        known = [sample | self._kept.get(number, {}) for number, sample in enumerate(samples)]
        results = replace(subgraph, outputs=list(outputs)).run(known)
        known = [old | new for old, new in zip(known, results, strict=True)]
        self._kept = {number: {name: each[name] for name in later & each.keys()} for number, each in enumerate(known)}
        return [
            sample | {name: each[name] for name in (*self._targets[index], *subgraph.inputs, *outputs)}
            for sample, each in zip(samples, known, strict=True)
        ]
