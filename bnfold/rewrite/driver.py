"""Runs passes until none finds anything to do. It knows none of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from bnfold.algebra.blocked import Blocked, Cause
from bnfold.graph.editing.editor import Editor
from bnfold.graph.editing.history import Rewrite, RewriteId
from bnfold.graph.view import ModelView
from bnfold.reports import Action
from bnfold.rewrite.commit import commit
from bnfold.rewrite.edit import Edit, Pass
from bnfold.rewrite.options import Options


class Removal(NamedTuple):
    action: Action
    destinations: tuple[str, ...]


@dataclass
class Driver:
    """`excluded` names the rewrites to leave out, each with what was wrong with it."""

    model: ModelView
    editor: Editor
    options: Options
    excluded: Mapping[RewriteId, str]
    rewrites: list[Rewrite] = field(default_factory=list)
    removals: dict[int, Removal] = field(default_factory=dict)  # by position in the original
    obstacles: dict[RewriteId, Blocked] = field(default_factory=dict)  # those of the latest try
    counts: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)
    _swept_at: dict[type[Pass], int] = field(default_factory=dict)  # the number of rewrites when each last began

    def run(self, passes: Sequence[type[Pass]]) -> None:
        while waiting := [kind for kind in passes if self._swept_at.get(kind) != len(self.rewrites)]:
            for kind in waiting:
                self._swept_at[kind] = len(self.rewrites)
                self._sweep(kind)

    def _sweep(self, kind: type[Pass]) -> None:
        origins, rewrite = self.model.origins, kind(self.model, self.options)
        for node in origins.present(kind.op_types):
            if node.graph is None:
                continue
            self.obstacles.pop(key := RewriteId(kind.name, origins[node].position), None)
            try:
                if key in self.excluded:
                    raise Blocked(self.excluded[key], Cause.UNCHECKED)
                self.model.check_editable(node)
                edit = rewrite.plan(node)
            except Blocked as blocked:
                self.obstacles[key] = Blocked(str(blocked), blocked.cause)  # a traceback would keep its plan alive
                continue
            if edit:
                self._commit(kind, key, node, edit)
        self.notes.update(dict.fromkeys(sorted(rewrite.notes)))

    def _commit(self, kind: type[Pass], key: RewriteId, node: ir.Node, edit: Edit) -> None:
        origins, known = self.model.origins, len(self.model.origins)
        description = f"{kind.name} {origins.describe(node)}"
        removal = Removal(kind.action, tuple(dict.fromkeys(map(origins.describe, edit.destinations))))
        edited, removed = commit(self.model, self.editor, edit)
        self.removals.update((origins[gone].position, removal) for gone in removed if origins[gone].name is not None)
        touched = tuple({origins[each].position: None for each in (node, *edited)})
        self.rewrites.append(Rewrite(key, description, touched, tuple(edit.changed)))
        self.counts.update(edit.counts)
        if kind.counter:
            self.counts[kind.counter] += max(len(removed) - (len(origins) - known), 0)
        self.notes.update(dict.fromkeys(edit.notes))
