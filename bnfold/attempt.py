"""One try at rewriting a model, and what its check says about each rewrite."""

from collections.abc import Callable
from itertools import chain

import onnx_ir as ir

from bnfold.check.boundaries import Boundaries
from bnfold.check.findings import Findings
from bnfold.check.judge import Judge
from bnfold.collector import collector_paused
from bnfold.graph.facts import Facts
from bnfold.graph.loading import Document, ModelFile, reopen
from bnfold.graph.nodes import BATCHNORM, computed_names
from bnfold.graph.preparing import inline_functions, relist_weights, unlist_weights
from bnfold.graph.structure import all_nodes, count_expanded
from bnfold.reports import Census, FoldReport
from bnfold.rewrite.engine import Options, Rewrite, Rewriter

LeftOut = dict[int, tuple[str, str]]  # by the position of its seed, a rewrite and what was wrong with it


class Attempt:
    """Edits the document's model as it is made."""

    @collector_paused()
    def __init__(
        self,
        document: Document,
        options: Options,
        left_out: LeftOut,
        make_judge: Callable[[Document, Facts], Judge] | None = None,
        inline: bool = False,
    ) -> None:
        self.document, model = document, document.model
        self._notes = [f"left out {rewrite}, as it {fault}" for rewrite, fault in left_out.values()]
        self._nodes_before = sum(1 for _ in all_nodes(model))
        if unlisted := unlist_weights(model):
            self._notes.append(
                f"took {unlisted} weights off the list of inputs, so that runtimes treat them as constant"
            )
        facts, original_names = Facts(model), computed_names(model.graph)
        self._judge = make_judge and make_judge(document, facts)
        if inline:
            inline_functions(model)
            facts = Facts(model)
            self._notes.append("inlined the model's functions, as BatchNorms fold across their borders")
        self._boundaries = make_judge and Boundaries(model)
        self._rewriter = Rewriter(model, facts, options, {seed: fault for seed, (_, fault) in left_out.items()})
        self._rewriter.run()
        relist_weights(model)
        self._notes += [f"--keep '{pattern}' matches no node" for pattern in self._rewriter.unused_patterns]
        self.rewrites = self._rewriter.rewrites
        names = computed_names(model.graph)
        self._shared, renamed = names & original_names, names - original_names
        self._checked = self._boundaries.of(self.rewrites, self._shared) if self._boundaries else []
        # onnxruntime computes float16 in float32 on a CPU, so an overflow shows only in a tensor that is fetched.
        self._watched = {
            value.name: rewrite
            for rewrite in self.rewrites
            for value in rewrite.rescaled
            if value.name and value.name in renamed and facts.info(value).dtype == ir.DataType.FLOAT16
        }

    def report(self, size: int) -> FoldReport:
        rewriter = self._rewriter
        outcomes = tuple(rewriter.outcomes.values())
        kept = sum(outcome.action == "kept" for outcome in outcomes)
        return FoldReport(
            Census(len(outcomes), self._nodes_before, self.document.file.size),
            Census(kept, sum(1 for _ in all_nodes(self.document.model)), size),
            outcomes,
            rewriter.constants_folded,
            rewriter.layers_merged,
            rewriter.nodes_tidied,
            tuple(self._notes),
        )

    def check(self, file: ModelFile) -> Findings:
        assert self._judge
        return self._judge.check(file, self._shared, self._checked, [*self._watched])

    def blame(self, findings: Findings) -> LeftOut:
        """The rewrites to leave out next: one for each tensor that differs, or else all that could not be checked."""
        blamed = LeftOut()
        for culprit in findings.culprits:
            fault = f"failed its check at '{culprit.tensor}', with an error of {culprit.error:.1e}"
            if culprit.passed:
                fault = "rounds the most, and all the rewrites together exceeded the tolerance"
            blamed |= {rewrite.seed: (rewrite.description, fault) for rewrite in self._suspects(culprit.tensor)[:1]}
        for name in () if findings.failures else sorted(findings.blank.intersection(self._checked)):
            fault = f"could not be checked: '{name}' was NaN or empty, so give --inputs"
            blamed |= {rewrite.seed: (rewrite.description, fault) for rewrite in self._suspects(name)}
        return blamed

    def _suspects(self, tensor: str) -> list[Rewrite]:
        assert self._boundaries
        if tensor in self._watched:
            return [self._watched[tensor]]
        return self._boundaries.suspects(tensor, self.rewrites, self._shared)


def gains_from_inlining(document: Document, options: Options) -> bool:
    """Functions are kept, unless more BatchNorms fold without them."""

    def left(inline: bool) -> int:
        return count_expanded(Attempt(reopen(document.file), options, {}, inline=inline).document.model)[BATCHNORM]

    model = document.model
    if not model.functions:
        return False
    calls = [node for node in all_nodes(model) if node.op_identifier() in model.functions]
    if any(map(options.keeps, chain(calls, *(function.all_nodes() for function in model.functions.values())))):
        return False  # inlining would remove or rename them
    return bool(count_expanded(model)[BATCHNORM] and (kept := left(False)) and left(True) < kept)
