"""Which branches, loop bodies and functions of a model a set of samples reaches."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from bnfold.check.boundaries import Place
from bnfold.check.pieces import Program
from bnfold.check.runtime import Feeds, Runtime
from bnfold.files.load import ModelFile
from bnfold.files.structure import Body


@dataclass(frozen=True)
class _Profiling(Runtime):
    folder: str = ""

    def _options(self, file: ModelFile) -> Any:
        options = super()._options(file)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(self.folder, "profile"))
        return options


def coverage(program: Program, samples: Sequence[Feeds]) -> dict[Place, bool]:
    """For each place that computes something, whether it ran. onnxruntime's profile names the nodes that did."""
    if not any(
        attribute.HasField("g") for _, body in _places(program.model) for n in body.node for attribute in n.attribute
    ):
        return {place: True for place, _ in _places(program.model) if place}
    model = onnx.ModelProto.FromString(program.model.SerializeToString())
    places = [(place, body) for place, body in _places(model) if place]
    for number, (_, body) in enumerate(places):
        for index, node in enumerate(body.node):
            node.name = f"<place {number}> {index}"
    with TemporaryDirectory(prefix="bnfold-") as folder:
        runtime = _Profiling(program.runtime.custom_ops, folder=folder)
        session = runtime.open(replace(program.file, source=model.SerializeToString()))
        try:
            for sample in samples:
                session.run(sample)
        finally:
            profile = Path(session.native.end_profiling())
        with profile.open("rb") as events:
            ran = {int(number) for event in events for number in re.findall(rb"<place (\d+)>", event)}
    computes = (any(node.op_type != "Constant" for node in body.node) for _, body in places)
    return {place: number in ran for number, (place, _) in enumerate(places) if next(computes)}


def _places(model: onnx.ModelProto) -> Iterator[tuple[Place | None, Body]]:
    waiting: list[tuple[Place | None, Body]] = [(None, model.graph)]
    waiting += ((Place(None, function.name), function) for function in model.functions)
    for place, body in waiting:
        yield place, body
        for node in body.node:
            waiting += ((Place(place, node.output[0], a.name), a.g) for a in node.attribute if a.HasField("g"))
