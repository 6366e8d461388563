"""Applies merges and folds until none is left, and keeps an account of them."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from bnfold.algebra.blocked import Blocked
from bnfold.errors import BadInput
from bnfold.graph.analysis import Analysis
from bnfold.graph.editor import Editor
from bnfold.graph.history import Rewrite, RewriteId
from bnfold.graph.interface import relist_weights
from bnfold.graph.network import Network
from bnfold.graph.nodes import BATCHNORM, SUMS, op, required
from bnfold.graph.ops.maps import ARITHMETIC, check_norm
from bnfold.reports import Action, Outcome
from bnfold.rewrite import idioms, merge, tidy
from bnfold.rewrite.branches import is_root
from bnfold.rewrite.options import Options
from bnfold.rewrite.plan import plan_removal


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


@dataclass(frozen=True)
class Log:
    rewrites: tuple[Rewrite, ...]
    batchnorms: tuple[Outcome, ...]
    counts: Counter[str]  # by the name of the report's field
    notes: tuple[str, ...]
    multiplications: tuple[int | None, int | None] = (None, None)
    parameters: tuple[int, int] = (0, 0)


def optimise(model: ir.Model, analysis: Analysis, options: Options, excluded: Mapping[RewriteId, str]) -> Log:
    """Rewrite a model in place. `excluded` names the rewrites to leave out, each with what was wrong with it."""
    r = Rewriter(model, analysis, options, {key.position: fault for key, fault in excluded.items()})
    r.run()
    relist_weights(model)
    counts = Counter(constants_folded=r.constants_folded, layers_merged=r.layers_merged, nodes_tidied=r.nodes_tidied)
    notes = tuple(f"--keep '{pattern}' matches no node" for pattern in r.unused_patterns)
    return Log(tuple(r.rewrites), tuple(r.outcomes.values()), counts, notes)


class Rewriter:
    def __init__(self, model: ir.Model, analysis: Analysis, options: Options, left_out: Mapping[int, str]) -> None:
        self.rewrites: list[Rewrite] = []
        self.outcomes: dict[ir.Node, Outcome] = {}
        self.constants_folded = self.layers_merged = self.nodes_tidied = 0
        self._options = options
        self._editor = Editor(model, analysis)
        self._network = Network(analysis, self._editor)
        nodes = list(self._editor.position)
        self._network.spared.update(idioms.fused_constants(analysis, nodes))
        self._network.spared.update({nodes[position]: reason for position, reason in left_out.items()})
        self.unused_patterns = [pattern for pattern in options.keep if not self._spare(pattern)]
        for node in nodes:
            if op(node) == BATCHNORM:
                check_norm(analysis, node)
                self._record(node, "kept", "")

    def run(self) -> None:
        """Merging goes first, as it sees through maps, while a fold might move one into a shared tensor."""
        with np.errstate(all="ignore"):  # results that are not finite are caught where they matter
            done = None
            while done != len(self.rewrites):
                done = len(self.rewrites)
                if not self._options.adjacent_only:
                    self._sweep(self._tidy, tidy.TIDIERS)
                if self._options.merge and not self._options.adjacent_only:
                    self._sweep(self._merge, SUMS)
                self._sweep(self._fold, {BATCHNORM, *ARITHMETIC})
            self._network.write_units()
        for node, outcome in self.outcomes.items():
            if outcome.action == "kept" and node.graph is None:
                self._record(node, "folded", "nothing needs its result")

    def _sweep(self, rewrite: Callable[[ir.Node], None], kinds: Container[str]) -> None:
        position = self._editor.position
        for node in sorted((node for node in position if node.op_type in kinds), key=position.__getitem__):
            try:
                if node.graph is not None and op(node):
                    rewrite(node)
            except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
                # onnx's inference lets some impossible shapes and attributes through.
                raise BadInput(f"the graph around {self._editor.describe(node)} is malformed: {error}") from error

    def _spare(self, pattern: str) -> bool:
        names = self._editor.original_name
        matches = [node for node, name in names.items() if _matches(name, pattern)]
        self._network.spared.update(dict.fromkeys(matches, "is spared by --keep"))
        return bool(matches)

    def _fold(self, node: ir.Node) -> None:
        network, editor, is_norm = self._network, self._editor, op(node) == BATCHNORM
        try:
            step = network.step(node)
            if step is None or (not is_norm and idioms.is_parameter(network.analysis, node)):
                return
            network.precision(node.outputs[0])
            edits = plan_removal(network, node, step, self._options.adjacent_only)
        except Blocked as blocked:
            if is_norm:
                self._record(node, "kept", f"it {blocked}")
            return
        for absorber, unit in edits.units.items():
            network.set_unit(absorber, unit)
        for (reader, index), array in edits.constants.items():
            editor.set_array(reader, index, array, network.precision(required(reader, index)))
        for value in edits.changed:
            editor.rename(value)
        source = required(node, step.operand)
        editor.replace(node.outputs[0], source)
        cancelled = tidy.cancel_layout(network, source)
        self.nodes_tidied += len(cancelled)
        self.constants_folded += not is_norm
        if is_norm:
            self._record(node, "folded", self._list([*edits.units, *(reader for reader, _ in edits.constants)]))
        self._log(node, "folding", edits.visited + cancelled, tuple(edits.changed))

    def _merge(self, root: ir.Node) -> None:
        if not is_root(self._network, root):
            return
        merges, others = merge.plan_merges(self._network, root)
        if not merges:
            return
        for each in merges:
            nodes = [node for branch in each.branches for node in branch.nodes if node is not each.host]
            self.layers_merged += len(each.branches) - 1
            for node in nodes:
                if op(node) == BATCHNORM:
                    self._record(node, "merged", self._list([each.host]))
        merge.apply_merges(self._network, root, merges, others)
        self._log(root, "merging at", [root])

    def _tidy(self, node: ir.Node) -> None:
        if edited := tidy.TIDIERS[node.op_type](self._network, node):
            self.nodes_tidied += 1
            self._log(node, "removing", edited)

    def _list(self, absorbers: list[ir.Node]) -> str:
        names = [self._editor.describe(node) for node in dict.fromkeys(absorbers)]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"into {', '.join(names[:3])}{more}" if names else "it had no effect"

    def _record(self, node: ir.Node, action: Action, detail: str) -> None:
        self.outcomes[node] = Outcome(self._editor.original_name[node], action, detail)

    def _log(self, seed: ir.Node, verb: str, touched: list[ir.Node], rescaled: tuple[ir.Value, ...] = ()) -> None:
        position, description = self._editor.position, f"{verb} {self._editor.describe(seed)}"
        self.rewrites.append(
            Rewrite(RewriteId(verb, position[seed]), description, tuple(position[n] for n in touched), rescaled)
        )
