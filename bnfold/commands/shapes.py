"""`--set-shape`: the model with other input shapes, which is then the original as far as folding and checking go."""

from dataclasses import replace

import onnx_ir as ir

from bnfold.check.baseline import Baseline, Checking
from bnfold.check.batching import BatchAxes, check_batching
from bnfold.check.runtime import LoadFailed, RunFailed
from bnfold.check.user_inputs import ShapesLike, by_name, parse_shapes
from bnfold.errors import BadInput
from bnfold.files.encode import to_proto
from bnfold.files.load import Document, reopen
from bnfold.graph.analysis import Analysis
from bnfold.graph.batching.batch_axis import BatchChange, find_batch_change
from bnfold.graph.batching.opening import open_batch
from bnfold.graph.interface import fed_inputs, relist_weights, unlist_weights
from bnfold.graph.preparing.functions import inline_functions
from bnfold.graph.preparing.input_shapes import Request, Sizes, declare, described, set_input_shapes, sizes_of

_NAMELESS = ("?", "-1", "None")


def reshaped(document: Document, shapes: ShapesLike, checking: Checking | None = None) -> tuple[Document, list[str]]:
    """The document at the shapes that the user gave, and notes. If there are any, the given model is edited too."""
    if not (request := _request(document.model, shapes)):
        return document, []
    model = document.model
    notes = unlist_weights(model)

    def snapshot() -> Document:
        relist_weights(model)
        source = to_proto(model, document.extras).SerializeToString()
        unlist_weights(model)
        return reopen(replace(document.file, source=source))

    change = find_batch_change(request)
    if change and model.functions:
        inline_functions(model)
        notes.append("inlined the model's functions, to follow the batch through them")
    notes += set_input_shapes(model, change.applied(request, change.old) if change else request)
    result = snapshot()
    if checking:
        _require_that_it_runs(result, document, request, checking)
    if change:
        axes = _open(model, request, change)
        original, result = result, snapshot()
        if checking:
            if not (verdict := check_batching(original, result, axes, checking)):
                raise replace(verdict, reason=f"with the new batch size, {verdict.reason}").failure(None)
            notes.append(f"checked the new batch size against the original, in batches of {change.old}")
        if isinstance(change.new, int):
            declare(model, request, forget=True)
            result = snapshot()
    return result, notes


def _request(model: ir.Model, shapes: ShapesLike) -> dict[ir.Value, Sizes]:
    """The new shape of each input that changes. A named dimension changes in all the inputs that have it."""
    inputs = {str(value.name): value for value in fed_inputs(model.graph)}
    request: dict[ir.Value, Sizes] = {}
    renamed: dict[int | str | None, int | str | None] = {}
    for name, words in by_name(parse_shapes(shapes), inputs, "--set-shape"):
        value = inputs[name]
        if not isinstance(value.type, ir.TensorType):
            raise BadInput(f"--set-shape names '{name}', which is not a tensor")
        if (old := sizes_of(value)) is None:
            old = (None,) * len(words)
        if len(old) != len(words):
            raise BadInput(f"--set-shape gives {len(words)} dimensions for '{name}', which has {len(old)}")
        pairs = list(zip(old, words, strict=True))
        request[value] = tuple((a if isinstance(a, str) else None) if b in _NAMELESS else b for a, b in pairs)
        renamed |= {a: b for a, b in pairs if isinstance(a, str) and a not in _NAMELESS and b not in _NAMELESS}
    for value in inputs.values():
        sizes = sizes_of(value) or ()
        if value not in request and not renamed.keys().isdisjoint(sizes):
            request[value] = tuple(renamed.get(size, size) for size in sizes)
    return request


def _open(model: ir.Model, request: Request, change: BatchChange) -> BatchAxes:
    layouts = open_batch(model, change.axes, change.old)
    name = change.new if isinstance(change.new, str) else "batch"
    declare(model, change.applied(request, name), forget=True)
    for value, layout in layouts.items():  # inference may lose track of a size that is known here
        if value.shape is not None and layout.per_sample == 1:
            value.shape = ir.Shape([name if axis == layout.axis else dim for axis, dim in enumerate(value.shape)])
    inputs = {str(value.name): axis for value, axis in change.axes.items()}
    return BatchAxes(inputs, {str(value.name): layout.axis for value, layout in layouts.items()}, change.old)


def _require_that_it_runs(result: Document, given: Document, request: Request, checking: Checking) -> None:
    """Not every size that a model needs shows in its graph. A model that never runs is left to verification."""

    def failure(document: Document) -> str | None:
        baseline = Baseline(document, Analysis(document.model), replace(checking, input_shapes=(), inputs=None))
        try:
            baseline.on_samples(lambda samples: checking.runtime.open(document.file).run(samples[0].feeds))
        except (LoadFailed, RunFailed) as error:
            return str(error)
        return None

    if (reason := failure(result)) and not failure(reopen(given.file)):
        raise BadInput(f"the model cannot take {described(request)}: {reason.partition('; if it needs')[0]}")
