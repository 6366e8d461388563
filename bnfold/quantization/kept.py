"""`--keep`: the nodes that stay in float, by their names in the user's file or in the report."""

from collections.abc import Iterable

from bnfold.files.encode import in_memory
from bnfold.files.load import Document, ModelFile, reopen
from bnfold.graph.analysis import Analysis
from bnfold.graph.editing.editor import Editor
from bnfold.graph.nodes import all_nodes, name_of
from bnfold.rewrite.options import Options


class KeptNodes:
    def __init__(self, patterns: str | Iterable[str]) -> None:
        self._options = Options(keep=(patterns,) if isinstance(patterns, str) else tuple(patterns))
        self._former_names: dict[str, str] = {}
        self._used: set[str] = set()

    def named(self, document: Document) -> Document:
        """The model with a name on each node.

        Users refer to an unnamed node by its output. Folding may rename that, so the name is remembered here.
        """
        before = {node: name_of(node) for node in all_nodes(document.model)}
        Editor(document.model, Analysis(document.model)).name_nodes()
        self._former_names = {name_of(node): name for node, name in before.items() if name_of(node) != name}
        if not self._former_names:
            return document
        return reopen(ModelFile(document.file.name, in_memory(document.model, document.extras)))

    def matches(self, name: str) -> bool:
        patterns = self._options.keeping(name) + self._options.keeping(self._former_names.get(name, name))
        self._used.update(patterns)
        return bool(patterns)

    @property
    def notes(self) -> list[str]:
        unused = (pattern for pattern in self._options.keep if pattern not in self._used)
        return [f"--keep '{pattern}' matches no node that is left after folding" for pattern in unused]
