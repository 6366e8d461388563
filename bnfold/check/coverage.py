"""Which branches, loop bodies and functions of a model a set of samples reaches."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnx import helper

from bnfold.check.runtime import Feeds
from bnfold.check.subgraphs import Program
from bnfold.files.structure import Body


@dataclass(frozen=True)
class Place:
    """A subgraph or a function, named so that it is found again in another copy of the model."""

    outer: "Place | None"
    holder: str  # the first output of the node that holds a subgraph, or a function's name
    attribute: str | None = None

    def is_within(self, holders: Collection[str | None]) -> bool:
        return self.holder in holders or bool(self.outer and self.outer.is_within(holders))

    def __str__(self) -> str:
        return f"the {self.attribute or 'body'} of '{self.holder}'"


def coverage(program: Program, samples: Sequence[Feeds]) -> dict[Place, bool]:
    """For each place, whether it ran. A marker node is added to each, and looked for in onnxruntime's profile."""
    if not any(place.attribute for place, _ in _places(program.parsed.proto)):
        return {place: True for place, _ in _places(program.parsed.proto)}
    model = program.parsed.whole()
    places = list(_places(model))
    for number, (_, body) in enumerate(places):
        mark, zero = f"<place {number}>", helper.make_tensor("", onnx.TensorProto.FLOAT, [], [0])
        body.node.append(helper.make_node("Constant", [], [f"{mark} in"], value=zero))
        body.node.append(helper.make_node("Neg", [f"{mark} in"], [mark], mark))
    with TemporaryDirectory(prefix="bnfold-") as folder:
        runtime = replace(program.runtime, profile_prefix=Path(folder, "profile"))
        session = runtime.open(replace(program.file, source=model.SerializeToString()))
        try:
            for sample in samples:
                session.run(sample)
        finally:
            profile = Path(session.native.end_profiling())
        with profile.open("rb") as events:
            ran = {int(number) for event in events for number in re.findall(rb"<place (\d+)>", event)}
    return {place: number in ran for number, (place, _) in enumerate(places)}


def _places(model: onnx.ModelProto) -> Iterator[tuple[Place, Body]]:
    waiting: list[tuple[Place | None, Body]] = [(None, model.graph)]
    waiting += ((Place(None, function.name), function) for function in model.functions)
    for place, body in waiting:
        if place:
            yield place, body
        for node in body.node:
            waiting += ((Place(place, node.output[0], a.name), a.g) for a in node.attribute if a.HasField("g"))
