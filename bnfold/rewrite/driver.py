"""Runs passes until none finds anything to do, and keeps the log. It knows no pass by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.errors import InternalError
from bnfold.graph.editing.editor import Editor
from bnfold.graph.editing.history import Rewrite, RewriteId
from bnfold.reports import Action
from bnfold.rewrite.edit import Edit, commit
from bnfold.rewrite.passes.base import Context, Pass

_MOST_REWRITES_PER_NODE = 64  # real models need fewer than one


class Removal(NamedTuple):
    action: Action
    destinations: tuple[str, ...]


class Driver:
    """`skipped` names the passes to leave out, and `excluded` single rewrites, each with what was wrong with it."""

    def __init__(self, context: Context, editor: Editor, skipped: set[str], excluded: Mapping[RewriteId, str]) -> None:
        self.context, self.origins, self._editor, self._excluded = context, context.model.origins, editor, excluded
        self.skipped = skipped
        self.rewrites: list[Rewrite] = []
        self.removals: dict[int, Removal] = {}  # by position in the original
        self.obstacles: dict[str, dict[int, Blocked]] = {}  # by pass and position: those of its latest sweep
        self.counts: Counter[str] = Counter()
        self.notes: dict[str, None] = {}
        self._passes: dict[type[Pass], Pass] = {}
        self._swept_at: dict[type[Pass], int] = {}  # the number of rewrites when each pass last began
        self._most_rewrites = _MOST_REWRITES_PER_NODE * len(self.origins)

    def run(self, passes: Sequence[type[Pass]]) -> None:
        while waiting := [kind for kind in passes if self._swept_at.get(kind) != len(self.rewrites)]:
            if len(self.rewrites) > self._most_rewrites:
                raise InternalError(f"rewriting does not end: the last step was {self.rewrites[-1].description}")
            for kind in waiting:
                self._swept_at[kind] = len(self.rewrites)
                self._sweep(self._passes.get(kind) or self._passes.setdefault(kind, kind(self.context)))

    def _sweep(self, current: Pass) -> None:
        obstacles = self.obstacles[current.name] = {}
        for node in self.origins.present(current.op_types):
            if node.graph is None:  # an edit of this sweep has removed it
                continue
            position = self.origins[node].position
            try:
                if current.name in self.skipped:
                    raise Blocked("is left alone by --skip", Cause.OPTION)
                if self._excluded and (reason := self._excluded.get(RewriteId(current.name, position))):
                    raise Blocked(reason, Cause.UNCHECKED)
                self.context.model.check_editable(node)
                edit = current.plan(node)
            except Blocked as blocked:
                obstacles[position] = blocked.detached()
                continue
            if edit:
                self._commit(current, RewriteId(current.name, position), node, edit)
        self.notes.update(dict.fromkeys(sorted(current.notes)))
        current.end_sweep()

    def _commit(self, current: Pass, key: RewriteId, node: ir.Node, edit: Edit) -> None:
        origins, known = self.origins, len(self.origins)
        description = f"the pass {current.name} at {origins.describe(node)}"
        removal = Removal(current.action, tuple(dict.fromkeys(map(origins.describe, edit.destinations))))
        edited, removed = commit(self.context.model, self._editor, edit)
        self.removals.update((origins[gone].position, removal) for gone in removed if origins[gone].name is not None)
        touched = tuple({origins[each].position: None for each in (node, *edited)})
        self.rewrites.append(Rewrite(key, description, touched, tuple(edit.changed)))
        self.counts.update(edit.counts)
        if current.counter:
            added = len(origins) - known
            self.counts[current.counter] += max(len(removed) - added, 0)
        self.notes.update(dict.fromkeys(edit.notes))
