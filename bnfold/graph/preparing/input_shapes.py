"""Giving a model's inputs other shapes, and refusing those that it cannot run."""

import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from bnfold.algebra.dims import Dim, Shape, fixed, product, unknown
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.inference.shapes import demanded
from bnfold.graph.interface import fed_inputs
from bnfold.graph.nodes import attribute, describe, op, operand, required, subgraphs, walk
from bnfold.graph.operators import Tag, has
from bnfold.graph.ops.settings import cuts
from bnfold.graph.shapes import Info, declared, rank_only
from bnfold.graph.storage import every_graph

Sizes = tuple[int | str | None, ...]  # a dynamic dimension has a name, or None
Request = Mapping[ir.Value, Sizes]

_RESIZED = "constants that the exporter derived from the old input size, such as a pool's window, stay as they are"


def sizes_of(value: ir.Value) -> Sizes | None:
    """The declared shape of an input."""
    if value.shape is None:
        return None
    return tuple((dim if dim > 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape)


def set_input_shapes(model: ir.Model, request: Request) -> list[str]:
    """Make input dimensions static, dynamic or another size, with no constant changed. Returns notes for the user."""
    given = Analysis(model)
    old = {value: _as_before(value, sizes) for value, sizes in request.items()}
    is_resized = old != request
    before = _analysis_at(model, old)
    problems = []
    for extra in (0, 1):  # most networks take even sizes, but some take only odd ones
        tried = {value: _with_trial_sizes(old[value], sizes, extra) for value, sizes in request.items()}
        after = _analysis_at(model, tried)
        problem = next(_stale_constants(model.graph, before, after), None) or _failure(model.graph, after, given)
        if not problem:
            break
        problems.append(problem if tried == request else f"with {described(tried)}, {problem}")
    else:
        advice = ". Export the model at that shape" if is_resized else ""
        raise BadInput(f"the model cannot take {described(request)}: {problems[0]}{advice}")
    notes = _take_working_branches(model, _analysis_at(model, request), given)
    declare(model, request, forget=is_resized)
    return [*notes, _RESIZED] if is_resized else notes


def described(request: Request) -> str:
    shapes = {value.name: ", ".join(str(size or "?") for size in sizes) for value, sizes in request.items()}
    return " and ".join(f"'{name}' of shape [{shape}]" for name, shape in shapes.items())


def declare(model: ir.Model, request: Request, forget: bool) -> None:
    """Write the inputs' shapes, and those that follow for the outputs. `forget` drops the sizes declared so far."""
    for graph in every_graph(model) if forget else ():
        inner_inputs = () if graph is model.graph else graph.inputs
        for value in (*inner_inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))
    renamed: dict[int | str | None, int | str | None] = {}
    for value, sizes in request.items():
        renamed |= {a: b for a, b in zip(sizes_of(value) or (), sizes, strict=False) if isinstance(a, str)}
        value.shape = ir.Shape(sizes)
    analysis = Analysis(model)
    names: dict[Dim, int | str | None] = {}
    for value in fed_inputs(model.graph):
        names.update(zip(analysis.shape(value) or (), sizes_of(value) or (), strict=False))
    for value in model.graph.outputs:
        if (shape := analysis.shape(value)) is None or value.is_graph_input():
            continue
        noted = tuple(renamed.get(size, size) for size in sizes_of(value) or ())
        noted = noted if len(noted) == len(shape) else (None,) * len(shape)
        pairs = zip(shape, noted, strict=True)
        value.shape = ir.Shape([dim if isinstance(dim, int) else names.get(dim) or old for dim, old in pairs])


def _as_before(value: ir.Value, sizes: Sizes) -> Sizes:
    """An input's old sizes, to compare with. A dimension that was dynamic had none, so it gets its new one."""
    old = declared(value).shape or sizes
    return tuple(a if isinstance(a, int) else b for a, b in zip(old, sizes, strict=True))


def _with_trial_sizes(old: Sizes, new: Sizes, extra: int) -> Sizes:
    """A dimension that becomes dynamic is tried at about twice its old size."""
    pairs = zip(old, new, strict=True)
    return tuple(2 * a - extra * (a > 1) if isinstance(a, int) and not isinstance(b, int) else b for a, b in pairs)


def _analysis_at(model: ir.Model, request: Request) -> Analysis:
    shapes = {x: tuple(size if isinstance(size, int) else unknown() for size in sizes) for x, sizes in request.items()}
    return Analysis(model, shapes)


def _failure(graph: ir.Graph, analysis: Analysis, given: Analysis) -> str | None:
    """The first node that cannot run at the shapes of `analysis`, of those that could at the `given` ones."""
    for node in graph:
        if op(node) == "If":
            taken = analysis.branch_taken(node)
            failures = [_failure(body, analysis, given) for body in (subgraphs(node) if taken is None else [taken])]
            if failures and all(failures):
                return failures[0]
        elif node not in given.invalid and _fails(analysis, node) and not _fails(given, node):
            shapes = (analysis.shape(value) for value in node.inputs[:2] if value)
            inputs = " and ".join(_shown(shape) for shape in shapes if shape is not None)
            target = analysis.constant(operand(node, 1)) if op(node) == "Reshape" else None
            if target is not None:
                return f"{describe(node)} cannot give {inputs.partition(' and ')[0]} the shape {target.tolist()}"
            return f"{describe(node)} cannot work on {inputs}"
    return None


def _take_working_branches(model: ir.Model, analysis: Analysis, given: Analysis) -> list[str]:
    """Replace each If of which only one branch can run now, since runtimes check both as they load a model."""
    editor, notes = Editor(model, analysis), []
    choices = [node for node in model.graph if op(node) == "If"]
    for node in choices:
        working = [body for body in subgraphs(node) if not _failure(body, analysis, given)]
        taken = analysis.branch_taken(node)
        has_failing = any(
            _fails(analysis, inner) and not _fails(given, inner) for body in subgraphs(node) for inner in walk(body)
        )
        if taken is None and len(working) == 1:
            taken = working[0]
            notes.append(f"only one branch of {describe(node)} can run at this shape, so its condition is not read")
        if taken is None or not has_failing or node.graph is None:
            continue
        choices += (inner for inner in taken if op(inner) == "If")
        results = list(taken.outputs)
        editor.inline(node, taken)
        for old, new in zip(node.outputs, results, strict=True):
            editor.replace(old, new)
        editor.prune(node.outputs, must_stay=lambda _: False)
    editor.finish()
    return notes


def _shown(shape: Shape) -> str:
    return f"[{', '.join(str(dim) if isinstance(dim, int) else '?' for dim in shape)}]"


def _fails(analysis: Analysis, node: ir.Node) -> bool:
    """onnx's inference finds most mismatches, but not those tested here."""
    if node in analysis.invalid:
        return True
    if not op(node) or not (source := operand(node, 0)) or (shape := analysis.shape(source)) is None:
        return False
    if op(node) == "Reshape" and fixed(shape) is not None and analysis.is_constant(operand(node, 1)):
        return product(shape) != product(analysis.shape(node.outputs[0]) or ())
    weight = analysis.info(operand(node, 1) or node.outputs[0])
    wanted = demanded(node, weight, rank_only(Info(shape=shape))).shape or ()
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(shape, wanted, strict=False)):
        return True
    if op(node) == "Conv" or has(node, Tag.POOL):
        return _is_too_small(node, shape[2:], attribute(node, "kernel_shape") or fixed((weight.shape or ())[2:]) or ())
    return False


def _is_too_small(node: ir.Node, sizes: Shape, kernel: tuple[int, ...]) -> bool:
    """Whether no window fits into the input."""
    if op(node).startswith("Global") or "SAME" in attribute(node, "auto_pad", ""):
        return False
    strides, dilations = (attribute(node, name) or [1] * len(kernel) for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * len(kernel)
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=False)):
        if isinstance(size, int) and size + sum(pads[axis :: len(kernel)]) + stride <= (taps - 1) * dilation + 1:
            return True
    return False


def _stale_constants(graph: ir.Graph, before: Analysis, after: Analysis) -> Iterator[str]:
    """A message for each node that would still run, but with a size hard-coded from the old input shape."""
    for node in graph:
        for body in subgraphs(node):
            yield from _stale_constants(body, before, after)
        if not op(node) or node in before.invalid or not operand(node, 0):
            continue
        old, new = before.shape(required(node)) or (), after.shape(required(node)) or ()
        changed = [axis for axis, pair in enumerate(zip(old, new, strict=False)) if len(set(fixed(pair) or ())) == 2]
        if changed and _keeps_old_size(node, changed, before, after):
            yield f"{describe(node)} holds a size that suits only the old shape"


def _common_bounds(source: Shape, result: Shape) -> dict[tuple[int, int], Dim]:
    """The pairs of axes at which a Reshape's input and output both start a new axis, with the size before them."""
    pairs = itertools.product(range(len(source)), range(len(result)))
    return {(i, j): size for i, j in pairs if (size := product(source[:i])) == product(result[:j])}


def _keeps_old_size(node: ir.Node, changed: list[int], before: Analysis, after: Analysis) -> bool:
    old, result = before.shape(required(node)) or (), before.shape(node.outputs[0]) or ()
    new_result = after.shape(node.outputs[0]) or ()
    if op(node) == "Resize":
        return bool(operand(node, 3)) and any(result[axis:][:1] == new_result[axis:][:1] for axis in changed)
    if op(node) in ("Reshape", "Flatten"):
        has_batch = 0 not in changed and len(result) > 1 and result[0] == old[0]
        if has_batch and fixed(new_result[:1]) not in (None, old[:1]):  # its -1 would take up the surplus
            return True
        new = after.shape(required(node)) or ()
        if fixed((*old, *result, *new, *new_result)) is not None:
            bounds = _common_bounds(old, result)
            lasting = {bounds[axes] for axes in _common_bounds(new, new_result) if axes in bounds}
            return result == new_result or lasting != set(bounds.values())
    if op(node) == "Slice":  # an end that stood for "to the end" would crop
        settings = [[each.constant(operand(node, index)) for index in range(1, 5)] for each in (before, after)]
        if all(after.is_constant(value) and before.is_constant(value) for value in node.inputs[1:] if value):
            was, now = (cuts(node, bounds) for bounds in settings)
            return any(
                axis % len(old) in changed and cut.end == now[axis].end == old[axis] for axis, cut in was.items()
            )
    return False
